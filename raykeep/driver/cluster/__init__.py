"""Starts or joins the Ray cluster, and places a run's actors on it."""
