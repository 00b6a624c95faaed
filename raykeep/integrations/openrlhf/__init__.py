"""Keeps OpenRLHF under `raykeep launch`, with none of its files edited."""
