"""The watchdog: it records each death and decides on the restart. It is off the data path."""
