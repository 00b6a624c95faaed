"""Takes a run back to a snapshot, for whatever reason, and finds what a launch goes on from."""
