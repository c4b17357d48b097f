"""Host memory and the folder, as more of the prefix cache. It serves one version of the weights."""

from collections.abc import Callable, Sequence
from functools import partial

from vllm.v1.request import Request

from podline.runner.kv.spec import Reach
from podline.workers.driver.kv.folder_tier import FolderTier, Page, Search
from podline.workers.driver.kv.handoff import Handoff
from podline.workers.driver.kv.leases import Pinned
from podline.workers.driver.kv.loads import Load
from podline.workers.driver.kv.window import Fetch
from podline.workers.driver.pipeline import Pipeline
from podline.workers.engine.core.kv.host_tier import HostTier
from podline.workers.engine.core.kv.offloader import Offloader
from podline.workers.engine.core.kv.prefix_cache import PrefixCache, Watcher, longest_hit, spans_of_hit
from podline.workers.protocol.kv_tiers import Kept, Location, RestorePages, Tier, hit_counter
from podline.workers.protocol.kv_transfer import PageTables, cut_into_segments, new_id, spans_in

_LEAST_TOKENS = 32  # Fewer are computed sooner than they are fetched.


def host_slots(pipeline: Pipeline) -> dict[Reach, int]:
    """For each rank. Like pages on the devices, all hosts get those of the one with the fewest."""
    slots: dict[Reach, int] = {}
    for reach, count in (each for report in pipeline.reports.values() for each in report.host_slots):
        slots[reach] = min(count, slots.get(reach, count))
    return slots


