"""Kept actors: numbered calls, an ordered gate, a journal, and checkpoints of the user's object."""
