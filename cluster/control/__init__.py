"""Runs in the controller: the one process that takes configs in, and keeps replicas as they say.

`steering` and what it imports decide. They open no socket and read no clock, so the simulation runs them.
"""
