"""Seeded damage for our parsers, and a pickle that shows whether anyone has run it."""

import pickle
import random
from pathlib import Path


class Trap:
    def __init__(self, folder):
        self._mark = folder / "the trap has run"

    def __reduce__(self):
        return Path.touch, (self._mark,)

    @property
    def pickled(self):
        return pickle.dumps(self)

    @property
    def has_run(self):
        return self._mark.exists()


def damaged(good, seed, count=200):
    """Cut, with changed bytes, with sizes that are far too large, with more at the end, or random."""
    dice = random.Random(seed)
    for _ in range(count):
        at = dice.randrange(len(good))
        yield dice.choice(
            [
                good[:at],
                good[:at] + dice.randbytes(1) + good[at + 1 :],
                # MessagePack's headers for the longest array, map, text and bytes, and for deep nesting.
                good[:at] + dice.choice([b"\xdd", b"\xdf", b"\xdb", b"\xc6"]) + b"\xff" * 4 + good[at:],
                good[:at] + b"\x91" * 100_000,
                good + dice.randbytes(1 + at),
                good[:1] + dice.randbytes(at),
            ]
        )
