"""A driver's dealings with the folder that all replicas share. The engine's thread never waits for it.

No one keeps an index. A page is there if its files are, and each writer deletes as much as it adds.
"""

import hashlib
import itertools
import logging
import math
import random
import statistics
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache

from podline.runner.kv.spec import Reach
from podline.workers.driver.pipeline import Pipeline
from podline.workers.host.caches import code_digest
from podline.workers.protocol.kv_tiers import Filed, Location, Tile
from podline.workers.protocol.kv_transfer import Copied
from podline.workers.sources.kv_folder import FORMAT, LEVELS, File, KVFolder, open_folder, page_name, tile_of

logger = logging.getLogger("ray.serve")

_SEARCH_SECONDS = 2
_LISTINGS_AT_ONCE = 32
_PAUSE_SECONDS = 5  # after a write has failed

Page = tuple[Reach, bytes]


# A bucket is trimmed to the first share of its room, about each time that the second has been added.
_KEPT, _BETWEEN_SWEEPS = 0.8, 0.1
_FULL = 0.98  # The rest of the size is left for the files' headers.
_LEAST_PAGES_IN_A_BUCKET = 64


@dataclass
class Search:
    """What it has found by its deadline is what there is."""

    hashes: Sequence[bytes]
    deadline: float
    found: dict[Page, tuple[Filed, float]] = field(default_factory=dict)  # with the time of writing
    has_ended: bool = False

    @property
    def is_over(self) -> bool:
        return self.has_ended or time.monotonic() > self.deadline


