"""What a user derives from or calls to define a kept actor."""
