"""Runs on a stage's host, around the runner. It imports neither vLLM nor torch."""
