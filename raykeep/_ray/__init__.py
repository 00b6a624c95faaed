"""What differs between releases of Ray."""
