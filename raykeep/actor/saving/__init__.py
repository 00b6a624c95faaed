"""Copies an actor's state to the fast tier, and saves it in the run folder."""
