"""Host memory and the folder, as more of the prefix cache."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from podline.runner.kv.spec import Reach
from podline.workers.protocol.kv_tiers import Filed, Kept, Location, RestorePages, Tier, hit_counter
from podline.workers.protocol.kv_transfer import Copied, cut_into_segments, new_id, spans_in
from podline.workers.scheduler.kv.cache import Cache, Pinned, longest_hit, spans_of_hit
from podline.workers.scheduler.kv.host_tier import HostTier
from podline.workers.scheduler.kv.offloader import Destination, Offloader
from podline.workers.scheduler.kv.pool import Name, Watcher
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.rank import table_of
from podline.workers.scheduler.request import Request
from podline.workers.scheduler.setup import Fetch, Setup

_LEAST_TOKENS = 32  # Fewer are computed sooner than they are fetched.

Page = tuple[Reach, bytes]


class Search(Protocol):
    """It goes on beside the scheduler, and ends by a deadline."""

    @property
    def is_over(self) -> bool: ...
    @property
    def found(self) -> Mapping[Page, tuple[Filed, float]]: ...


class Folder(Destination, Protocol):
    """The folder's pages of one version of the weights. No call waits."""

    def search(self, hashes: Sequence[bytes]) -> Search: ...
    def learn(self, search: Any) -> None: ...
    def forget(self, pages: Iterable[Page]) -> None: ...


class Tiers:
    """A replica may have either of them, both or none."""

    def __init__(self, setup: Setup, caches: Sequence[Cache], outbox: Outbox, watch_host: Watcher) -> None:
        self._setup, self._config, self._size = setup, setup.spec.last, setup.spec.limits.page_size
        self._caches, self._outbox, self._watch_host = caches, outbox, watch_host
        self._host: HostTier | None = None
        self._folder: Folder | None = None
        self.offloaders: list[Offloader] = []
        self._searches: dict[Request, Search] = {}
        self.start_afresh(setup.spec.weights_version)

    def start_afresh(self, version: int) -> None:
        """No pages are on their way in. Those on their way out are forgotten."""
        self.close()
        setup, config = self._setup, self._config
        if setup.spec.options.kv_offloading_size:
            self._host = HostTier(config.dp, config.cache_groups.reaches, setup.host_slots, self._watch_host)
        if setup.open_folder:
            self._folder = setup.open_folder(version)
        tiers = (tier for tier in (self._host, self._folder) if tier)
        self.offloaders = [Offloader(setup.spec, self._caches, tier, self._outbox) for tier in tiers]

    def close(self) -> None:
        for offloader in self.offloaders:
            offloader.tier.close()

    @property
    def has_work(self) -> bool:
        return any(offloader.has_work for offloader in self.offloaders)

    def note_page(self, rank: int, name: Name, has_come: bool) -> None:
        for offloader in self.offloaders:
            offloader.note(rank, name, has_come)

    def note_copied(self, copied: Copied) -> None:
        for offloader in self.offloaders:
            offloader.note_copied(copied)

    def flush(self) -> None:
        for offloader in self.offloaders:
            offloader.flush()

    def note_end(self, request: Request) -> None:
        """Its pages are now the latest used, in every tier."""
        self._searches.pop(request, None)
        if self._host:
            for reach in dict.fromkeys(self._config.cache_groups.reaches):
                self._host.touch(request.rank, reach, request.hashes)
        for offloader in self.offloaders:
            offloader.offer(request.rank, request.hashes)

    def pages_in_memory(self, rank: int, hashes: Sequence[bytes], known: int = 0) -> int:
        if self._host is None:
            return known
        return longest_hit(self._config, hashes, partial(self._host.has, rank), known).pages

    def pin_hit(self, rank: int, hashes: Sequence[bytes]) -> Pinned:
        """Pins a prefix that host memory has, for a peer to pull."""
        assert self._host
        spans, slots, unpins = spans_of_hit(self._config, len(hashes)), {}, []
        for reach, pages in spans.items():
            held, unpin = self._host.pin(rank, reach, hashes[pages.start :])
            slots[reach] = [0] * pages.start + held
            unpins.append(unpin)
        tables = [slots[reach] for reach in self._config.cache_groups.reaches]
        return Pinned(rank, len(hashes) * self._size, tables, spans, partial(_call_all, unpins), True)

    def tokens_kept(self, request: Request, cached: int) -> int | None:
        """How many more than `cached` are worth fetching. None while the folder is being searched."""
        if not self.offloaders:
            return 0
        if (search := self._searches.get(request)) and not search.is_over:
            return None
        hashes, found = request.usable_hashes, search.found if search else {}

        def has(reach: Reach, block_hash: bytes) -> bool:
            return (reach, block_hash) in found or self._in_memory(request.rank, reach, block_hash)

        pages = longest_hit(self._config, hashes, has, cached // self._size).pages
        if self._folder and not search and (len(hashes) - pages) * self._size >= _LEAST_TOKENS:
            self._searches[request] = self._folder.search(hashes[pages:])
            return None
        return tokens if (tokens := pages * self._size - cached) >= _LEAST_TOKENS else 0

    def end_search(self, request: Request) -> None:
        if (search := self._searches.pop(request, None)) and self._folder:
            self._folder.learn(search)

    def fetch(self, request: Request, tokens: int) -> tuple[Tier, list[Fetch], Callable[[bool, bool], None]]:
        """For what `tokens_kept` has just found: the slowest tier, the copies, and who hears their end."""
        rank, hashes, stop = request.rank, request.hashes, request.planned // self._size
        pages = range(stop - tokens // self._size, stop)
        spans = spans_in(table_of(request).ids, self._config.cache_groups.reaches, pages)
        wanted = [(reach, hashes[page]) for reach, span in spans.items() for page in span]
        filed = [page for page in wanted if not self._in_memory(rank, *page)]
        locations: dict[Page, Location] = {page: self._searches[request].found[page][0] for page in filed}
        unpins = []
        for reach in spans if self._host else ():
            held = [page for page in wanted if page[0] == reach and page not in locations]
            assert self._host
            slots, unpin = self._host.pin(rank, reach, [block_hash for _, block_hash in held])
            locations |= dict(zip(held, slots, strict=True))
            unpins.append(unpin)

        def kept(reach: Reach, pages: range) -> Kept:
            return Kept(reach, pages, [locations[reach, hashes[page]] for page in pages])

        fetches: list[Fetch] = [
            RestorePages(new_id(), rank, tuple(kept(*each) for each in segment.items()))
            for segment in cut_into_segments(spans, self._setup.spec.segment)
        ]
        # A window or a state stands for more tokens than it holds, so a lone tier is credited with all.
        from_folder = tokens if filed == wanted else len({each for _, each in filed}) * self._size
        hits = {Tier.DIR: from_folder, Tier.HOST: tokens - from_folder}
        return Tier.DIR if filed else Tier.HOST, fetches, partial(self._note_fetched, hits, filed, unpins)

    def _in_memory(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        return self._host is not None and self._host.has(rank, reach, block_hash)

    def _note_fetched(
        self,
        hits: Mapping[Tier, int],
        filed: list[Page],
        unpins: list[Callable[[], None]],
        is_whole: bool,
        has_failed: bool,
    ) -> None:
        _call_all(unpins)
        counters = self._outbox.counters
        if is_whole:
            for tier, tokens in hits.items():
                counters[hit_counter(tier)] += tokens
        elif has_failed:
            counters["kv_load_failures"] += 1
            if self._folder:
                self._folder.forget(filed)


def _call_all(actions: Sequence[Callable[[], None]]) -> None:
    for action in actions:
        action()
