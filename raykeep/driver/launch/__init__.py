"""What one launch holds from its start to its end: the run folder, the signals and its helpers."""
