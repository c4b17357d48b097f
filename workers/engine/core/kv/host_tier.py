"""Which page is in which slot of the hosts' memory. vLLM's manager keeps the books, and chooses what goes."""

from collections.abc import Callable, Mapping, Sequence

from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadKey,
    ReqContext,
    StoreTrigger,
    get_offload_block_hash,
    make_offload_key,
)
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

from podline.runner.kv.spec import Reach
from podline.workers.engine.core.kv.prefix_cache import Watcher
from podline.workers.protocol.kv_tiers import Location
from podline.workers.protocol.kv_transfer import Copied

_NO_REQUEST = ReqContext("")


def _keys(hashes: Sequence[bytes]) -> list[OffloadKey]:
    return [make_offload_key(each, 0) for each in hashes]


class HostTier:
    is_open = True

    def __init__(
        self, ranks: int, reaches: Sequence[Reach], slots: Mapping[Reach, int], watcher: Watcher
    ) -> None:
        self._reaches = reaches
        self._watcher = watcher
        self._books = [{reach: CPUOffloadingManager(slots[reach]) for reach in slots} for _ in range(ranks)]

    def has(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return self._look_up(rank, reach, block_hash) == LookupResult.HIT

    def pin(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> tuple[list[int], Callable[[], None]]:
        """The slots of pages that it has, and what lets go of them. That also counts as their latest use."""
        books, keys, use = self._books[rank][reach], _keys(hashes), ReqContext("")

        def unpin() -> None:
            books.complete_load(keys, use)
            books.on_request_finished(use)  # A prefix is then evicted from its end.
            books.get_stats()  # They would pile up.

        return list(map(int, books.prepare_load(keys, use).block_ids)), unpin

    def touch(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> None:
        _, unpin = self.pin(rank, reach, [each for each in hashes if self.has(rank, reach, each)])
        unpin()

    def _look_up(self, rank: int, reach: Reach, block_hash: bytes) -> LookupResult:
        return self._books[rank][reach].lookup(make_offload_key(block_hash, 0), _NO_REQUEST)

    # For the offloader.

    def lacks(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return self._look_up(rank, reach, block_hash) == LookupResult.MISS

    def reserve(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> dict[bytes, Location]:
        """As many of the first as there is room for."""
        books = self._books[rank][reach]
        room = books.prepare_store(_keys(hashes), ReqContext(""), trigger=StoreTrigger.ON_COMPUTE)
        books.get_stats()
        if room is None:
            return {}
        for key in room.evicted_keys:
            self._watcher(self._reaches.index(reach), get_offload_block_hash(key), False)
        stored = map(get_offload_block_hash, room.keys_to_store)
        return dict(zip(stored, map(int, room.store_spec.block_ids), strict=True))

    def settle(self, reach: Reach, hashes: Sequence[Sequence[bytes]], copied: Copied) -> None:
        is_stored = copied.error is None
        for books, of_rank in zip(self._books, hashes, strict=True):
            books[reach].complete_store(
                _keys(of_rank), _NO_REQUEST, trigger=StoreTrigger.ON_COMPUTE, success=is_stored
            )
            for block_hash in of_rank if is_stored else ():
                self._watcher(self._reaches.index(reach), block_hash, True)
