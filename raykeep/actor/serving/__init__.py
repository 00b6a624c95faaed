"""Builds and calls a server, which is an actor that restarts with no journal."""
