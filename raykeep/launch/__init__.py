"""Runs inside the Python processes of a launched command, and attaches its trainer to raykeep."""
