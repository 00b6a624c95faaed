"""Side concerns that follow a run's steps, such as its progress bar and its mirror."""
