"""Knows the older versions of each stored format, so that the rest of the code knows only today's.

A reader calls these on what it has read. Whatever an older version did not record comes out as
None or empty, which today's code takes for "not recorded".
"""
