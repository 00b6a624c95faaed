"""Trains one policy to write programs, and the unit tests that tell them apart (CURE)."""
