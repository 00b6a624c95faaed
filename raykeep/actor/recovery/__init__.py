"""Loads the newest sound copy or checkpoint of an actor, and replays the calls after it."""
