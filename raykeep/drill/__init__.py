"""Runs a job undisturbed and under faults, and compares the two."""
