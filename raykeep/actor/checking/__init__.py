"""Takes the fingerprints of an actor's state, and compares the state with them."""
