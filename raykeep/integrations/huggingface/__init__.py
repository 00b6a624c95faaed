"""Keeps the Hugging Face Trainer, and so TRL and ms-swift, under `raykeep launch`."""
