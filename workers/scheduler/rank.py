"""One data-parallel rank: which requests hold its slots and pages, and who has to give them up."""

from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter

from podline.workers.protocol.replica_messages import Lend, Submit
from podline.workers.scheduler.counting import count_in
from podline.workers.scheduler.images import ImageCache
from podline.workers.scheduler.kv.cache import Cache, PageTable
from podline.workers.scheduler.kv.pool import Watcher
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.request import DECODING, ENDED, LOADING, PREFILLING, WAITING, Request
from podline.workers.scheduler.rows import RowTable
from podline.workers.scheduler.setup import Setup

by_seniority = attrgetter("seniority")


class Rank:
    def __init__(self, number: int, setup: Setup, outbox: Outbox, watcher: Watcher) -> None:
        config = setup.spec.last
        self.number, self.first_slot = number, number * config.limits.slots
        self.cache = Cache(number, config, setup.pages, watcher)
        self.rows = RowTable(config)
        self.images = ImageCache(number, config, setup.has_slow_encoder)
        self.requests: dict[Request, None] = {}
        self.prompts: dict[Request, None] = {}  # those that wait or prefill
        self.probe: Request | None = None  # It is among the requests, and no figure counts it.
        self.batched = 0  # of its requests
        self.step = 0  # the next one to be planned
        self._outbox = outbox
        self._moves_pages = bool(config.layer_runs)
        self._most_adapters = config.lora.max_loras if config.lora else 0
        self._fair_share = max(config.limits.slots // 4, 1)
        self._head_start = 2 * config.limits.slots + 0.5  # in arrivals. The half keeps seniorities distinct.
        self._tenants: Counter[str] = Counter()  # without their batches
        # Of those that have slots:
        self._seated_tenants: Counter[str] = Counter()
        self._adapters: Counter[int] = Counter()
        self._priorities: Counter[int] = Counter()
        self._calls: Counter[tuple[int, int]] = Counter()
        self._crowds: set[tuple[int, int]] = set()  # calls with more than a fair share

    @property
    def running(self) -> int:
        probe = self.probe
        return max(len(self.rows.requests) - bool(probe and probe.slot >= 0), 0)

    @property
    def usage(self) -> float:
        table = (probe := self.probe) and probe.table
        return self.cache.usage_without(table) if table else self.cache.usage

    def add(self, request: Request) -> None:
        if request.is_probe:
            self.probe = request
        request.rank = self.number
        request.become(WAITING)
        if not isinstance(request.message, Lend) and request.message.is_owed:
            request.goes_ahead = _crowding(self._tenants, request.work.tenant, 0) is not None
            request.seniority = (
                request.work.priority,
                request.seniority[1] - self._head_start * request.goes_ahead,
            )
        self._count_member(request, 1)
        self.requests[request] = self.prompts[request] = None

    def seat(self, request: Request) -> None:
        request.become(PREFILLING)
        self.rows.seat(request, request.message.number if isinstance(request.message, Submit) else 0)
        self._count(request, 1)
        if request.scheduled_at is None:
            request.scheduled_at = self._outbox.now
            self._tally_hits(request)

    def begin_to_decode(self, request: Request) -> None:
        request.become(DECODING)
        request.goes_ahead = False
        del self.prompts[request]
        self.rows.begin_to_decode(request)

    def preempt(self, request: Request) -> None:
        """It keeps its tokens and its seniority. Its pages stay cached until their room is needed."""
        had_slot = request.slot >= 0
        if had_slot:
            request.tokens = self.rows.sequence(request.slot).copy()
            request.hash(request.tokens)
            request.preemptions += 1
            self._outbox.tally.preemptions += 1
        self._release(request)
        if had_slot:
            request.become(WAITING)
        request.scores.clear()
        self.prompts[request] = None

    def remove(self, request: Request) -> None:
        self._release(request)
        request.become(ENDED)
        del self.requests[request]
        self._count_member(request, -1)
        self.prompts.pop(request, None)
        if request is self.probe:
            self.probe = None

    def drop_pages(self, request: Request) -> None:
        if table := request.table:
            self.cache.close(table)
            request.table = None

    def has_room_for_adapter(self, request: Request) -> bool:
        adapter = request.work.adapter
        return not adapter or adapter in self._adapters or len(self._adapters) < self._most_adapters

    def junior_to(self, request: Request, busy: Iterable[Request]) -> Request | None:
        """Who gives up its pages for a running request. So does a senior that may be waiting for its slot."""
        return self._last(busy, lambda each: each.seniority > request.seniority or each.slot < 0)

    def less_urgent_than(
        self, request: Request, busy: Iterable[Request], by_adapter: bool = False
    ) -> Request | None:
        priority = request.work.priority
        if max(self._priorities, default=priority) <= priority or self._outbox.now < request.patient_until:
            return None
        return self._last(
            busy, lambda each: each.work.priority > priority and (each.work.adapter or not by_adapter)
        )

    def yields_pages_to(self, request: Request, busy: Iterable[Request]) -> Request | None:
        return self.less_urgent_than(request, busy) or self._of_a_crowding_tenant(request, busy)

    def yields_slot_to(self, request: Request, busy: Iterable[Request]) -> Request | None:
        """One that is less urgent, or else one of a tenant or of a call that has many sequences running."""
        if self._outbox.now < request.patient_until:
            return None
        priority = request.work.priority
        if max(self._priorities) > priority:
            return self._last(busy, lambda each: each.slot >= 0 and each.work.priority > priority)
        if victim := self._of_a_crowding_tenant(request, busy):
            return victim
        if not self._crowds or request.call in self._calls:
            return None
        return self._last_peer(request, busy, lambda each: each.call in self._crowds)

    def _of_a_crowding_tenant(self, request: Request, busy: Iterable[Request]) -> Request | None:
        """Among many tenants, some have a few more requests here by chance. One with a quarter has not."""
        if not request.goes_ahead:
            return None
        own, seated = request.work.tenant, self._seated_tenants
        tenant = _crowding(self._tenants - Counter([own]), own, self._tenants.total() // 4)
        if tenant is None or seated[tenant] <= seated[own] + 1:
            return None
        return self._last_peer(request, busy, lambda each: each.work.tenant == tenant)

    def _last_peer(
        self, request: Request, busy: Iterable[Request], is_eligible: Callable[[Request], bool]
    ) -> Request | None:
        """The oldest is spared, or requests could displace each other for ever before any has a token."""
        spared, priority = {*busy, min(self.requests, key=by_seniority)}, request.work.priority
        return self._last(spared, lambda r: r.slot >= 0 and r.work.priority == priority and is_eligible(r))

    def _last(self, busy: Iterable[Request], is_eligible: Callable[[Request], object]) -> Request | None:
        """Those in the step being planned are busy, since others may already count on their pages."""
        holders = (each for each in self.requests if each.table and each.status is not LOADING)
        return max(
            (each for each in holders if is_eligible(each) and each not in busy),
            key=by_seniority,
            default=None,
        )

    def _release(self, request: Request) -> None:
        if request.slot >= 0:
            self.rows.vacate(request, request.status is DECODING, self.step)
            self.images.release(request)
            self._count(request, -1)
        self.drop_pages(request)

    def _count_member(self, request: Request, change: int) -> None:
        if request.is_batch:
            self.batched += change
        else:
            count_in(self._tenants, request.work.tenant, change)

    def _count(self, request: Request, change: int) -> None:
        work, call = request.work, request.call
        count_in(self._priorities, work.priority, change)
        count_in(self._calls, call, change)
        count_in(self._seated_tenants, work.tenant, 0 if request.is_batch else change)
        if work.adapter:
            count_in(self._adapters, work.adapter, change)
        (self._crowds.add if self._calls[call] > self._fair_share else self._crowds.discard)(call)

    def _tally_hits(self, request: Request) -> None:
        tally, tokens = self._outbox.tally, len(request.tokens)
        if request.is_cacheable and not request.scores_prompt:
            tally.queried_tokens += tokens
            tally.hit_tokens += request.hit_tokens
        if self._moves_pages and not request.is_probe:
            tally.tokens_queried_elsewhere += tokens - request.hit_tokens
            tally.loaded_tokens += request.loaded_tokens


def _crowding(counts: Counter[str], own: str, least: int) -> str | None:
    """The tenant with the most, if it has more than `least`, and would not have fewer than `own`."""
    enough = max(counts[own] + 1, least)
    return next((tenant for tenant, count in counts.most_common(1) if count > enough), None)


def table_of(request: Request) -> PageTable:
    assert request.table, "it has a slot, or pages are being loaded for it"
    return request.table
