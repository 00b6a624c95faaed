"""Turns a user's object into tensors and a small pickle, and restores it from them."""
