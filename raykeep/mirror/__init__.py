"""Copies a run's snapshots to object storage, and brings them back on a new machine."""
