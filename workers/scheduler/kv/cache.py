"""One rank's pages on the devices: a pool for each kind of cache, and a page table for each request.

Every cache group's table has an entry for each page of the sequence, and `NULL` where the group keeps
nothing. A group's `Reach` says which entries those are.

A recurrent state is worth thousands of tokens' keys. So its table has one only where the sequence stands,
and where another prompt is likely to start. A state that the sequence has passed is a snapshot.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from podline.runner.batching.plan import NewPages
from podline.runner.config import StageConfig
from podline.runner.kv.spec import Reach
from podline.workers.protocol.kv_transfer import PageTables, Spans, spans_in
from podline.workers.scheduler.kv.pool import NULL, Name, Pool, Watcher


@dataclass(eq=False, slots=True)
class PageTable:
    ids: list[list[int]]  # by cache group, as are the next three
    passed: list[int]  # pages that it has let go of
    published: list[int]
    sent: list[int]  # to the stages
    known: int  # tokens that it came with
    landmarks: set[int]  # the pages whose snapshots are worth keeping
    snapshots: dict[int, tuple[int, Name]] = field(default_factory=dict)  # each group's last other one


class Pinned(NamedTuple):
    """A sequence's pages, which nothing evicts until `unpin` is called."""

    rank: int
    tokens: int
    page_ids: PageTables
    spans: Spans
    unpin: Callable[[], None]
    in_host_memory: bool = False


class Hit(NamedTuple):
    pages: int
    shared: int  # that it has in common with a cached sequence. A missing window or state makes it more.


