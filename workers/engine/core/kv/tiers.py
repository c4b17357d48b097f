"""Host memory and the folder, as more of the prefix cache. It serves one version of the weights."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
_LOOKUP_SECONDS = 0.25


@dataclass
class _Lookup:
    search: Search | None = None
    has_failed: bool = False  # A load has, so the request computes its prompt.
    cached: int = 0
    tokens: int = 0  # that the tiers have beyond those
    good_until: float = 0.0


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
        self._lookups: dict[str, _Lookup] = {}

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
        self._lookups.pop(request.request_id, None)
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

    def tokens_to_load(self, rank: int, request: Request, cached: int) -> int | None:
        """None while the folder is being searched. vLLM asks in every step while the request lacks room."""
        lookup, now = self._lookups.setdefault(request.request_id, _Lookup()), time.monotonic()
        if lookup.has_failed:
            return 0
        if lookup.search and not lookup.search.is_over:
            return None
        if lookup.cached != cached or now > lookup.good_until:
            hashes, found = usable_hashes(request, self._size), lookup.search.found if lookup.search else {}
            pages = longest_hit(
                self._config,
                hashes,
                cached // self._size,
                lambda *page: page in found or self._in_memory(rank, *page),
            )
            if self._folder and not lookup.search and (len(hashes) - pages) * self._size >= _LEAST_TOKENS:
                lookup.search = self._folder.search(hashes[pages:])
                return None
            lookup.cached, lookup.tokens = cached, pages * self._size - cached
            lookup.good_until = now + _LOOKUP_SECONDS
        return lookup.tokens if lookup.tokens >= _LEAST_TOKENS else 0

    def load(self, rank: int, request: Request, page_ids: PageTables, tokens: int) -> None:
        """Called once the request has its pages. `tokens` is what `tokens_to_load` has just said."""
        search = self._lookups.pop(request.request_id, _Lookup()).search
        if search and self._folder:
            self._folder.learn(search)
        if not tokens:
            return
        stop, hashes, found = len(page_ids[0]), request.block_hashes, search.found if search else {}
        spans = spans_in(
            page_ids, self._config.cache_groups.reaches, range(stop - tokens // self._size, stop)
        )
        wanted = [(reach, hashes[page]) for reach, pages in spans.items() for page in pages]
        filed = [page for page in wanted if not self._in_memory(rank, *page)]
        if not all(page in found for page in filed):  # Evicted since the look-up
            self._handoff.loads.refuse(request.request_id)
            return
        locations: dict[Page, Location] = {page: found[page][0] for page in filed}
        unpins = []
        for reach in spans:
            if self._host and (
                held := [page for page in wanted if page[0] == reach and page not in locations]
            ):
                slots, unpin = self._host.pin(rank, reach, [block_hash for _, block_hash in held])
                locations |= dict(zip(held, slots, strict=True))
                unpins.append(unpin)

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
            self._lookups[request.request_id] = _Lookup(has_failed=True)
            if self._folder:
                self._folder.forget(filed)


def _call_all(actions: Sequence[Callable[[], None]]) -> None:
    for action in actions:
        action()
