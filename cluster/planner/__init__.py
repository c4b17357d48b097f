"""Runs in the command `podline plan`."""
