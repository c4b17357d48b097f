"""A server's settings, for every process."""
