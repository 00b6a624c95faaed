"""What a user brings: rows of data, prompts, and reward functions. Nothing here imports torch."""
