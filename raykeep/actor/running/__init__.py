"""Runs a kept actor's live calls, journals them, and does its part of a step's end."""
