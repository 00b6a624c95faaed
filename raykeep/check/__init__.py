"""Finds what an actor's calls have changed and a restore would not bring back.

It imports nothing of `raykeep.state`, so that it is not blind where the capture is.
"""
