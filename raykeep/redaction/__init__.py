"""Keeps secrets out of what is shown, sent or stored, as far as they can be recognised."""
