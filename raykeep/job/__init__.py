"""The driver's side of a run: its folder, its cluster, its actors and its steps."""
