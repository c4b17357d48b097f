"""Runs in an ingress, the Ray Serve deployment that clients talk to."""
