"""Runs in an ingress, and decides where each request goes.

Nothing here opens a socket or reads a clock. Messages and the time come in as arguments.
"""
