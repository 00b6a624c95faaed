"""A small trainer with the names of those modules and methods of CURE that raykeep uses."""
