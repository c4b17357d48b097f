"""Sizes a model's pools by their load."""

import math
from collections.abc import Sequence

from podline.cluster.control.view import Member
from podline.cluster.state.catalog import Outline, Sizes
from podline.workers.config.replica_spec import Role


def is_alike(one: Role, other: Role) -> bool:
    """A plain pool and a decode pool do the same work."""
    return (one == Role.PREFILL) == (other == Role.PREFILL)


def carried_over(sizes: Sizes, outline: Outline) -> Sizes:
    """A new revision starts out with as many replicas as the load has needed so far."""
    return {
        role: min(max(sum(n for old, n in sizes.items() if is_alike(old, role)), pool.least), pool.most)
        for role, pool in outline.pools.items()
    }


class Autoscaler:
    """A pool follows a need that has lasted for its delay. Only a request for an empty one can't wait."""

    def __init__(self) -> None:
        self._trends: dict[Role, tuple[int, float]] = {}  # up, down or neither, and since when

    def follow(
        self, sizes: Sizes, outline: Outline, members: Sequence[Member], is_busy: bool, now: float
    ) -> Sizes:
        followed = {}
        for role, pool in outline.pools.items():
            load, size = sum(each.load for each in members if is_alike(each.role, role)), sizes[role]
            needed = min(max(math.ceil(load), pool.least, int(is_busy)), pool.most)
            trend = (needed > size) - (needed < size)
            last_trend, since = self._trends.get(role, (0, now))
            if trend != last_trend:
                since = now
            delay = outline.downscale_delay if trend < 0 else outline.upscale_delay if size else 0
            if now >= since + delay:
                # The last replica stays for another delay, since the pool may not have been idle so long.
                size, since = max(needed, min(size - 1, 1)), now
            followed[role], self._trends[role] = size, (trend, since)
        return followed
