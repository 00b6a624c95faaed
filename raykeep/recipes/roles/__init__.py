"""Defines the actors that all recipes use, and the driver's clients for them."""
