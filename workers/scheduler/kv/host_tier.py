"""Which page is in which slot of the hosts' memory. It is a pool like the devices', with slots as its ids."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from podline.runner.kv.spec import Reach
from podline.workers.protocol.kv_tiers import Location
from podline.workers.protocol.kv_transfer import Copied
from podline.workers.scheduler.kv.pool import Pool, Watcher


class HostTier:
    """A slot holds one page of all groups with the same reach. Pools count from 1, and slots from 0."""

    def __init__(
        self, ranks: int, reaches: Sequence[Reach], slots: Mapping[Reach, int], watcher: Watcher
    ) -> None:
        self._groups = {reach: reaches.index(reach) for reach in reaches}
        self._pools = [
            {reach: Pool(1 + count, watcher) for reach, count in slots.items()} for _ in range(ranks)
        ]
        self._arriving: dict[tuple[int, Reach, bytes], int] = {}

    def has(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return (self._groups[reach], block_hash) in self._pools[rank][reach].named

    def pin(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> tuple[list[int], Callable[[], None]]:
        """The slots of pages that it has, and what lets go of them. That also counts as their latest use."""
        pool, group = self._pools[rank][reach], self._groups[reach]
        pool.hold(ids := [pool.named[group, each][0] for each in hashes])
        unpin = partial(pool.release, ids[::-1])  # A prefix is evicted from its end.
        return [each - 1 for each in ids], unpin

    def touch(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> None:
        _, unpin = self.pin(rank, reach, [each for each in hashes if self.has(rank, reach, each)])
        unpin()

    def close(self) -> None:
        for pools in self._pools:
            for pool in pools.values():
                pool.forget_all()

    # As a `Destination`:

    def room_for(self, reach: Reach) -> int:
        """It evicts as it reserves, so no page has to wait."""
        return sys.maxsize

    def lacks(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return not self.has(rank, reach, block_hash) and (rank, reach, block_hash) not in self._arriving

    def reserve(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> dict[bytes, Location]:
        """As many of the first as there is room for."""
        pool = self._pools[rank][reach]
        ids = {each: pool.take() for each in hashes[: pool.free]}
        self._arriving |= {(rank, reach, each): page for each, page in ids.items()}
        return {each: page - 1 for each, page in ids.items()}

    def settle(self, reach: Reach, hashes: Sequence[Sequence[bytes]], copied: Copied) -> None:
        for rank, of_rank in enumerate(hashes):
            pool = self._pools[rank][reach]
            for block_hash in reversed(of_rank):
                page = self._arriving.pop((rank, reach, block_hash))
                if copied.error is None:
                    pool.publish(page, (self._groups[reach], block_hash))
                pool.release([page])
