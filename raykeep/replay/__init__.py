"""Defines the journal's records, and decides which of them a recovery runs again."""
