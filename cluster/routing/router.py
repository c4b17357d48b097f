"""Chooses a replica: the one that would have the least to do before the request is under way."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Protocol

# Costs are in prompt tokens. A request that is running slows a newcomer about as much as this many.
_RUNNING_COST = 24
_QUEUED_COST = 512  # for each request beyond the replica's slots
_FULL_CACHE_COST = 2048
CROWDED = 0.85  # of a KV pool


def prefix_keys(tokens: Sequence[int], salt: Hashable, page_size: int) -> list[int]:
    """A key for each whole page, which stands for everything up to that page's end."""
    pages = (
        tuple(tokens[first : first + page_size]) for first in range(0, len(tokens) - page_size + 1, page_size)
    )
    return list(itertools.accumulate(pages, lambda key, page: hash((key, page)), initial=hash(salt)))[1:]


class PrefixIndex:
    """A guess at a replica's prefix cache: what was sent there, for as long as it would fit."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # Like the cache itself, it forgets a sequence from the end.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def clear(self) -> None:
        self._keys.clear()

    def pages_cached(self, keys: Sequence[int]) -> int:
        if not keys or keys[0] not in self._keys:
            return 0
        return bisect.bisect(keys, False, key=lambda key: key not in self._keys)


class Candidate(Protocol):
    prefixes: PrefixIndex
    turn: int

    @property
    def requests(self) -> int: ...
    @property
    def slots(self) -> int: ...
    @property
    def waiting_tokens(self) -> int: ...
    @property
    def kv_usage(self) -> float: ...


class Router:
    def __init__(self, page_size: int, by_prefix: bool = True) -> None:
        self.page_size = page_size
        self.by_prefix = by_prefix
        self._turns = itertools.count(1)

    def uncached_tokens(self, replica: Candidate, tokens: int, keys: Sequence[int]) -> int:
        return tokens - replica.prefixes.pages_cached(keys) * self.page_size

    def choose[C: Candidate](self, replicas: list[C], tokens: int, keys: Sequence[int]) -> C:
        """Of equal replicas, the one that has gone longest without a request."""

        def cost(replica: C) -> float:
            crowding = max(replica.kv_usage - CROWDED, 0) / (1 - CROWDED)
            return (
                self.uncached_tokens(replica, tokens, keys)
                + replica.waiting_tokens
                + _RUNNING_COST * replica.requests
                + _QUEUED_COST * max(replica.requests + 1 - replica.slots, 0)
                + _FULL_CACHE_COST * crowding
            )

        chosen = min(replicas, key=lambda replica: (cost(replica) if self.by_prefix else 0, replica.turn))
        chosen.turn = next(self._turns)
        return chosen