class FolderTier:
    """The replica itself can hold `at_hand` pages. `wake()` tells the engine that a search has ended."""

    def __init__(self, pipeline: Pipeline, version: int, at_hand: int, wake: Callable[[], None]) -> None:
        options, config = pipeline.spec.options, pipeline.spec.last
        assert options.kv_offloading_dir
        self._folder = open_folder(options.kv_offloading_dir)
        self._namespace = _namespace(pipeline, version)
        self._groups = config.cache_groups
        self._wake = wake
        in_a_page = config.limits.page_size * self._groups.numbers(1, recurrent=False)
        in_a_state = self._groups.numbers(1, recurrent=True)
        self._most_bytes = {  # that a page can have, which is in float32
            reach: 4 * (in_a_state if reach.recurrent else in_a_page) for reach in self._groups.reaches
        }
        self._sweeper = Sweeper(self._folder, options.kv_offloading_dir_size * 2**30, 2 * in_a_page)
        self._searchers = ThreadPoolExecutor(4, "kv-search")
        self._listers = ThreadPoolExecutor(_LISTINGS_AT_ONCE, "kv-list")
        self._searches: dict[int, Search] = {}  # that a thread has yet to end
        self._written: OrderedDict[Page, float] = OrderedDict()
        self._most_remembered = 2 * at_hand
        self._paused_until = 0.0
        self._cover = lru_cache(256)(self._choose_tiles)

    def close(self) -> None:
        for threads in self._searchers, self._listers, self._sweeper.thread:
            threads.shutdown(wait=False, cancel_futures=True)

    def search(self, hashes: Sequence[bytes]) -> Search:
        """While one is overdue the folder is too slow to be asked, and no more pile up behind it."""
        search = Search(hashes, time.monotonic() + _SEARCH_SECONDS)
        if any(each.is_over and not each.has_ended for each in list(self._searches.values())[:1]):
            search.deadline = 0
        else:
            self._searches[id(search)] = search
            self._searchers.submit(self._run, search)
        return search

    def learn(self, search: Search) -> None:
        """What is there needn't be written, and what isn't must be, whatever this replica wrote before."""
        for page in itertools.product(set(self._groups.reaches), search.hashes if search.has_ended else ()):
            if page in search.found:
                self._remember([page], search.found[page][1])
            else:
                self._written.pop(page, None)

    def forget(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self._written.pop(page, None)

    # For the offloader.

    def room_for(self, reach: Reach) -> int:
        is_paused = time.monotonic() <= self._paused_until
        return 0 if is_paused else self._sweeper.room_for(self._most_bytes[reach])

    def lacks(self, rank: int, reach: Reach, block_hash: bytes) -> bool:
        """A page that is in use is written again before it is old enough to be deleted."""
        return self._written.get((reach, block_hash), 0) <= self._sweeper.horizon

    def reserve(self, rank: int, reach: Reach, hashes: Sequence[bytes]) -> dict[bytes, Location]:
        self._remember(((reach, each) for each in hashes), time.time())
        self._sweeper.arriving += len(hashes) * self._most_bytes[reach]
        return {each: Filed(page_name(self._namespace, each)) for each in hashes}

    def settle(self, reach: Reach, hashes: Sequence[Sequence[bytes]], copied: Copied) -> None:
        # A store may have begun under the tier of the weights before.
        reserved = sum(map(len, hashes)) * self._most_bytes[reach]
        self._sweeper.arriving -= min(reserved, self._sweeper.arriving)
        self._sweeper.debt += copied.bytes
        self._sweeper.keeps_up()
        if copied.error:
            if time.monotonic() > self._paused_until:
                logger.warning("Pages could not be written to --kv-offloading-dir: %s", copied.error)
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            self.forget((reach, each) for of_rank in hashes for each in of_rank)

    def _remember(self, pages: Iterable[Page], written_at: float) -> None:
        for page in pages:
            self._written[page] = written_at
            self._written.move_to_end(page)
        while len(self._written) > self._most_remembered:
            self._written.popitem(last=False)

    def _run(self, search: Search) -> None:
        """In waves that grow, since most searches end at their first page."""
        try:
            done, wave = 0, 1
            while done < len(search.hashes) and not search.is_over:
                hashes = search.hashes[done : done + wave]
                for found in self._listers.map(self._look_at, hashes):
                    search.found |= found
                if any((self._groups.reaches[0], each) not in search.found for each in hashes):
                    break
                done, wave = done + wave, min(4 * wave, _LISTINGS_AT_ONCE)
            search.has_ended = not search.is_over
        except OSError as error:
            logger.warning("--kv-offloading-dir could not be searched: %s", error)
        finally:
            search.deadline = 0
            del self._searches[id(search)]
            self._wake()

    def _look_at(self, block_hash: bytes) -> dict[Page, tuple[Filed, float]]:
        name = page_name(self._namespace, block_hash)
        times = {
            tile: file.written_at for file in self._folder.files_under(name) if (tile := tile_of(file.name))
        }
        return {
            (reach, block_hash): (Filed(name, tiles), min(map(times.__getitem__, tiles)))
            for reach, tiles in self._cover(frozenset(times)).items()
        }

    def _choose_tiles(self, tiles: frozenset[Tile]) -> dict[Reach, tuple[Tile, ...]]:
        """For each reach whose layers and heads are all there. Several layouts may have written them."""
        groups, chosen = self._groups, defaultdict(list)
        lacking: dict[Reach, set[tuple[int, int]]] = defaultdict(set)
        for layer in groups.layers:
            reach, spec = groups.kind_of(layer)
            lacking[reach] |= {(layer, head) for head in range(spec.heads)}
        for tile in sorted(tiles, key=lambda tile: (-len(tile.layers) * len(tile.heads), str(tile))):
            if tile.layers.start in groups.layers:
                reach, _ = groups.kind_of(tile.layers.start)
                if cells := lacking[reach].intersection(
                    itertools.product(groups.alike(tile.layers), tile.heads)
                ):
                    lacking[reach] -= cells
                    chosen[reach].append(tile)
        return {reach: tuple(each) for reach, each in chosen.items() if not lacking[reach]}


def _namespace(pipeline: Pipeline, version: int) -> bytes:
    """All that decides a page's bytes, besides its hash of tokens, adapter, images and cache salt."""
    spec, config = pipeline.spec, pipeline.spec.last
    task, is_dummy = pipeline.weights[version], spec.options.load_format == "dummy" and not version
    weights = task.source.cache_stamp, is_dummy, task.arrays and task.id
    drafter = bool(config.draft_attentions) and (
        config.drafter,
        spec.draft_source and spec.draft_source.cache_stamp,
    )
    form = config.dtype, config.kv_dtype, config.limits.page_size, pipeline.reports[pipeline.hosts[0]].backend
    drafts = config.drafts * config.cache_groups.has_states  # A state has room for their inputs.
    extras = config.returns_experts, config.batch_invariant
    return hashlib.sha256(
        repr(
            (FORMAT, code_digest("workers/stage/kv"), config.model, weights, drafter, form, drafts, extras)
        ).encode()
    ).digest()


class Sweeper:
    """Keeps the folder within its size, by deleting the oldest pages of one bucket of names at a time.

    Its work is in proportion to what this replica writes, however large the folder or many the replicas.
    Writes go on during a sweep, but only as far as the room that the sweeps before it have left.
    """

    def __init__(self, folder: KVFolder, size: float, page_bytes: int) -> None:
        self._folder = folder
        levels = min(max(int(math.log(size / page_bytes / _LEAST_PAGES_IN_A_BUCKET, 16)), 0), LEVELS)
        buckets = ["/".join(digits) for digits in itertools.product("0123456789abcdef", repeat=levels)]
        self._buckets = itertools.cycle(random.sample(buckets, len(buckets)))
        self._room = size / len(buckets)
        self.thread = ThreadPoolExecutor(1, "kv-sweep")
        self._share = _BETWEEN_SWEEPS * self._room
        # Each of the other buckets may have gained a share since its last sweep.
        self._headroom = (_FULL - _KEPT) * size - (len(buckets) - 1) * self._share
        self._sweeping: Future[None] | None = None
        # Bytes go from `arriving` to `debt` when they are written, and then to the sweep that pays for them.
        self.arriving = 0
        self.debt = 2 * self._share  # The folder may be full at first.
        self._paying = 0.0
        self.horizon = 0.0  # Pages that were written before it are soon to go.

    def room_for(self, page_bytes: int) -> int:
        """How many such pages may set out now. One that is larger than the headroom goes alone."""
        if not self.keeps_up():
            return 0
        busy = self.arriving + self._paying
        return max(int((self._headroom - self.debt - busy) // page_bytes), 0 if busy else 1)

    def keeps_up(self) -> bool:
        """Starts a sweep if one is due."""
        if self._sweeping is None or self._sweeping.done():
            shares, self.debt = divmod(self.debt, self._share)
            self._paying = shares * self._share
            if buckets := set(itertools.islice(self._buckets, int(shares))):
                self._sweeping = self.thread.submit(self._sweep_all, buckets)
        return self.debt < self._share

    def _sweep_all(self, buckets: set[str]) -> None:
        try:
            for bucket in buckets:
                self._sweep(bucket)
        except OSError as error:
            logger.warning("Old pages could not be deleted from --kv-offloading-dir: %s", error)

    def _sweep(self, bucket: str) -> None:
        pages: dict[str, list[File]] = defaultdict(list)
        for file in self._folder.files_under(bucket):
            pages[file.name.rpartition("/")[0]].append(file)
        newest_first = sorted(pages.values(), key=lambda files: -max(file.written_at for file in files))
        totals = itertools.accumulate(sum(file.size for file in files) for files in newest_first)
        kept = sum(total <= _KEPT * self._room for total in totals)
        if 0 < kept < len(newest_first):
            self.horizon = statistics.median(files[0].written_at for files in newest_first[:kept])
        self._folder.delete([file.name for files in newest_first[kept:] for file in files])
