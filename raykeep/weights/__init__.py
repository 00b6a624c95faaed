"""Publishes weights as versions in the run folder, for other actors to load."""
