"""The loop, and the ranks that it drives."""
