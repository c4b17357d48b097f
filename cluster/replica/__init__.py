"""Runs in a replica, the Ray Serve deployment that holds one engine and owns its stages."""
