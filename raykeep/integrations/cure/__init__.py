"""Keeps the training process of CURE under `raykeep launch`, with none of its files edited."""
