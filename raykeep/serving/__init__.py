"""Runs a server, an actor with `recovery="restart"`, whose calls overlap and are not journalled."""
