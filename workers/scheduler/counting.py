"""Counters whose keys are just those that are in use."""

from collections import Counter


def count_in[Key](counter: Counter[Key], key: Key, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
