"""Adds the side concerns of a run, such as progress and notices, to its loop."""
