"""A replica's settings, for every process."""
