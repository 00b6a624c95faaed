"""The Ray actors in which a user's object lives: one for kept actors, and one for servers."""
