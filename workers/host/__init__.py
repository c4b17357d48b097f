"""The machine that a process runs on: its addresses, files, chips and environment."""
