"""Holds every use of Ray's private parts, and every difference between its releases."""
