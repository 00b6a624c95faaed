"""Runs the driver's side of a job: `start`, `Run`, the step's commit and its callbacks."""
