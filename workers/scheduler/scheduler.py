"""A replica's whole logic, as a function from events to orders and messages."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from podline.runner.batching.plan import StepPlan, StepResult
from podline.workers.protocol import replica_messages as messages
from podline.workers.protocol.admin_tasks import AWAKE, AppliedState, Discard, Sleep, SleepTask, SwapWeights
from podline.workers.protocol.kv_transfer import Copied, KVTicket, Purpose
from podline.workers.protocol.replica_messages import (
    Failed,
    Lend,
    Prefill,
    Status,
    Submit,
    ToEngine,
    ToIngress,
)
from podline.workers.protocol.work import Work
from podline.workers.scheduler.kv.leases import Leases
from podline.workers.scheduler.kv.loads import Loads
from podline.workers.scheduler.kv.tiers import Tiers
from podline.workers.scheduler.outbox import Order, Outbox
from podline.workers.scheduler.rank import Rank, table_of
from podline.workers.scheduler.reports import Reports
from podline.workers.scheduler.request import COMPILING, DECODING, ENDED, PROBER, Request, RequestKey
from podline.workers.scheduler.setup import Setup
from podline.workers.scheduler.steps import Steps

# A rank is worth one more request to wait behind for each this many tokens of the prompt that it holds.
_TOKENS_PER_REQUEST = 64
_BUSY_SECONDS, _IDLE_SECONDS = 0.05, 0.5
_PROBES_PRIORITY = -(2**64)  # more urgent than any that a link can carry
_TOO_MANY_IMAGES = "This model reads all images of an input at once, and these exceed --encoder-cache-size."


class Stepped(NamedTuple):
    """The oldest step in flight has finished."""

    results: Sequence[StepResult]


class Heard(NamedTuple):
    """Any message but those that bring a request, which is an event of its own."""

    client: int
    message: ToEngine


class Compiled(NamedTuple):
    request: Request
    error: str | None = None


class Connected(NamedTuple):
    client: int


class Disconnected(NamedTuple):
    client: int


class Leave(NamedTuple):
    """Stop all requests, and keep their pages for the replicas that they move to."""


class Probe(NamedTuple):
    """One request for each rank, in the place of the last probe. Their numbers count up from `number`.

    Each gets the next room that comes free, and preempts for it only after `patient_until`. It is declined
    as soon as it would hold up a cache reset, a swap of the weights or a drain.
    """

    number: int
    work: Work
    weights_version: int
    patient_until: float


Event = (
    Stepped
    | Request
    | Probe
    | Heard
    | Copied
    | Compiled
    | Connected
    | Disconnected
    | AppliedState
    | Sleep
    | Leave
)


class Actions(NamedTuple):
    orders: list[Order]  # for the stages
    messages: list[tuple[int, ToIngress]]  # each with its client
    warnings: list[str]


class Scheduler:
    def __init__(self, setup: Setup) -> None:
        self._spec, self._grammars = setup.spec, setup.grammars
        self._outbox = outbox = Outbox()
        self._reports = Reports(setup, outbox)
        self.ranks = [
            Rank(number, setup, outbox, partial(self._note_page, number))
            for number in range(self._spec.last.dp)
        ]
        self.tiers = Tiers(setup, [rank.cache for rank in self.ranks], outbox, self._reports.in_memory.note)
        self.leases = Leases(setup, self.ranks, self.tiers, outbox)
        self.loads = Loads(setup, self.ranks, self.tiers, outbox)
        self.steps = Steps(setup, self.ranks, self.loads, outbox, self._finish)
        self.requests: dict[RequestKey, Request] = {}  # without the probes, which only their ranks know
        self.weights_version, self._label = self._spec.weights_version, self._spec.weights_label
        self._sleep = self._ordered_sleep = AWAKE  # The first is what the stages have reached.
        self._arrivals = 0
        self._applied = AppliedState()
        self._leftovers: set[int] = set()  # tasks that no longer stand, but that the stages still hold
        self._failures: list[tuple[int, Failed]] = []  # that follow the tokens of the step being finished
        self._is_leaving = self._has_left = False

    def step(self, events: Iterable[Event], now: float) -> Actions:
        """To be called when anything has happened, and after `patience` seconds in any case."""
        outbox = self._outbox
        outbox.now = now
        for event in events:
            self._handle(event)
        self.leases.expire()
        self.loads.expire()
        self._follow_applied()
        orders = list(self._launch())
        self._reports.send(self.ranks, self.requests.values(), self.loads)
        actions = Actions(orders, outbox.messages, outbox.warnings)
        outbox.messages, outbox.warnings = [], []
        return actions

    @property
    def patience(self) -> float:
        is_busy = self.requests or self.tiers.has_work or self._reports.has_news
        return _BUSY_SECONDS if is_busy else _IDLE_SECONDS

    def status(self) -> Status:
        """Safe from any thread."""
        requests = list(self.requests.values())
        running = sum(rank.running for rank in self.ranks)
        return Status(
            running=running,
            waiting=max(len(requests) - running, 0),
            batched=sum(each.is_batch for each in requests),
            waiting_tokens=sum(each.unplanned for each in requests if not each.is_batch),
            kv_usage=sum(rank.usage for rank in self.ranks) / len(self.ranks),
            slots_used=running,
            leases=len(self.leases.open),
            has_served=bool(self._arrivals),
            weights_version=self.weights_version,
            sleep=self._sleep,
            adapters=self._applied.adapters,
            counters=dict(self._outbox.counters),
        )

    def _launch(self) -> Iterator[Order]:
        """Plans steps until the pipeline is full. Nothing may come between a step and its masks."""
        outbox = self._outbox
        while True:
            if self.steps.owes_masks:
                if (masks := self.steps.take_masks()) is None:
                    return
                yield masks
            if self._is_leaving and not (self._has_left or self.steps.in_flight):
                self._hand_over_requests()
            if not self._is_asleep:
                self.tiers.flush()
            plan: StepPlan | None = None if self._is_leaving else self.steps.plan()
            yield from outbox.orders
            outbox.orders.clear()
            if plan is None:
                return
            yield plan

    def _handle(self, event: Event) -> None:
        match event:
            case Stepped(results):
                self.steps.finish(results, self.weights_version, self._label)
                self._outbox.messages += self._failures
                self._failures.clear()
            case Request(message=Lend()):
                self._outbox.tell(event.key.client, messages.Lent(event.key.id, self.leases.lend(event)))
            case Request():
                self._receive(event)
            case Probe():
                self._start_probe(event)
            case Heard(client, message):
                self._hear(client, message)
            case Copied():
                self.loads.note_copied(event)
                self.tiers.note_copied(event)
            case Compiled(request, None) if request.status is COMPILING:
                self._enqueue(request)
            case Compiled(request, str(error)) if request.status is COMPILING:
                self._outbox.tell(request.key.client, Failed(request.key.id, error, is_invalid=True))
                self._end(request)
            case Connected(client):
                self._reports.greet(client)
            case Disconnected(client):
                self._reports.forget(client)
                self._abort([key for key in (*self.requests, *self.leases.open) if key.client == client])
            case AppliedState():
                self._leftovers |= self._applied.task_ids - event.task_ids
                self._applied = event
            case Sleep():
                self._sleep = event
            case Leave():
                self._is_leaving = True
                self._drop_probes()

    def _hear(self, client: int, message: ToEngine) -> None:
        key = partial(RequestKey, client)
        match message:
            case messages.Abort(request_ids):
                self._abort(list(map(key, request_ids)))
            case messages.PauseRequests():
                for request in [each for each in self.requests.values() if each.key.client == client]:
                    self._end(request)
                self._outbox.tell(client, messages.RequestsPaused())
            case messages.ResetCache(reset_id, running_too, tiers_too):
                self._outbox.tell(
                    client, messages.CacheReset(reset_id, self._reset_cache(running_too, tiers_too))
                )
            case messages.Wanted(request_id, transfer):
                self.leases.offer(key(request_id), transfer)
            case messages.Received(request_id, whole):
                self.leases.release(key(request_id), whole)
            case messages.Lent(request_id, ticket) if borrower := self.requests.get(key(request_id)):
                self.loads.take_loan(borrower, ticket)
            case messages.Abandon(request_id) if loading := self.requests.get(key(request_id)):
                self.loads.abandon(loading, "the other replica no longer has its pages")

    def _receive(self, request: Request) -> None:
        """Any version may run a prompt for another replica, since its ticket says which one did."""
        (client, request_id), message, adapter = request.key, request.message, request.work.adapter
        assert not isinstance(message, Lend) and request.key not in self.requests
        submit = message if isinstance(message, Submit) else None
        is_unable = self._is_asleep or (submit and submit.weights_version != self.weights_version)
        if self._is_leaving or is_unable or (adapter and adapter not in self._applied.adapters):
            return self._outbox.tell(client, messages.Declined(request_id))
        most_uncached = submit.most_uncached if submit else None
        if most_uncached is not None and len(request.tokens) - max(self._at_hand(request)) > most_uncached:
            return self._outbox.tell(client, messages.Uncached(request_id))
        sizes = {image.placed.key: len(image.placed.places) for image in request.work.images}
        if self._spec.last.model.takes_whole_prompts and sum(sizes.values()) > self._spec.limits.image_tokens:
            return self._outbox.tell(client, Failed(request_id, _TOO_MANY_IMAGES, is_invalid=True))
        self._arrivals += 1
        request.seniority, request.queued_at = (request.work.priority, self._arrivals), self._outbox.now
        self.requests[request.key] = request
        self.steps.slack.note_arrival(request, self._outbox.now)
        if message.borrows and self._spec.has_peers:
            self.loads.await_loan(request)
        if submit and submit.ticket:
            self.loads.expect(request, submit.ticket)
        if not request.work.has_masks:
            return self._enqueue(request)
        request.become(COMPILING)
        return self._grammars.compile(request)

    def _start_probe(self, probe: Probe) -> None:
        self._drop_probes()
        if self._is_leaving or self._is_asleep or probe.weights_version != self.weights_version:
            self._outbox.tell(PROBER, messages.Declined(str(probe.number)))
            return
        work = replace(probe.work, priority=_PROBES_PRIORITY)
        for number, rank in enumerate(self.ranks, probe.number):
            request = Request(self._spec, PROBER, Submit(str(number), work, number))
            request.patient_until = probe.patient_until
            rank.add(request)

    def _drop_probes(self) -> None:
        for rank in self.ranks:
            if probe := rank.probe:
                self._outbox.tell(PROBER, messages.Declined(probe.key.id))
                rank.remove(probe)

    def _enqueue(self, request: Request) -> None:
        at_hand = self._at_hand(request)

        def cost(rank: Rank) -> float:
            return len(rank.requests) + rank.cache.usage - at_hand[rank.number] / _TOKENS_PER_REQUEST

        rank = min(self.ranks, key=cost)
        request.planned = max(at_hand[rank.number], request.ticket.tokens if request.ticket else 0)
        rank.add(request)

    def _at_hand(self, request: Request) -> list[int]:
        """The tokens that each rank has for it, on its devices or in their hosts' memory."""
        hashes, size = request.usable_hashes, self._spec.limits.page_size
        return [
            size * self.tiers.pages_in_memory(rank.number, hashes, rank.cache.look_up(hashes).pages)
            for rank in self.ranks
        ]

    def _finish(self, request: Request, failure: Failed | None) -> None:
        client, request_id = request.key
        if isinstance(request.message, Prefill):
            ticket = self._keep(request, len(request.work.prompt) - 1, Purpose.PREFILL)
            self._outbox.tell(
                client, messages.Prefilled(request_id, ticket._replace(cached_tokens=request.cached_tokens))
            )
        if failure:
            self._failures.append((client, failure))
        self._end(request)

    def _abort(self, keys: list[RequestKey]) -> None:
        for key in keys:
            self.leases.release(key, received=False)
            if request := self.requests.get(key):
                self._end(request)

    def _end(self, request: Request) -> None:
        if request.is_probe:
            self.ranks[request.rank].remove(request)
            return
        del self.requests[request.key]
        self.loads.abandon(request, reason=None)
        if request.work.has_masks:
            self._grammars.forget(request)
        if request.status is COMPILING:
            request.become(ENDED)
        else:
            self.ranks[request.rank].remove(request)
            self.tiers.note_end(request)
        self._reports.is_urgent = True  # A conversation's next turn is routed by what this one has left.

    def _keep(self, request: Request, tokens: int, purpose: Purpose) -> KVTicket:
        pages = self.ranks[request.rank].cache.pin(table_of(request).ids, tokens)
        return self.leases.grant(request.key, pages, purpose)

    def _hand_over_requests(self) -> None:
        """No step is in flight, so the pages hold exactly what the clients have been told."""
        self._has_left = True
        leaving = {client: messages.Leaving({}) for client in self._reports.clients}
        for request in list(self.requests.values()):
            if tokens := self._movable_tokens(request):
                leaving[request.key.client].tickets[request.key.id] = self._keep(
                    request, tokens, Purpose.MOVE
                )
            self._end(request)
        self._outbox.messages += leaving.items()

    def _movable_tokens(self, request: Request) -> int:
        if request.slot < 0 or request.scores_prompt or not self._spec.has_peers:
            return 0
        if request.status is not DECODING:
            return request.planned
        rows, slot = self.ranks[request.rank].rows, request.slot
        # A state lacks the drafts that the last step accepted.
        return int(rows.length[slot] - 1 - rows.accepted[slot] * self._spec.last.cache_groups.has_states)

    def _reset_cache(self, running_too: bool, tiers_too: bool) -> bool:
        """It fails while pages are in use. Requests and loans may also pin those of host memory."""
        self._drop_probes()
        tiers_too &= bool(self._spec.options.tiers)
        if tiers_too and (self.requests or self.leases.open):
            return False
        for rank in self.ranks if running_too else ():
            for request in [each for each in rank.requests if each.table and each not in self.loads.open]:
                rank.preempt(request)
        if any(rank.cache.usage for rank in self.ranks):
            return False
        for rank in self.ranks:
            rank.cache.forget_all()
        if tiers_too:
            self.tiers.start_afresh(self.weights_version)
        return True

    def _follow_applied(self) -> None:
        if self._leftovers:
            in_use = {request.work.adapter for request in self.requests.values()}
            self._outbox.orders += map(Discard, sorted(self._leftovers - in_use))
            self._leftovers &= in_use
        # Ingresses send no new request to a replica whose weights are old, so it does become idle.
        weights = self._applied.weights
        if weights and weights.version > self.weights_version and not (self.requests or self.leases.open):
            self.weights_version, self._label = weights.version, weights.label
            self.leases.geometry = self.loads.geometry = self.loads.geometry._replace(
                weights_version=weights.version
            )
            self._outbox.orders.append(SwapWeights(weights.id))
            for rank in self.ranks:
                rank.images.clear()
            if not self._reset_cache(running_too=False, tiers_too=True):
                raise RuntimeError("pages of the old weights are still in use")
        sleep = self._applied.sleep
        is_due = sleep != self._ordered_sleep and not (self.requests or self.leases.open)
        if is_due and (self._is_asleep or self._reset_cache(running_too=False, tiers_too=sleep.clears_tiers)):
            self._ordered_sleep = sleep
            self._outbox.orders.append(SleepTask(sleep))

    @property
    def _is_asleep(self) -> bool:
        return bool(self._sleep.parts or self._ordered_sleep.parts)

    def _note_page(self, rank: int, name: tuple[int, bytes], has_come: bool) -> None:
        self._reports.on_devices.note(name, has_come)
        self.tiers.note_page(rank, name, has_come)
