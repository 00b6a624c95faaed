"""CURE: one policy learns to write programs, and the unit tests that tell them apart."""
