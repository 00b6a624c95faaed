"""From the evidence of a death to its cause: pure functions."""
