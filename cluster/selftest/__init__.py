"""Runs in the command `podline selftest`."""