def usable_hashes(request: Request, page_size: int) -> Sequence[bytes]:
    """Its last token must be run."""
    return request.block_hashes[: (request.num_tokens - 1) // page_size]


class Tiers:
    def __init__(
        self,
        pipeline: Pipeline,
        version: int,
        caches: Sequence[PrefixCache],
        handoff: Handoff,
        watch_host: Watcher,
        later: Callable[..., None],
    ) -> None:
        self._spec, options = pipeline.spec, pipeline.spec.options
        self._config = config = pipeline.spec.last
        self._size = config.limits.page_size
        self._handoff = handoff
        self._host = self._folder = None
        slots = host_slots(pipeline)
        if options.kv_offloading_size:
            self._host = HostTier(config.dp, config.cache_groups.reaches, slots, watch_host)
        if options.kv_offloading_dir:
            at_hand = config.dp * (pipeline.pages + sum(slots.values()))
            self._folder = FolderTier(pipeline, version, at_hand, wake=partial(later, lambda: None))
        self._offloaders = [
            Offloader(pipeline, caches, tier, later, handoff.counters)
            for tier in (self._host, self._folder)
            if tier
        ]
        self._searches: dict[str, Search] = {}
        self._failed: set[str] = set()  # requests that compute what is left

    def close(self) -> None:
        for offloader in self._offloaders:
            offloader.close()
        if self._folder:
            self._folder.close()

    @property
    def has_work(self) -> bool:
        return any(offloader.has_work for offloader in self._offloaders)

    def note(self, rank: int, group: int, block_hash: bytes, has_come: bool) -> None:
        for offloader in self._offloaders:
            offloader.note(rank, group, block_hash, has_come)

    def flush(self) -> None:
        for offloader in self._offloaders:
            offloader.flush()

    def note_end(self, rank: int, request: Request) -> None:
        """Its pages are now the latest used, in every tier."""
        self._searches.pop(request.request_id, None)
        self._failed.discard(request.request_id)
        for reach in set(self._config.cache_groups.reaches):
            if self._host:
                self._host.touch(rank, reach, request.block_hashes)
        for offloader in self._offloaders:
            offloader.offer(rank, request.block_hashes)

    def pages_in_memory(self, rank: int, hashes: Sequence[bytes], cached: int = 0) -> int:
        return longest_hit(self._config, hashes, cached, partial(self._in_memory, rank))

    def pin_prefix(self, rank: int, hashes: Sequence[bytes]) -> Pinned:
        """Of a hit in host memory."""
        assert self._host
        spans, slots, unpins = spans_of_hit(self._config, len(hashes)), {}, []
        for reach, pages in spans.items():
            held, unpin = self._host.pin(rank, reach, hashes[pages.start :])
            slots[reach] = [0] * pages.start + held
            unpins.append(unpin)
        tables = [slots[reach] for reach in self._config.cache_groups.reaches]
        return Pinned(rank, len(hashes) * self._size, tables, spans, partial(_call_all, unpins), True)

    def tokens_to_load(self, rank: int, request: Request, cached_tokens: int) -> int | None:
        """None while the folder is being searched."""
        hashes, cached, request_id = (
            usable_hashes(request, self._size),
            cached_tokens // self._size,
            request.request_id,
        )
        if request_id in self._failed:
            return 0
        pages = self.pages_in_memory(rank, hashes, cached)
        if self._folder and (len(hashes) - pages) * self._size >= _LEAST_TOKENS:
            if request_id not in self._searches:
                self._searches[request_id] = self._folder.search(hashes[pages:])
            if not self._searches[request_id].is_over:
                return None
        if (search := self._searches.get(request_id)) and (found := search.found):
            pages = longest_hit(
                self._config, hashes, cached, lambda *page: page in found or self._in_memory(rank, *page)
            )
        tokens = (pages - cached) * self._size
        return tokens if tokens >= _LEAST_TOKENS else 0

    def load(self, rank: int, request: Request, page_ids: PageTables, tokens: int) -> None:
        """Called once the request has its pages. `tokens` is what `tokens_to_load` has just said."""
        if (search := self._searches.pop(request.request_id, None)) and self._folder:
            self._folder.learn(search)
        if not tokens:
            return
        stop, hashes = len(page_ids[0]), request.block_hashes
        spans = spans_in(
            page_ids, self._config.cache_groups.reaches, range(stop - tokens // self._size, stop)
        )
        locations: dict[Page, Location] = {}
        filed, unpins = [], []
        for reach, pages in spans.items():
            held = [hashes[page] for page in pages if self._in_memory(rank, reach, hashes[page])]
            if self._host:
                slots, unpin = self._host.pin(rank, reach, held)
                locations |= {(reach, each): slot for each, slot in zip(held, slots, strict=True)}
                unpins.append(unpin)
            filed += [(reach, hashes[page]) for page in pages if (reach, hashes[page]) not in locations]
        locations |= {page: search.found[page][0] for page in filed if search}

        def kept(reach: Reach, pages: range) -> Kept:
            return Kept(reach, pages, [locations[reach, hashes[page]] for page in pages])

        fetches: list[Fetch] = [
            RestorePages(new_id(), rank, tuple(kept(*each) for each in segment.items()))
            for segment in cut_into_segments(spans, self._spec.segment)
        ]
        on_end = partial(self._note_loaded, request, tokens, filed, unpins)
        source = Tier.DIR if filed else Tier.HOST
        self._handoff.loads.start(request.request_id, Load(rank, page_ids, source, fetches, on_end))

    def _in_memory(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return self._host is not None and self._host.has(rank, reach, block_hash)

    def _note_loaded(
        self, request: Request, tokens: int, filed: list[Page], unpins: list[Callable[[], None]], load: Load
    ) -> None:
        _call_all(unpins)
        counters = self._handoff.counters
        if not load.fetches:
            # A window or a state stands for more tokens than it holds.
            from_folder = len({block_hash for _, block_hash in filed}) * self._size if self._host else tokens
            counters[hit_counter(Tier.DIR)] += from_folder
            counters[hit_counter(Tier.HOST)] += tokens - from_folder
        elif load.failure:
            counters["kv_load_failures"] += 1
            self._failed.add(request.request_id)
            if self._folder:
                self._folder.forget(filed)


def _call_all(actions: Sequence[Callable[[], None]]) -> None:
    for action in actions:
        action()
