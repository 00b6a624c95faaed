"""Trains with GRPO: samples several completions of a prompt, and favours the better ones."""
