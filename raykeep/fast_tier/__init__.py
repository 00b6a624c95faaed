"""Keeps each actor's copies of its state on its own node, in files that outlive its process."""
