"""Tells the user's callbacks of a run's events, where they cannot hold the run up."""
