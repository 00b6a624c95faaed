"""Records each death or hang, and decides on the restart. No call passes through it."""
