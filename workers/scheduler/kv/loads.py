"""Pages on their way into the pool, from another replica or from a tier, a segment at a time.

Each segment comes first to the devices, and goes into the pool between two steps. So a copy that fails
leaves the pool untouched, and its request computes what the pages held.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from podline.workers.protocol.kv_tiers import Tier, hit_counter
from podline.workers.protocol.kv_transfer import (
    Copied,
    DropPages,
    Geometry,
    KVTicket,
    PlacePages,
    PullPages,
    Purpose,
    Transfer,
    arrange_transfer,
    cut_into_segments,
    spans_in,
)
from podline.workers.protocol.replica_messages import Received, Wanted
from podline.workers.scheduler.kv.tiers import Tiers
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.rank import Rank, table_of
from podline.workers.scheduler.request import LOADING, WAITING, Request
from podline.workers.scheduler.setup import Fetch, Setup

_MOST_PROVEN = 10_000  # Replicas come and go, so at this many the books start afresh.
_LOAN_SECONDS = 2  # for a peer to say what it has, and for each segment. It is busy, and may be stuck.


@dataclass
class _Load:
    source: Tier  # Each has a window of its own, so that one that hangs holds up no other.
    fetches: list[Fetch]  # those that are still to come, the largest first
    deadline: float
    on_end: Callable[["_Load", bool], None]  # hears whether it has failed, as opposed to being given up
    asked_at: float | None = None
    bytes: int = 0
    seconds: float = 0.0


class Loads:
    def __init__(self, setup: Setup, ranks: Sequence[Rank], tiers: Tiers, outbox: Outbox) -> None:
        self._setup, self._spec, self._size = setup, setup.spec, setup.spec.limits.page_size
        self._ranks, self._tiers, self._outbox = ranks, tiers, outbox
        self.geometry = setup.geometry
        self.open: dict[Request, _Load] = {}
        self._awaited: dict[Request, float] = {}  # tickets of loans, until these deadlines
        # Of requests with one prefix, the first fetches it and the others wait. It goes by its first page.
        self._fetchers: dict[tuple[int, bytes], Request] = {}
        self._prefixes: dict[Request, tuple[int, bytes]] = {}
        self._proven: set[int] = set()

    def expects(self, request: Request) -> bool:
        return request.ticket is not None or request in self._awaited

    def await_loan(self, request: Request) -> None:
        self._awaited[request] = self._outbox.now + _LOAN_SECONDS

    def take_loan(self, request: Request, ticket: KVTicket | None) -> None:
        if self._awaited.pop(request, None) and ticket:
            self.expect(request, ticket)

    def expect(self, request: Request, ticket: KVTicket) -> None:
        request.ticket = ticket
        pairs = zip(Geometry._fields, ticket.geometry, self.geometry, strict=True)
        if differences := [name for name, one, other in pairs if one != other]:
            self.abandon(request, f"its pages differ from ours in {' and '.join(differences)}")

    def tokens_elsewhere(self, request: Request, cached: int) -> int | None:
        """How many more than `cached` it can load. None until a peer and the folder have answered."""
        self._stop_fetching(request)
        ticket, hashes = request.ticket, request.usable_hashes
        lent = max(ticket.tokens - cached, 0) if ticket else 0
        if ticket and ticket.purpose != Purpose.LOAN:
            return lent
        if cached // self._size >= len(hashes):
            return 0
        prefix = request.rank, hashes[cached // self._size]
        if (other := self._fetchers.get(prefix)) and other.work.priority <= request.work.priority:
            return None
        kept = self._tiers.tokens_kept(request, cached) if request.may_load else 0
        is_known = kept is not None and request not in self._awaited
        if not other and (kept or lent or not is_known):
            self._fetchers[prefix], self._prefixes[request] = request, prefix
        if kept is None or not is_known:
            return None
        if kept > lent:
            self._return_ticket(request, whole=False)
        return max(kept, lent)

    def start(self, request: Request, tokens: int) -> None:
        """Once the request has its pages. `tokens` is what `tokens_elsewhere` has just said."""
        ticket, seconds = request.ticket, self._spec.options.kv_transfer_timeout
        if not tokens:
            self._outbox.counters["requests_moved_with_pages"] += bool(
                ticket and ticket.purpose == Purpose.MOVE
            )
            self._return_ticket(request, whole=bool(ticket))
            self._tiers.end_search(request)
            return
        if ticket:
            load = self._from_replica(request, ticket, tokens)
            if ticket.purpose == Purpose.LOAN:
                seconds = min(seconds, _LOAN_SECONDS * (1 + len(load.fetches)))
        else:
            source, fetches, on_end = self._tiers.fetch(request, tokens)
            load = _Load(source, fetches, 0, lambda load, has_failed: on_end(not load.fetches, has_failed))
        self._tiers.end_search(request)
        load.deadline, self.open[request], request.ticket = self._outbox.now + seconds, load, None
        request.become(LOADING)
        del self._ranks[request.rank].prompts[request]
        self._fetch_what_fits(load.source)

    def abandon(self, request: Request, reason: str | None) -> None:
        """Without a reason the request itself has ended. With one, it computes what the pages held."""
        self._stop_fetching(request)
        load, ticket = self.open.get(request), request.ticket
        if reason and (load or self.expects(request)):
            self._outbox.warnings.append(f"Computing a prompt here after all: {reason}")
        if load:
            if load.asked_at is not None:
                self._outbox.orders.append(DropPages(load.fetches[0].id))
            self._ranks[request.rank].drop_pages(request)
            request.planned = 0
            request.may_load &= load.source == Tier.PEER
            self._end(request, has_failed=reason is not None)
        elif self.expects(request):
            if reason:
                self._count_failure(ticket.purpose if ticket else Purpose.LOAN)
            self._return_ticket(request, whole=False)

    def expire(self) -> None:
        now = self._outbox.now
        for request in [each for each, load in self.open.items() if load.deadline < now]:
            self.abandon(request, "its pages did not arrive in time")
        for request in [each for each, deadline in self._awaited.items() if deadline < now]:
            self.abandon(request, f"a peer did not answer within {_LOAN_SECONDS} s")

    def note_copied(self, copied: Copied) -> None:
        asking = (each for each, load in self.open.items() if load.fetches[0].id == copied.transfer_id)
        if (request := next(asking, None)) is None:
            return
        if copied.error:
            self.abandon(request, copied.error)
            return
        load, table = self.open[request], table_of(request)
        page_ids = [list(ids) for ids in table.ids]
        self._outbox.orders.append(PlacePages(load.fetches.pop(0).id, request.rank, page_ids))
        load.bytes += copied.bytes
        load.seconds += self._outbox.now - (load.asked_at or 0)
        if load.fetches:  # At once, since asking for the next is what frees the last in the sender's window.
            self._ask(request, load)
        else:
            self._ranks[request.rank].cache.publish(table, request.hashes, request.planned)
            self._stop_fetching(request)
            self._end(request, has_failed=False)

    def _from_replica(self, request: Request, ticket: KVTicket, tokens: int) -> _Load:
        spec, is_prefilled = self._spec, ticket.purpose == Purpose.PREFILL
        lacking = range((ticket.tokens - tokens) // self._size, -(-ticket.tokens // self._size))
        spans = spans_in(table_of(request).ids, spec.last.cache_groups.reaches, lacking)
        segments = cut_into_segments(spans, len(lacking) if is_prefilled else spec.segment)
        first, *others = (
            arrange_transfer(ticket, self._setup.holders_of(request.rank), each) for each in segments
        )
        link = hash((ticket.holders, request.rank))  # It stands for the devices at both ends.
        if is_prefilled:  # These pages were computed for this very request.
            request.cached_tokens = ticket.cached_tokens
        on_end = partial(self._note_pulled, request, ticket.purpose, tokens, link)
        return _Load(Tier.PEER, [first._replace(with_proof=link not in self._proven), *others], 0, on_end)

    def _note_pulled(
        self, request: Request, purpose: Purpose, tokens: int, link: int, load: _Load, has_failed: bool
    ) -> None:
        self._outbox.tell(request.key.client, Received(request.key.id, whole=not load.fetches))
        if has_failed:
            self._count_failure(purpose)
        if load.fetches:
            return
        if len(self._proven) >= _MOST_PROVEN:
            self._proven.clear()
        self._proven.add(link)
        counts: dict[Purpose, dict[str, float]] = {
            Purpose.PREFILL: {
                "kv_transfers": 1,
                "kv_transfer_bytes": load.bytes,
                "kv_transfer_seconds": load.seconds,
            },
            Purpose.MOVE: {"requests_moved_with_pages": 1},
            Purpose.LOAN: {hit_counter(Tier.PEER): tokens},
        }
        for name, count in counts[purpose].items():
            self._outbox.counters[name] += count

    def _count_failure(self, purpose: Purpose) -> None:
        name = "kv_transfer_fallbacks" if purpose == Purpose.PREFILL else "kv_load_failures"
        self._outbox.counters[name] += 1

    def _return_ticket(self, request: Request, whole: bool) -> None:
        if self.expects(request):
            self._awaited.pop(request, None)
            request.ticket = None
            self._outbox.tell(request.key.client, Received(request.key.id, whole))

    def _stop_fetching(self, request: Request) -> None:
        if prefix := self._prefixes.pop(request, None):
            del self._fetchers[prefix]

    def _end(self, request: Request, has_failed: bool) -> None:
        load = self.open.pop(request)
        request.become(WAITING)
        self._ranks[request.rank].prompts[request] = None
        load.on_end(load, has_failed)
        self._fetch_what_fits(load.source)

    def _fetch_what_fits(self, source: Tier) -> None:
        spec = self._spec
        queue = ((each, load.fetches[0]) for each, load in self.open.items() if load.source == source)
        size = spec.transfer_window if source == Tier.PEER else spec.segment_window
        for request in self._setup.within_window(size, queue):
            if (load := self.open[request]).asked_at is None:
                self._ask(request, load)

    def _ask(self, request: Request, load: _Load) -> None:
        load.asked_at = self._outbox.now
        if isinstance(fetch := load.fetches[0], Transfer):
            self._outbox.tell(request.key.client, Wanted(request.key.id, fetch))
        self._outbox.orders.append(PullPages(fetch) if isinstance(fetch, Transfer) else fetch)
