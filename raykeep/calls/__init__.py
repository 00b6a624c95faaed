"""Carries a call to a kept actor: handles, numbering, ordering and serialisation."""
