"""Decisions as pure functions: they take readings and return a verdict."""
