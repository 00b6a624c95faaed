"""Keeps what the script's own variables carry from one step to the next."""
