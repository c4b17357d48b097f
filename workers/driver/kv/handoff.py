"""Gives out tickets for this replica's pages, and redeems those of others. It runs on the engine's thread."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial

from podline.workers.driver.kv.leases import Leases, Pinned
from podline.workers.driver.kv.loads import Load, Loads
from podline.workers.driver.kv.window import Fetch
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.kv_tiers import Tier, hit_counter
from podline.workers.protocol.kv_transfer import (
    Geometry,
    KVTicket,
    PageTables,
    Purpose,
    arrange_transfer,
    cut_into_segments,
    spans_in,
)
from podline.workers.protocol.replica_messages import Received, RequestNews
from podline.workers.protocol.stage_messages import Holder

logger = logging.getLogger("ray.serve")

_MOST_PROVEN = 10_000  # Replicas come and go, so at this many the books start afresh.
_LOAN_SECONDS = 2  # for a peer to say what it has, and for each segment. It is busy, and may be stuck.


class Handoff:
    """`tell(message)` sends a message to the ingress of the request that it names."""

    def __init__(
        self, pipeline: Pipeline, tell: Callable[[RequestNews], None], later: Callable[..., None]
    ) -> None:
        self._pipeline = pipeline
        self._tell = tell
        self.leases = Leases(pipeline, tell)
        self.loads = Loads(pipeline, tell, later)
        self.counters: dict[str, float] = defaultdict(float)
        self._tickets: dict[str, KVTicket] = {}
        self._awaited: dict[str, float] = {}  # tickets of loans, until these deadlines
        self._proven: set[int] = set()

    @cached_property
    def _geometry(self) -> Geometry:
        spec, report = self._pipeline.spec, self._pipeline.reports[self._pipeline.hosts[0]]
        return Geometry(
            spec.model_id,
            spec.weights_version,
            spec.last.kv_dtype or spec.last.dtype,
            report.backend,
            report.page_layouts,
            spec.limits.page_size,
            spec.last.layer_runs,
        )

    def expire(self) -> None:
        now = time.monotonic()
        self.leases.expire(now)
        self.loads.expire(now)
        for request_id in [key for key, deadline in self._awaited.items() if deadline < now]:
            self.abandon(request_id, f"a peer did not answer within {_LOAN_SECONDS} s")

    def adopt_version(self, version: int) -> None:
        """Pages that other weights computed are of no use."""
        self._geometry = self._geometry._replace(weights_version=version)
        for request_id, ticket in list(self._tickets.items()):
            self.expect(request_id, ticket)

    def lease(self, request_id: str, pages: Pinned, purpose: Purpose) -> KVTicket:
        lease = self.leases.grant(request_id, pages, purpose)
        return KVTicket(self._geometry, self._holders(pages.rank), pages.tokens, 0, purpose, lease.id)

    def await_loan(self, request_id: str) -> None:
        self._awaited[request_id] = time.monotonic() + _LOAN_SECONDS

    def take_loan(self, request_id: str, ticket: KVTicket | None) -> None:
        if self._awaited.pop(request_id, None) and ticket:
            self.expect(request_id, ticket)

    def expect(self, request_id: str, ticket: KVTicket) -> None:
        self._tickets[request_id] = ticket
        pairs = zip(Geometry._fields, ticket.geometry, self._geometry, strict=True)
        if differences := [name for name, theirs, ours in pairs if theirs != ours]:
            self.abandon(request_id, f"its pages differ from ours in {' and '.join(differences)}")

    def expects(self, request_id: str) -> bool:
        return request_id in self._tickets or request_id in self._awaited

    def has_own_pages_coming(self, request_id: str) -> bool:
        """From the prefill pool, or from the replica that it has left."""
        return request_id in self._tickets and self._tickets[request_id].purpose != Purpose.LOAN

    def tokens_to_load(self, request_id: str, cached: int) -> int | None:
        """None while a ticket is awaited."""
        if ticket := self._tickets.get(request_id):
            return max(ticket.tokens - cached, 0)
        return None if request_id in self._awaited else 0

    def load(self, request_id: str, rank: int, page_ids: PageTables, tokens: int) -> None:
        """Called once the request has its pages. `tokens` is what `tokens_to_load` said."""
        if (ticket := self._tickets.pop(request_id, None)) is None:
            return
        if not tokens:
            self.counters["requests_moved_with_pages"] += ticket.purpose == Purpose.MOVE
            self._tell(Received(request_id, whole=True))
            return
        spec, size = self._pipeline.spec, self._geometry.page_size
        lacking = range((ticket.tokens - tokens) // size, -(-ticket.tokens // size))
        spans = spans_in(page_ids, spec.last.cache_groups.reaches, lacking)
        segments = cut_into_segments(
            spans, len(lacking) if ticket.purpose == Purpose.PREFILL else spec.segment
        )
        first, *others = (arrange_transfer(ticket, self._holders(rank), each) for each in segments)
        link = hash((ticket.holders, rank))  # It stands for the devices at both ends.
        fetches: list[Fetch] = [first._replace(with_proof=link not in self._proven), *others]
        on_end = partial(self._note_end, request_id, ticket.purpose, tokens, link)
        seconds = _LOAN_SECONDS * (1 + len(fetches)) if ticket.purpose == Purpose.LOAN else math.inf
        self.loads.start(request_id, Load(rank, page_ids, Tier.PEER, fetches, on_end), seconds)

    def abandon(self, request_id: str, reason: str | None) -> None:
        """Without a reason the request itself has ended. With one, it computes its own prompt."""
        if not self.expects(request_id):
            self.loads.abandon(request_id, reason)
            return
        self._awaited.pop(request_id, None)
        ticket = self._tickets.pop(request_id, None)
        self._tell(Received(request_id, whole=False))
        if reason:
            logger.warning("Computing a prompt here after all: %s", reason)
            self._count_failure(ticket.purpose if ticket else Purpose.LOAN)

    def _holders(self, rank: int) -> tuple[Holder, ...]:
        reports = self._pipeline.reports.values()
        return tuple(holder for report in reports for holder in report.holders if holder.rank == rank)

    def _count_failure(self, purpose: Purpose) -> None:
        self.counters["kv_transfer_fallbacks" if purpose == Purpose.PREFILL else "kv_load_failures"] += 1

    def _note_end(self, request_id: str, purpose: Purpose, tokens: int, link: int, load: Load) -> None:
        self._tell(Received(request_id, whole=not load.fetches))
        if load.failure:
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
            self.counters[name] += count
