"""Takes a resumed script's changed settings into kept state, or refuses them by name."""
