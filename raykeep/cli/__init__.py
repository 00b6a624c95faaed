"""Implements the commands. Each imports what it needs when it runs, so that it starts quickly."""
