"""Runs in a replica, and drives its stages."""
