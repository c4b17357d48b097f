"""What an ingress knows of one replica's prefix cache."""

import bisect
from collections.abc import Container, Sequence
from typing import NamedTuple

from podline.workers.protocol.kv_tiers import Tier
from podline.workers.protocol.replica_messages import CacheNews

_PROMISE_SECONDS = 2


class CachedPrefix(NamedTuple):
    """How many of a prompt's first pages a replica has."""

    on_devices: int
    at_hand: int  # there, or in host memory


class PrefixIndex:
    """The replica reports its pages. A prompt that was just sent there is taken for cached until it has."""

    def __init__(self) -> None:
        self._held: dict[Tier, tuple[int, set[int]]] = {}  # with the stride
        self._promised: set[int] = set()
        self._promised_before: set[int] = set()
        self._aged_at = 0.0

    def __len__(self) -> int:
        return sum(len(keys) for _, keys in self._held.values()) + len(self._promised | self._promised_before)

    def hear(self, news: CacheNews) -> None:
        _, keys = self._held.setdefault(news.tier, (news.stride, set()))
        keys.update(news.gained)
        for known in keys, self._promised, self._promised_before:
            known.difference_update(news.lost)

    def promise(self, keys: Sequence[int]) -> None:
        self._promised.update(keys)

    def age(self, now: float) -> None:
        if now > self._aged_at + _PROMISE_SECONDS:
            self._promised_before, self._promised, self._aged_at = self._promised, set(), now

    def reported(self, keys: Sequence[int]) -> CachedPrefix:
        pages = {tier: _pages_in(held, keys, stride) for tier, (stride, held) in self._held.items()}
        return CachedPrefix(pages.get(Tier.DEVICE, 0), max(pages.values(), default=0))

    def expected(self, keys: Sequence[int]) -> CachedPrefix:
        promised = max(_pages_in(self._promised, keys), _pages_in(self._promised_before, keys))
        return CachedPrefix(*(max(pages, promised) for pages in self.reported(keys)))


def _pages_in(held: Container[int], keys: Sequence[int], stride: int = 1) -> int:
    """How many of a prompt's first pages are held. A cache evicts a prefix from its end, so this can bisect.

    A large tier reports only the keys that its stride divides.
    """
    if not (keys and held) or (keys[0] % stride == 0 and keys[0] not in held):
        return 0

    def visible(pages: int) -> int:
        while pages and keys[pages - 1] % stride:
            pages -= 1
        return pages

    def is_too_long(pages: int) -> bool:
        return (last := visible(pages)) > 0 and keys[last - 1] not in held

    return visible(bisect.bisect(range(1, len(keys) + 1), False, key=is_too_long))
