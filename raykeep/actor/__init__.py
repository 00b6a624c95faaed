"""Defines `KeptActor`, and runs, saves and recovers one inside its Ray worker."""
