"""Reads a user's data and calls their reward functions. Nothing here imports torch."""
