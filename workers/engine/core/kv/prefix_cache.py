"""One rank's pages on the devices, as vLLM keeps them: finds them, pins them, and tells of changes."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.block_pool import BlockHashToBlockMap
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash, get_group_id
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from podline.runner.config import StageConfig
from podline.runner.kv.spec import Reach
from podline.workers.driver.kv.leases import Pinned
from podline.workers.engine.hooks import hook, require, wrap
from podline.workers.protocol.kv_transfer import PageTables, Spans, spans_in

Watcher = Callable[[int, bytes, bool], None]  # of a cache group, a page's hash, and whether it has come


class _WatchedMap(BlockHashToBlockMap):
    def __init__(self, blocks: list[KVCacheBlock], watchers: list[Watcher]) -> None:
        super().__init__(blocks)
        self._watchers = watchers

    @hook(BlockHashToBlockMap)
    def insert(self, key: Any, block: KVCacheBlock) -> None:
        if self.get_one_block(key) is None:
            self._tell(key, True)
        super().insert(key, block)

    @hook(BlockHashToBlockMap)
    def pop(self, key: Any, block_id: int) -> KVCacheBlock | None:
        if (block := super().pop(key, block_id)) and self.get_one_block(key) is None:
            self._tell(key, False)
        return block

    @hook(BlockHashToBlockMap)
    def clear(self) -> None:
        for key in self._cache:
            self._tell(key, False)
        super().clear()

    def _tell(self, key: Any, has_come: bool) -> None:
        for watcher in self._watchers:
            watcher(get_group_id(key), get_block_hash(key), has_come)


class PrefixCache:
    def __init__(self, rank: int, scheduler: Scheduler, config: StageConfig) -> None:
        self.rank = rank
        self.watchers: list[Watcher] = []
        self._config = config
        self._reaches = reaches = config.cache_groups.reaches
        self._groups = {reach: [g for g, each in enumerate(reaches) if each == reach] for reach in reaches}
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._pools = [each.block_pool for each in managers]
        for pool in dict.fromkeys(self._pools):
            require(
                type(pool.cached_block_hash_to_block) is BlockHashToBlockMap, "cached_block_hash_to_block"
            )
            pool.cached_block_hash_to_block = _WatchedMap(pool.blocks, self.watchers)
        self._tables = [each.req_to_blocks for each in managers]
        wrap(scheduler, "_preempt_request")(self._preempt)

    def _preempt(
        self, preempt: Callable[..., None], request: Request, *arguments: Any, **options: Any
    ) -> None:
        """vLLM hashes pages as it schedules them, and can then take the request out of that very step."""
        computed = request.num_computed_tokens // self._config.limits.page_size
        for pool, tables in zip(self._pools, self._tables, strict=True):
            pool.evict_blocks({block.block_id for block in tables.get(request.request_id, [])[computed:]})
        preempt(request, *arguments, **options)

    def has(self, reach: Reach, block_hash: bytes) -> bool:
        return self._find(reach, block_hash) is not None

    def write_ids(self, tables: PageTables, reach: Reach, hashes: Sequence[bytes], first: int = 0) -> None:
        """Of pages that it has, into the tables of this reach."""
        for page, block_hash in enumerate(hashes, first):
            for group, block in zip(self._groups[reach], self._find(reach, block_hash) or (), strict=True):
                tables[group][page] = block.block_id

    def pin(self, page_ids: PageTables, tokens: int) -> Pinned:
        pages = range(-(-tokens // self._config.limits.page_size))
        spans = spans_in(page_ids, self._reaches, pages)
        held = [
            (pool, [pool.blocks[table[page]] for page in reversed(spans[reach])])  # The end is evicted first.
            for pool, reach, table in zip(self._pools, self._reaches, page_ids, strict=True)
        ]
        for pool, blocks in held:
            pool.touch(blocks)

        def unpin() -> None:
            for pool, blocks in held:
                pool.free_blocks(blocks)

        return Pinned(self.rank, tokens, page_ids, spans, unpin)

    def pin_prefix(self, hashes: Sequence[bytes]) -> Pinned:
        """Of a hit."""
        tables = [[0] * len(hashes) for _ in self._reaches]
        for reach, pages in spans_of_hit(self._config, len(hashes)).items():
            self.write_ids(tables, reach, hashes[pages.start :], pages.start)
        return self.pin(tables, len(hashes) * self._config.limits.page_size)

    def _find(self, reach: Reach, block_hash: bytes) -> list[KVCacheBlock] | None:
        groups = self._groups[reach]
        return self._pools[groups[0]].get_cached_block(block_hash, groups)


def spans_of_hit(config: StageConfig, pages: int) -> Spans:
    """What a sequence needs in order to go on after this many pages."""
    size = config.limits.page_size
    return {
        reach: range(reach.first_read(pages * size - config.hands_over) // size, pages)
        for reach in config.cache_groups.reaches
    }


def longest_hit(
    config: StageConfig, hashes: Sequence[bytes], cached: int, has: Callable[[Reach, bytes], bool]
) -> int:
    """In pages, for a sequence that has what it needs of the first `cached`."""
    reaches, longest = dict.fromkeys(config.cache_groups.reaches), cached
    holes: dict[Reach, int] = {}  # each one's last
    for page in range(cached, len(hashes)):
        holes |= {reach: page for reach in reaches if not has(reach, hashes[page])}
        if Reach() in holes:
            break
        if not holes or all(
            holes.get(reach, -1) < pages.start for reach, pages in spans_of_hit(config, page + 1).items()
        ):
            longest = page + 1
    return longest
