"""Pages that are kept for another replica to pull."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from podline.workers.protocol.kv_transfer import (
    KVTicket,
    OfferPages,
    Purpose,
    Transfer,
    WithdrawPages,
    new_id,
)
from podline.workers.protocol.replica_messages import LeaseEnded
from podline.workers.scheduler.kv.cache import Pinned
from podline.workers.scheduler.kv.tiers import Tiers
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.rank import Rank
from podline.workers.scheduler.request import Request, RequestKey
from podline.workers.scheduler.setup import Setup

_MOST_LOANS = 8  # With more, a peer would compute the prefix sooner than its turn came.


@dataclass
class Lease:
    pages: Pinned
    purpose: Purpose
    deadline: float
    id: int = field(default_factory=new_id)
    transfer: Transfer | None = None  # that the other replica has last asked for
    offered: bool = False


class Leases:
    def __init__(self, setup: Setup, ranks: Sequence[Rank], tiers: Tiers, outbox: Outbox) -> None:
        self._setup, self._spec = setup, setup.spec
        self._ranks, self._tiers, self._outbox = ranks, tiers, outbox
        self._seconds = setup.spec.options.kv_transfer_timeout
        self.geometry = setup.geometry
        self.open: dict[RequestKey, Lease] = {}

    def grant(self, key: RequestKey, pages: Pinned, purpose: Purpose) -> KVTicket:
        self.release(key, received=False)
        lease = self.open[key] = Lease(pages, purpose, self._outbox.now + self._seconds)
        return KVTicket(self.geometry, self._setup.holders_of(pages.rank), pages.tokens, 0, purpose, lease.id)

    def lend(self, request: Request) -> KVTicket | None:
        """The longest prefix that any rank has, on its devices or else in host memory."""
        loans = sum(lease.purpose == Purpose.LOAN for lease in self.open.values())
        if not self._spec.has_peers or loans >= _MOST_LOANS:
            return None
        hashes, tiers = request.usable_hashes, self._tiers
        hits = [(rank.cache.look_up(hashes).pages, rank.cache.pin_hit) for rank in self._ranks]
        hits += [
            (tiers.pages_in_memory(n, hashes), partial(tiers.pin_hit, n)) for n in range(len(self._ranks))
        ]
        pages, pin = max(hits, key=lambda hit: hit[0])
        return self.grant(request.key, pin(hashes[:pages]), Purpose.LOAN) if pages else None

    def offer(self, key: RequestKey, transfer: Transfer) -> None:
        if (lease := self.open.get(key)) is None or lease.id != transfer.lease:
            return
        held = lease.pages.spans
        if all(
            pages[0] in held[reach] and pages[-1] in held[reach] for reach, pages, _ in transfer.stretches
        ):
            lease.transfer, lease.offered, lease.deadline = transfer, False, self._outbox.now + self._seconds
            self.open[key] = self.open.pop(key)  # Its turn comes after those on offer.
            self._offer_what_fits()
        else:
            self._end(key)

    def release(self, key: RequestKey, received: bool) -> None:
        if lease := self.open.pop(key, None):
            if lease.transfer and not received:
                self._outbox.orders.append(WithdrawPages(lease.transfer))
            lease.pages.unpin()
            self._offer_what_fits()

    def expire(self) -> None:
        for key in [key for key, lease in self.open.items() if lease.deadline < self._outbox.now]:
            self._end(key)

    def _end(self, key: RequestKey) -> None:
        self.release(key, received=False)
        self._outbox.tell(key.client, LeaseEnded(key.id))

    def _offer_what_fits(self) -> None:
        wanted = ((lease, lease.transfer) for lease in self.open.values() if lease.transfer)
        for lease in self._setup.within_window(self._spec.transfer_window, wanted):
            if lease.transfer and not lease.offered:
                lease.offered, pages = True, lease.pages
                self._outbox.orders.append(OfferPages(lease.transfer, pages.page_ids, pages.in_host_memory))
