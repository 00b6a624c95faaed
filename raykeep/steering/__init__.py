"""Steers a run that is not running: rolls it back, or forks it, from a snapshot."""
