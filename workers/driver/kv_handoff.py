"""A driver's books on pages that leave its replica, and on pages that come to it.

Pages in flight are copies, on both sides. Each side keeps them within a window, which is left free when
the pool is sized, and other transfers wait their turn. All of this runs on the engine's thread.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.kv_transfer import (
    Geometry,
    KVTicket,
    OfferPages,
    PageTables,
    PlacePages,
    Pulled,
    Transfer,
    WithdrawPages,
    arrange_transfer,
)
from podline.workers.protocol.replica_messages import LeaseEnded, Received, RequestNews, Wanted
from podline.workers.protocol.stage_messages import Holder

logger = logging.getLogger("ray.serve")

_MOST_PROVEN = 10_000  # Replicas come and go, so at this many the books start afresh.


@dataclass
class _Lease:
    page_ids: PageTables
    deadline: float
    transfer: Transfer | None = None
    offered: bool = False


@dataclass
class _Load:
    rank: int
    page_ids: PageTables
    transfer: Transfer
    link: int  # stands for the devices at both ends
    deadline: float
    asked_at: float | None = None


class Handoff:
    """`tell(message)` sends a message to the ingress of the request that it names.

    `later(action, *arguments)` has the engine's thread run an action.
    """

    def __init__(
        self, pipeline: Pipeline, tell: Callable[[RequestNews], None], later: Callable[..., None]
    ) -> None:
        spec, config = pipeline.spec, pipeline.spec.last
        self._pipeline = pipeline
        self._tell = tell
        self._later = later
        self._seconds = spec.options.kv_transfer_timeout
        self._window = spec.transfer_window
        report = pipeline.reports[pipeline.hosts[0]]
        self._geometry = Geometry(
            spec.model_id,
            spec.weights_version,
            config.kv_dtype or config.dtype,
            report.backend,
            report.page_layouts,
            config.limits.page_size,
            config.layer_runs,
        )
        self._reaches = config.cache_groups.reaches
        self._least_share = -(-self._window // spec.transfer_states) if spec.transfer_states else 0
        self.leases: dict[str, _Lease] = {}
        self.loads: dict[str, _Load] = {}
        self.counters: dict[str, float] = defaultdict(float)
        self._tickets: dict[str, KVTicket] = {}
        self._proven: set[int] = set()
        self._released: set[str] = set()
        self._loaded: set[str] = set()
        self._failed: set[str] = set()

    def take_news(self) -> tuple[set[str], set[str], set[str]]:
        """Since the last call: the leases and the loads that have ended, and the loads that failed."""
        now = time.monotonic()
        for request_id in [key for key, lease in self.leases.items() if lease.deadline < now]:
            self.release(request_id, received=False)
            self._tell(LeaseEnded(request_id))
        for request_id in [key for key, load in self.loads.items() if load.deadline < now]:
            self.abandon(request_id, f"its pages did not arrive within {self._seconds:g} s")
        news = self._released, self._loaded, self._failed
        self._released, self._loaded, self._failed = set(), set(), set()
        return news

    def adopt_version(self, version: int) -> None:
        """Pages that other weights computed are of no use."""
        self._geometry = self._geometry._replace(weights_version=version)
        for request_id, ticket in list(self._tickets.items()):
            self.expect(request_id, ticket)

    def _holders(self, rank: int) -> tuple[Holder, ...]:
        reports = self._pipeline.reports.values()
        return tuple(holder for report in reports for holder in report.holders if holder.rank == rank)

    def _share(self, transfer: Transfer) -> int:
        """Of the window. However few its pages, a transfer with a state takes a fixed part."""
        return max(transfer.pages(self._reaches), self._least_share)

    # The prefill side.

    def lease(self, request_id: str, rank: int, page_ids: PageTables, tokens: int) -> KVTicket:
        self.leases[request_id] = _Lease(page_ids, time.monotonic() + self._seconds)
        return KVTicket(self._geometry, self._holders(rank), tokens)

    def offer(self, request_id: str, transfer: Transfer) -> None:
        if lease := self.leases.get(request_id):
            lease.transfer, lease.deadline = transfer, time.monotonic() + self._seconds
            self._offer_what_fits()

    def release(self, request_id: str, received: bool) -> None:
        if lease := self.leases.pop(request_id, None):
            if lease.transfer and not received:
                self._pipeline.broadcast(WithdrawPages(lease.transfer))
            self._released.add(request_id)
            self._offer_what_fits()

    def _offer_what_fits(self) -> None:
        wanted = [(lease, lease.transfer) for lease in self.leases.values() if lease.transfer]
        room = self._window - sum(self._share(transfer) for lease, transfer in wanted if lease.offered)
        for lease, transfer in wanted:
            if not lease.offered:
                if (room := room - self._share(transfer)) < 0:
                    return
                lease.offered = True
                self._pipeline.broadcast(OfferPages(transfer, lease.page_ids))

    # The decode side.

    def expect(self, request_id: str, ticket: KVTicket) -> None:
        self._tickets[request_id] = ticket
        pairs = zip(Geometry._fields, ticket.geometry, self._geometry, strict=True)
        if differences := [name for name, theirs, ours in pairs if theirs != ours]:
            self.abandon(request_id, f"its pages differ from ours in {' and '.join(differences)}")

    def tokens_to_load(self, request_id: str, cached: int) -> int:
        ticket = self._tickets.get(request_id)
        return max(ticket.tokens - cached, 0) if ticket else 0

    def load(self, request_id: str, rank: int, page_ids: PageTables, tokens: int) -> None:
        """Called once the request has its pages. `tokens` is what `tokens_to_load` said."""
        if (ticket := self._tickets.pop(request_id, None)) is None:
            return
        if not tokens:
            self._tell(Received(request_id, whole=True))
            return
        transfer = arrange_transfer(ticket, self._holders(rank), ticket.tokens - tokens)
        link = hash((ticket.holders, rank))
        transfer = transfer._replace(with_proof=link not in self._proven)
        self.loads[request_id] = _Load(rank, page_ids, transfer, link, time.monotonic() + self._seconds)
        self._pull_what_fits()

    def _note_pulled(self, request_id: str, pulling: Future[Pulled]) -> None:
        load, pulled = self.loads.get(request_id), pulling.result()
        if load is None or load.transfer.id != pulled.transfer_id:
            return
        if pulled.error:
            self.abandon(request_id, pulled.error)
            return
        if len(self._proven) >= _MOST_PROVEN:
            self._proven.clear()
        self._proven.add(load.link)
        # Stages run what they are sent in order, so any later step finds the pages in place.
        self._pipeline.broadcast(PlacePages(load.transfer, load.rank, load.page_ids))
        self.counters["kv_transfers"] += 1
        self.counters["kv_transfer_bytes"] += pulled.bytes
        self.counters["kv_transfer_seconds"] += time.monotonic() - (load.asked_at or 0)
        self._end_load(request_id, whole=True)

    def abandon(self, request_id: str, reason: str | None) -> None:
        """Without a reason the request itself has ended. With one, it computes its own prompt."""
        if self._tickets.pop(request_id, None):
            self._tell(Received(request_id, whole=False))
        elif load := self.loads.get(request_id):
            self._pipeline.drop_pages(load.transfer)
            self._failed.add(request_id)
            self._end_load(request_id, whole=False)
        else:
            return
        if reason:
            self.counters["kv_transfer_fallbacks"] += 1
            logger.warning("Computing a prompt here after all: %s", reason)

    def _end_load(self, request_id: str, whole: bool) -> None:
        del self.loads[request_id]
        self._loaded.add(request_id)
        self._tell(Received(request_id, whole))
        self._pull_what_fits()

    def _pull_what_fits(self) -> None:
        room = self._window
        for request_id, load in self.loads.items():
            if (room := room - self._share(load.transfer)) < 0:
                return
            if load.asked_at is None:
                load.asked_at = time.monotonic()
                self._tell(Wanted(request_id, load.transfer))
                pulling = self._pipeline.pull_pages(load.transfer)
                pulling.add_done_callback(partial(self._later, self._note_pulled, request_id))
