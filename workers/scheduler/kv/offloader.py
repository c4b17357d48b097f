"""Copies pages to a tier as they enter the prefix cache.

Stages run what they are sent in order. So a page that has its hash now is read after the step that computes
it, and before any that overwrites it, and needn't be pinned. A tier that falls behind only misses some.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol

from podline.runner.kv.spec import Reach
from podline.workers.config.replica_spec import STATES_IN_A_STORE, ReplicaSpec
from podline.workers.protocol.kv_tiers import Location, Outgoing, StorePages
from podline.workers.protocol.kv_transfer import Copied, new_id
from podline.workers.scheduler.kv.cache import Cache
from podline.workers.scheduler.kv.pool import Name
from podline.workers.scheduler.outbox import Outbox


class Destination(Protocol):
    def room_for(self, reach: Reach) -> int:
        """How many pages it would take now. The others wait."""

    def lacks(self, rank: int, reach: Reach, block_hash: bytes) -> bool: ...
    def reserve(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> dict[bytes, Location]: ...
    def settle(self, reach: Reach, hashes: Sequence[Sequence[bytes]], copied: Copied) -> None: ...
    def close(self) -> None: ...


class Offloader:
    def __init__(self, spec: ReplicaSpec, caches: Sequence[Cache], tier: Destination, outbox: Outbox) -> None:
        self._spec, self._caches, self._outbox = spec, caches, outbox
        self.tier = tier
        self._reaches = spec.last.cache_groups.reaches
        # Only pages that are cached wait here, which bounds them.
        self._waiting: dict[Reach, list[OrderedDict[bytes, None]]] = {
            reach: [OrderedDict() for _ in caches] for reach in self._reaches
        }
        self._in_flight: Counter[Reach] = Counter()
        self.stores: dict[int, tuple[Reach, list[list[bytes]]]] = {}  # that are in flight

    @property
    def has_work(self) -> bool:
        return any(map(any, self._waiting.values()))

    def note(self, rank: int, name: Name, has_come: bool) -> None:
        """A sequence leaves a snapshot at every page. Only those that outlast it are worth their size."""
        reach, block_hash = self._reaches[name[0]], name[1]
        if not has_come:
            self._waiting[reach][rank].pop(block_hash, None)
        elif not reach.recurrent:
            self._waiting[reach][rank][block_hash] = None

    def offer(self, rank: int, hashes: Iterable[bytes]) -> None:
        for block_hash in hashes:
            for reach, waiting in self._waiting.items():
                if self._is_wanted(rank, reach, block_hash):
                    waiting[rank][block_hash] = None

    def flush(self) -> None:
        most = self._spec.stores_in_flight
        for reach, waiting in self._waiting.items():
            while any(waiting) and self._in_flight[reach] < most and self.tier.room_for(reach):
                self._store(reach, [self._reserve(rank, reach, each) for rank, each in enumerate(waiting)])

    def _is_wanted(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return self.tier.lacks(rank, reach, block_hash) and self._caches[rank].has(reach, block_hash)

    def _reserve(self, rank: int, reach: Reach, waiting: OrderedDict[bytes, None]) -> dict[bytes, Location]:
        most = STATES_IN_A_STORE if reach.recurrent else self._spec.segment
        count = min(most, len(waiting), self.tier.room_for(reach))
        hashes = [waiting.popitem(last=False)[0] for _ in range(count)]
        return self.tier.reserve(rank, reach, [each for each in hashes if self._is_wanted(rank, reach, each)])

    def _store(self, reach: Reach, by_rank: list[dict[bytes, Location]]) -> None:
        if not (count := max(map(len, by_rank))):
            return
        ranks = [Outgoing([[0] * count for _ in self._reaches], list(each.values())) for each in by_rank]
        hashes = list(map(list, by_rank))
        for cache, outgoing, of_rank in zip(self._caches, ranks, hashes, strict=True):
            cache.write_ids(outgoing.page_ids, reach, of_rank)
        self._in_flight[reach] += 1
        self._outbox.orders.append(store := StorePages(new_id(), reach, ranks))
        self.stores[store.id] = reach, hashes

    def note_copied(self, copied: Copied) -> None:
        if store := self.stores.pop(copied.transfer_id, None):
            self._in_flight[store[0]] -= 1
            self._outbox.counters["kv_store_failures"] += copied.error is not None
            self.tier.settle(*store, copied)
