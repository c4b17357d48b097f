"""Copies pages to a tier as they enter the prefix cache.

Stages run what they are sent in order. So a page that has its hash now is read after the step that computes
it, and before any that overwrites it, and needn't be pinned. A tier that falls behind only misses some.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from podline.runner.kv.spec import Reach
from podline.workers.config.replica_spec import STATES_IN_A_STORE
from podline.workers.driver.pipeline import Pipeline
from podline.workers.engine.core.kv.prefix_cache import PrefixCache
from podline.workers.protocol.kv_tiers import Location, Outgoing, StorePages
from podline.workers.protocol.kv_transfer import Copied, new_id


class Destination(Protocol):
    @property
    def is_open(self) -> bool: ...
    def lacks(self, rank: int, reach: Reach, block_hash: bytes) -> bool: ...
    def reserve(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> dict[bytes, Location]: ...
    def settle(self, reach: Reach, hashes: Sequence[Sequence[bytes]], copied: Copied) -> None: ...


class Offloader:
    def __init__(
        self,
        pipeline: Pipeline,
        caches: Sequence[PrefixCache],
        tier: Destination,
        later: Callable[..., None],
        counters: dict[str, float],
    ) -> None:
        self._pipeline = pipeline
        self._caches = caches
        self._tier = tier
        self._later = later
        self._counters = counters
        self._reaches = pipeline.spec.last.cache_groups.reaches
        # Only pages that are cached wait here, which bounds them.
        self._waiting: dict[Reach, list[OrderedDict[bytes, None]]] = {
            reach: [OrderedDict() for _ in caches] for reach in self._reaches
        }
        self._in_flight: Counter[Reach] = Counter()
        self._is_closed = False

    @property
    def has_work(self) -> bool:
        return any(map(any, self._waiting.values()))

    def close(self) -> None:
        self._is_closed = True

    def note(self, rank: int, group: int, block_hash: bytes, has_come: bool) -> None:
        """A sequence leaves a snapshot at every page. Only those that outlast it are worth their size."""
        reach = self._reaches[group]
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
        most = self._pipeline.spec.stores_in_flight
        for reach, waiting in self._waiting.items():
            while any(waiting) and self._in_flight[reach] < most and self._tier.is_open:
                self._store(reach, [self._reserve(rank, reach, each) for rank, each in enumerate(waiting)])

    def _is_wanted(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return self._tier.lacks(rank, reach, block_hash) and self._caches[rank].has(reach, block_hash)

    def _reserve(self, rank: int, reach: Reach, waiting: OrderedDict[bytes, None]) -> dict[bytes, Location]:
        count = min(STATES_IN_A_STORE if reach.recurrent else self._pipeline.spec.segment, len(waiting))
        hashes = [waiting.popitem(last=False)[0] for _ in range(count)]
        return self._tier.reserve(
            rank, reach, [each for each in hashes if self._is_wanted(rank, reach, each)]
        )

    def _store(self, reach: Reach, by_rank: list[dict[bytes, Location]]) -> None:
        if not (count := max(map(len, by_rank))):
            return
        ranks = [Outgoing([[0] * count for _ in self._reaches], list(each.values())) for each in by_rank]
        hashes = list(map(list, by_rank))
        for cache, outgoing, of_rank in zip(self._caches, ranks, hashes, strict=True):
            cache.write_ids(outgoing.page_ids, reach, of_rank)
        self._in_flight[reach] += 1
        copying = self._pipeline.copy_pages(StorePages(new_id(), reach, ranks))
        copying.add_done_callback(partial(self._later, self._settle, reach, hashes))

    def _settle(self, reach: Reach, hashes: list[list[bytes]], copying: Future[Copied]) -> None:
        self._in_flight[reach] -= 1
        if not self._is_closed:
            self._counters["kv_store_failures"] += copying.result().error is not None
            self._tier.settle(reach, hashes, copying.result())
