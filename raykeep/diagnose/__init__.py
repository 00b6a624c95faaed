"""Names the cause of a death from its evidence, in pure functions."""
