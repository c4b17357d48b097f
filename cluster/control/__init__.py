"""Runs in the controller: the one process that takes configs in, and keeps replicas as they say.

`steering`, `keeper` and `scaling` decide. They open no socket and read no clock, so the simulation runs them.
"""
