"""The shapes that programs are compiled for. Lists them for warm-up, and picks one for a plan."""

from bisect import bisect_left
from itertools import zip_longest
from typing import NamedTuple

from podline.runner.batching.plan import StepPlan
from podline.runner.config import StageConfig

# The TPU lays 16-bit rows out in tiles of this many.
_TILE = 16


class Bucket(NamedTuple):
    tokens: int
    sampled_rows: int
    rehearsal: bool = False  # also run the programs that only some requests need


class Buckets:
    def __init__(self, config: StageConfig) -> None:
        limits = config.limits
        self._config = config
        self.tokens = _token_sizes(limits.step_tokens, limits.bucket_gap, config.window)
        self.rows = _row_sizes(limits.slots)

    def all(self) -> list[Bucket]:
        """No program depends on both sizes, so each size need appear only once. The largest come first."""
        rows = self.rows if self._config.is_last else self.rows[:1]
        pairs = zip_longest(reversed(self.tokens), reversed(rows))
        return [Bucket(tokens or self.tokens[0], count or rows[0], True) for tokens, count in pairs]

    def pick(self, plan: StepPlan) -> Bucket:
        tokens, sampled = [0] * self._config.dp, [0] * self._config.dp
        for slot, _, count, drafts, samples in zip(*(column.tolist() for column in plan.rows), strict=True):
            rank = slot // self._config.limits.slots
            tokens[rank] += count + drafts
            sampled[rank] += samples
        return Bucket(_fit(self.tokens, max(tokens)), _fit(self.rows, max(sampled)))


def _fit(sizes: list[int], size: int) -> int:
    return sizes[bisect_left(sizes, size)]


def _token_sizes(most: int, gap: int, window: int) -> list[int]:
    """One row's window, then sizes that double until they are `gap` apart."""
    sizes, size = {window}, _TILE
    while size < most:
        sizes.add(size)
        size += min(size, gap)
    return sorted({*sizes, -(-most // _TILE) * _TILE})


def _row_sizes(most: int) -> list[int]:
    return [4**power for power in range(most.bit_length()) if 4**power < most] + [most]
