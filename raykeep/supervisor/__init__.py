"""Runs a command away from the terminal: its signals, output, memory, diagnosis and restarts."""
