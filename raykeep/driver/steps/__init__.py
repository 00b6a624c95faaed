"""Commits each finished step, and puts a resumed job back at the last one."""
