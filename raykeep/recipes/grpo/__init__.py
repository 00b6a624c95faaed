"""GRPO: sample a group of completions for each prompt, and move towards the better ones."""
