"""Runs in the `podline` command."""
