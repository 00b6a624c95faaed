"""Runs verl's PPO trainer under raykeep, by patching it in memory. No file of verl's changes."""
