"""What each process of an actor has: the user's object, its thread, and its ties to others."""
