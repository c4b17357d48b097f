"""Pages that are kept for another replica to pull."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from podline.workers.driver.kv.window import within_window
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.kv_transfer import (
    OfferPages,
    PageTables,
    Purpose,
    Spans,
    Transfer,
    WithdrawPages,
    new_id,
)
from podline.workers.protocol.replica_messages import LeaseEnded, RequestNews


class Pinned(NamedTuple):
    """A sequence's pages, which nothing evicts until `unpin` is called."""

    rank: int
    tokens: int
    page_ids: PageTables
    spans: Spans
    unpin: Callable[[], None]
    in_host_memory: bool = False


@dataclass
class Lease:
    pages: Pinned
    purpose: Purpose
    deadline: float
    id: int = field(default_factory=new_id)
    transfer: Transfer | None = None
    offered: bool = False


class Leases:
    def __init__(self, pipeline: Pipeline, tell: Callable[[RequestNews], None]) -> None:
        self._pipeline = pipeline
        self._tell = tell
        self._seconds = pipeline.spec.options.kv_transfer_timeout
        self.open: dict[str, Lease] = {}

    def grant(self, request_id: str, pages: Pinned, purpose: Purpose) -> Lease:
        self.release(request_id, received=False)
        lease = self.open[request_id] = Lease(pages, purpose, time.monotonic() + self._seconds)
        return lease

    def offer(self, request_id: str, transfer: Transfer) -> None:
        if (lease := self.open.get(request_id)) is None or lease.id != transfer.lease:
            return
        held = lease.pages.spans
        if all(
            pages[0] in held[reach] and pages[-1] in held[reach] for reach, pages, _ in transfer.stretches
        ):
            lease.transfer, lease.offered, lease.deadline = transfer, False, time.monotonic() + self._seconds
            self.open[request_id] = self.open.pop(request_id)  # Its turn comes after those on offer.
            self._offer_what_fits()
        else:
            self._end(request_id)

    def release(self, request_id: str, received: bool) -> None:
        if lease := self.open.pop(request_id, None):
            if lease.transfer and not received:
                self._pipeline.broadcast(WithdrawPages(lease.transfer))
            lease.pages.unpin()
            self._offer_what_fits()

    def expire(self, now: float) -> None:
        for request_id in [key for key, lease in self.open.items() if lease.deadline < now]:
            self._end(request_id)

    def _end(self, request_id: str) -> None:
        self.release(request_id, received=False)
        self._tell(LeaseEnded(request_id))

    def _offer_what_fits(self) -> None:
        spec = self._pipeline.spec
        wanted = ((lease, lease.transfer) for lease in self.open.values() if lease.transfer)
        for lease in within_window(spec, spec.transfer_window, wanted):
            if lease.transfer and not lease.offered:
                lease.offered, pages = True, lease.pages
                self._pipeline.broadcast(OfferPages(lease.transfer, pages.page_ids, pages.in_host_memory))
