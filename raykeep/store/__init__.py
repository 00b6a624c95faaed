"""Lays out the run folder, and reads and writes its formats. Nothing here unpickles."""