class Cache:
    def __init__(self, rank: int, config: StageConfig, pages: int, watcher: Watcher) -> None:
        self.rank = rank
        self._config, self._size = config, config.limits.page_size
        self._reaches = reaches = config.cache_groups.reaches
        self._groups = {reach: [g for g, each in enumerate(reaches) if each == reach] for reach in reaches}
        by_kind = {reach.kind: config.pool_size(reach, pages) for reach in reaches}
        pools = {kind: Pool(size, watcher) for kind, size in by_kind.items()}
        self.pools = list(pools.values())
        self._pool_of = [pools[reach.kind] for reach in reaches]
        # A state takes in neither drafts nor a token that another replica will run again.
        self._lag = max(config.drafts, config.hands_over) * config.cache_groups.has_states
        self.unwritten: set[bytes] = set()  # snapshots of the step being planned. Its rows can't read them.

    @property
    def usage(self) -> float:
        return max(pool.usage for pool in self.pools)

    def usage_without(self, table: PageTable) -> float:
        """The table shares no page with another."""
        held = Counter[Pool]()
        for pool, ids in zip(self._pool_of, table.ids, strict=True):
            held[pool] += len(ids) - ids.count(NULL)
        return max(pool.usage_without(held[pool]) for pool in self.pools)

    def forget_all(self) -> None:
        for pool in self.pools:
            pool.forget_all()

    def has(self, reach: Reach, block_hash: bytes) -> bool:
        groups = self._groups[reach]
        named = self._pool_of[groups[0]].named
        return all((group, block_hash) in named for group in groups)

    def look_up(self, hashes: Sequence[bytes]) -> Hit:
        return longest_hit(self._config, hashes, self.has)

    def open(
        self, hashes: Sequence[bytes], hit: Hit, known: int, prompt: int, loaded: int
    ) -> PageTable | None:
        """For `known` tokens, of which `loaded` come after the hit from elsewhere. None if room is short.

        Groups that keep every page get all of them now, so that prompts that share steps can all finish.
        """
        pages, needs = -(-known // self._size), Counter[Pool]()
        for reach, pool in zip(self._reaches, self._pool_of, strict=True):
            needs[pool] += (pages - hit.pages) * reach.keeps_all
            if reach.recurrent:  # Otherwise sequences that wait could hold every state.
                needs[pool] += self._config.limits.states_per_sequence
        if any(count > pool.free for pool, count in needs.items()):
            return None
        ids, groups = self._ids_of_hit(hashes[: hit.pages]), len(self._reaches)
        for pool, held in zip(self._pool_of, ids, strict=True):
            pool.hold(held)
        landmarks = {hit.pages - 1, hit.shared - 1, (prompt - 1) // self._size - 1} if hashes else set()
        table = PageTable(ids, [0] * groups, [hit.pages] * groups, [0] * groups, known, landmarks)
        at_hand = hit.pages * self._size + loaded
        if not self.reserve(table, at_hand, at_hand):
            self.close(table)
            return None
        return table

    def reserve(self, table: PageTable, first: int, end: int) -> bool:
        """Makes room for a step that runs positions `first` to `end`, and lets go of what lies behind it."""
        wanted, needs = [], dict.fromkeys(self.pools, 0)
        for group, reach in enumerate(self._reaches):
            if not reach.keeps_all:
                self._pass(table, group, reach.first_read(first) // self._size)
            wanted.append(self._next_entries(table, group, first, end))
            needs[self._pool_of[group]] += sum(wanted[-1])
        if any(count > pool.free for pool, count in needs.items()):
            return False
        for ids, pool, entries in zip(table.ids, self._pool_of, wanted, strict=True):
            ids += [pool.take() if is_kept else NULL for is_kept in entries]
        return True

    def settled(self, table: PageTable, computed: int) -> int:
        """The least that the states have taken in, once this many tokens have been computed."""
        return max(min(computed, table.known - self._config.hands_over), computed - self._lag)

    def publish(self, table: PageTable, hashes: Sequence[bytes], computed: int) -> None:
        """Puts the pages that are full into the prefix cache."""
        for group, reach in enumerate(self._reaches):
            tokens = self.settled(table, computed) if reach.recurrent else computed
            for page in range(table.published[group], min(tokens // self._size, len(hashes))):
                table.published[group] = page + 1
                if page_id := table.ids[group][page]:
                    self._pool_of[group].publish(page_id, (group, hashes[page]))
                    if reach.recurrent:
                        self._note_snapshot(table, group, page, hashes[page])

    def next_to_publish(self, table: PageTable, computed: int) -> int:
        """How many tokens will have been computed when `publish` next has something to do."""
        next_page = (min(table.published) + 1) * self._size
        return next_page + self._lag if computed >= next_page else next_page

    def news(self, table: PageTable, slot: int, end: int) -> Iterator[NewPages]:
        """The entries that the stages lack for positions before `end`."""
        pages = -(-end // self._size)
        for group, (ids, sent) in enumerate(zip(table.ids, table.sent, strict=True)):
            if new := ids[sent:pages]:
                table.sent[group] += len(new)
                yield NewPages(slot, group, sent, new)

    def close(self, table: PageTable) -> None:
        for pool, ids in zip(self._pool_of, table.ids, strict=True):
            pool.release(reversed(ids))  # A prefix is evicted from its end.

    def pin(self, page_ids: PageTables, tokens: int) -> Pinned:
        pages = range(-(-tokens // self._size))
        tables = [ids[: len(pages)] for ids in page_ids]
        for pool, ids in zip(self._pool_of, tables, strict=True):
            pool.hold(ids)
        unpin = partial(self.close, PageTable(tables, [], [], [], tokens, set()))
        return Pinned(self.rank, tokens, tables, spans_in(tables, self._reaches, pages), unpin)

    def pin_hit(self, hashes: Sequence[bytes]) -> Pinned:
        return self.pin(self._ids_of_hit(hashes), len(hashes) * self._size)

    def write_ids(self, tables: PageTables, reach: Reach, hashes: Sequence[bytes], first: int = 0) -> None:
        """Enters cached pages into the tables of this reach's groups."""
        for group in self._groups[reach]:
            named = self._pool_of[group].named
            tables[group][first : first + len(hashes)] = [named[group, each][0] for each in hashes]

    def _ids_of_hit(self, hashes: Sequence[bytes]) -> list[list[int]]:
        tables = [[NULL] * len(hashes) for _ in self._reaches]
        for reach, pages in spans_of_hit(self._config, len(hashes)).items():
            self.write_ids(tables, reach, hashes[pages.start :], pages.start)
        return tables

    def _next_entries(self, table: PageTable, group: int, first: int, end: int) -> list[bool]:
        """Whether each entry that the table gains gets a page."""
        reach, size, have = self._reaches[group], self._size, len(table.ids[group])
        if reach.keeps_all:
            return [True] * (-(-max(end, table.known) // size) - have)
        pages, oldest = range(have, -(-end // size)), reach.first_read(first) // size
        if not reach.recurrent:
            return [page >= oldest for page in pages]
        # Past the known tokens every page gets a state, since only the devices know where it stands.
        last = (min(end, table.known - self._config.hands_over) - 1) // size
        generates = not self._config.hands_over
        return [
            page == last or (generates and page > last) or (page >= first // size and page in table.landmarks)
            for page in pages
        ]

    def _pass(self, table: PageTable, group: int, oldest: int) -> None:
        ids, passed = table.ids[group], table.passed[group]
        if (oldest := min(oldest, len(ids))) > passed:
            self._pool_of[group].release(ids[passed:oldest])
            ids[passed:oldest], table.passed[group] = [NULL] * (oldest - passed), oldest

    def _note_snapshot(self, table: PageTable, group: int, page: int, block_hash: bytes) -> None:
        """The one before it is the next to be evicted, or a long answer would push out everyone else's."""
        self.unwritten.add(block_hash)
        if page not in table.landmarks:
            if earlier := table.snapshots.get(group):
                self._pool_of[group].evict_next(*earlier)
            table.snapshots[group] = table.ids[group][page], (group, block_hash)


def spans_of_hit(config: StageConfig, pages: int) -> Spans:
    """What a sequence needs in order to go on after this many pages."""
    size = config.limits.page_size
    return {
        reach: range(reach.first_read(pages * size) // size, pages) for reach in config.cache_groups.reaches
    }


def longest_hit(
    config: StageConfig, hashes: Sequence[bytes], has: Callable[[Reach, bytes], bool], known: int = 0
) -> Hit:
    """What can be skipped with the pages that some place `has`, if the first `known` are already at hand."""
    reaches, size = dict.fromkeys(config.cache_groups.reaches), config.limits.page_size
    end = max(len(hashes), known)
    for reach in (each for each in reaches if each.keeps_all):
        end = next((page for page in range(known, end) if not has(reach, hashes[page])), end)
    shared, bounded = end, [each for each in reaches if not each.keeps_all]
    while True:
        # A hole spoils every hit that is longer than the pages before it.
        holes = (
            page
            for reach in bounded
            for page in reversed(range(max(reach.first_read(end * size) // size, known), end))
            if not has(reach, hashes[page])
        )
        if (hole := next(holes, None)) is None:
            return Hit(end, shared if len(bounded) < len(reaches) else end)
        end = hole
