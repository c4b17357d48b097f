"""An ingress's view of a model's replicas: what their records say, and what their links have."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from podline.cluster.config.revision import Revision
from podline.cluster.routing.backlog import Backlog
from podline.cluster.routing.prefixes import PrefixIndex
from podline.cluster.routing.revisions import Revisions
from podline.cluster.routing.router import CROWDED
from podline.cluster.state.catalog import Listing
from podline.cluster.state.desired import DesiredState, Turns
from podline.cluster.state.history import PAST_EPOCHS_KEPT, History
from podline.cluster.state.records import Record, State, SyncStatus
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import GROUP_SIZE, Demand, Job, Loss, Status, ToReplica

GENERATING = Role.DECODE  # Here a plain pool counts as one too, since a roll-out can have both at once.
SILENT = "stopped reporting"
_LOST_SECONDS = 1  # A record may be read before the desired state that it belongs to.
_FORGET_AFTER = 3  # failure timeouts without a beat
_LONGEST_LOOK = 0.25  # failure timeouts between two looks, beyond which this process was stalled


@dataclass(eq=False)
class ReplicaHandle:
    """One replica, for as long as our link to it lasts. After a rebuild it gets a new handle."""

    record: Record
    revision: Revision  # the newest of its build
    send: Callable[[ToReplica], None]  # never waits
    close: Callable[[], None]
    engine_index: int
    last_heard: float
    backlog: Backlog
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)
    status: Status = field(default_factory=Status)
    last_status: float = 0.0  # 0 until it has first been heard
    is_lost: bool = False
    has_left: bool = False  # It has said so itself, which its record may not show yet.
    is_pausing: bool = False  # A request sent to it now would be taken for stopped too, and run twice.
    cache_resets: dict[int, bool] = field(default_factory=dict)  # answers that have yet to be read
    turn: int = 0  # when the router last chose it
    loans: dict[str, None] = field(default_factory=dict)  # our requests elsewhere, for which it keeps pages
    reserved: int = 0  # places for our requests whose prompts are in the prefill pool
    reserved_for_batches: int = 0  # of those
    allowance: int = 0  # how many requests we may have there
    live_allowance: int = 0  # the same, if no ingress had a batch there
    running_allowance: int = 0  # how many of those it runs, while the rest wait there
    demand: Demand | None = None  # as we last told it
    # What live work other ingresses have there, which we know only as of the last status.
    others_requests: int = 0
    others_tokens: int = 0

    def __post_init__(self) -> None:
        self.kind = Role.PREFILL if self.record.role == Role.PREFILL else GENERATING
        self.pool = self.record.build, self.record.role
        self.spec = self.revision.pools.specs.get(self.kind) or self.revision.pools.generating

    def hear(self, status: Status, ingresses: int, now: float) -> None:
        self.prefixes.age(now)
        self.status, self.last_status = status, now
        held = status.running + status.waiting
        self.others_requests = max(held - status.batched - self.backlog.live, 0)
        self.others_tokens = max(status.waiting_tokens - self.backlog.tokens, 0)

        def allowances(own: int, of_all: int) -> tuple[int, int]:
            """How many of such requests we may have there, and how many of those it would run."""
            running = status.running if of_all > status.running and status.kv_usage > CROWDED else self.slots
            capacity = running + max(self.slots // 4, 2)  # A few wait there, so that no step lacks them.
            # Every ingress has its share, and adds a share of what the others leave unused.
            spare = (capacity - max(of_all, own)) // ingresses
            allowance = max(-(-capacity // ingresses), min(own + spare, capacity))
            return allowance, max(allowance * running // capacity, 1)

        self.allowance, _ = allowances(len(self.backlog), held)
        self.live_allowance, self.running_allowance = allowances(self.backlog.live, held - status.batched)

    def would_run_at_once(self, job: Job, length: int, needs_prefill: bool, is_owed: bool) -> bool:
        """Whether enough of our requests there would yield to this one, though our allowance is used up.

        Reserved places are idle, so they stand in the way only of a request that would reserve another.
        """
        backlog, reserved = self.backlog, self.reserved - self.reserved_for_batches
        ahead = backlog.live + reserved * needs_prefill - backlog.yielding_to(job, length, is_owed)
        return ahead < self.running_allowance and backlog.live < 2 * self.live_allowance + GROUP_SIZE

    @property
    def is_ready(self) -> bool:
        is_gone = self.is_lost or self.has_left
        return self.record.state == State.READY and bool(self.last_status) and not is_gone

    @property
    def requests(self) -> int:
        return self.backlog.live + self.others_requests

    @property
    def slots(self) -> int:
        return self.record.slots

    @property
    def waiting_tokens(self) -> int:
        return self.backlog.tokens + self.others_tokens

    @property
    def kv_usage(self) -> float:
        return self.status.kv_usage


class LostLink(NamedTuple):
    replica: ReplicaHandle
    loss: Loss
    reason: str
    time: float


class ReplicaSet:
    def __init__(self, revision: Revision) -> None:
        self.name = revision.config.names[0]
        self.revisions = Revisions(revision)
        self.desired = DesiredState(base=revision.base)
        self.turns: Turns | None = None
        self.lost_weights = ""  # what requests are told, while no replica holds the current version
        self._weights_held_at: float | None = None
        self.history = History()
        self.records: dict[str, Record] = {}
        self.silent: dict[str, float] = {}  # the last beats of those with neither a link nor a recent one
        self.ingresses: list[Record] = []  # that still report
        self.connected: dict[str, ReplicaHandle] = {}
        self.with_room: dict[Role, dict[ReplicaHandle, None]] = {Role.PREFILL: {}, GENERATING: {}}
        self.has_changed = False  # since the placer last looked for requests to send beyond the room
        self.losses = deque[LostLink](maxlen=PAST_EPOCHS_KEPT)  # that the history has yet to get
        self.has_opened = False  # Every initial replica has been ready, here or for an earlier ingress.
        self._ready: dict[Role, list[ReplicaHandle]] = {}  # made anew after any change
        self._last_beats: dict[str, float] = {}
        self._last_look: float | None = None
        self._last_read = self._reading_since = 0.0
        self._last_told: dict[Role, float] = defaultdict(float)
        self._lost: dict[str, str] = {}

    @property
    def timeout(self) -> float:
        return self.revisions.lead.config.failure_timeout

    def follow(self, desired: DesiredState) -> bool:
        """Adopts the desired state if it is newer than ours, and says whether it was."""
        if is_newer := desired.serial > self.desired.serial:
            self.desired = desired
        return is_newer

    def follow_listing(self, listing: Listing, known: Mapping[int, Revision]) -> None:
        """`known` are the revisions that have a front end here, and there is at least one."""
        self.revisions.follow(listing, known)
        self.has_opened |= listing.has_started
        self.has_changed = True
        for replica in self.connected.values():
            replica.revision = self.revisions.by_build.get(replica.record.build, replica.revision)

    def desired_for(self, revision: int) -> DesiredState:
        return self.desired.on(self.revisions.known[revision].base)

    def version_on(self, desired: DesiredState) -> int:
        """Of the weights that new calls get."""
        is_closed = self.turns and not self.turns.is_open and desired.base == self.desired.base
        return self.turns.task.version - 1 if self.turns and is_closed else desired.weights_version

    def choose(self, revisions: Sequence[int]) -> int:
        """The revision for a new call: the one whose replicas are least full, and among equals the latest."""

        def fullness(number: int) -> float:
            pools = self.revisions.suiting[number]
            replicas = [each for each in self.ready(GENERATING) if each.pool in pools]
            slots = sum(each.slots for each in replicas)
            return sum(each.requests for each in replicas) / slots if slots else math.inf

        return revisions[0] if len(revisions) == 1 else min(reversed(revisions), key=fullness)

    def update_records(self, records: list[Record], now: float) -> tuple[list[Record], list[Record]]:
        """Gives the ready replicas that we have no link to, and the processes that are long gone."""
        self._forgive_own_stall(now)
        known = self.records
        self.records = {record.id: record for record in records}
        self._last_beats = {
            r.id: self._last_beats[r.id] if r.id in known and known[r.id].beat == r.beat else now
            for r in records
        }
        self._lost = {
            key: reason
            for key, reason in self._lost.items()
            if key in self.records and self.records[key].endpoint
        }
        # A new ingress would otherwise count the one that it replaces, until it had seen its silence itself.
        last_words = {(failure.process, failure.time) for failure in self.history.failures}
        self.ingresses = [
            r
            for r in records
            if self.name in r.reports and self._beats(r, now) and (r.id, r.reported_at) not in last_words
        ]
        self._find_silent_records(now)
        self._look_for_weights(now)
        unlinked, gone = [], []
        for record in records:
            replica = self.connected.get(record.id)
            if replica and replica.record.endpoint == record.endpoint:
                earlier, replica.record = replica.record, record
                if record.state != earlier.state:
                    self._ready.clear()
                    self.review(replica)
            elif now - self._last_beats[record.id] > _FORGET_AFTER * self.timeout:
                gone.append(record)
            elif record.role and record.state == State.READY and record.build in self.revisions.by_build:
                unlinked.append(record)
        return unlinked, gone

    def _find_silent_records(self, now: float) -> None:
        """While the store gives no answers nobody can beat, so only unbroken reading counts."""
        if now - self._last_read > _LONGEST_LOOK * self.timeout:
            self._reading_since = now
        self._last_read = now
        self.silent = {
            key: beat
            for key, beat in self._last_beats.items()
            if key not in self.connected and now - max(beat, self._reading_since) > self.timeout
        }

    def _look_for_weights(self, now: float) -> None:
        weights, self.lost_weights = self.desired.weights, ""
        if not (weights and weights.arrays):
            self._weights_held_at = None
        elif self._weights_held_at is None or any(
            weights.id in each.holds and (each.id in self.connected or self._beats(each, now))
            for each in self.records.values()
        ):
            self._weights_held_at = now
        elif now > self._weights_held_at + _LOST_SECONDS:
            label = f" ({weights.label})" if weights.label else ""
            self.lost_weights = (
                f"No replica holds version {weights.version}{label} of the weights any more. "
                "The trainer has to send it again."
            )

    def connect(
        self, record: Record, send: Callable[[ToReplica], None], close: Callable[[], None], now: float
    ) -> ReplicaHandle:
        if record.id in (engines := self.history.engines):
            index = engines.index(record.id)
        else:  # This one serves until the ingresses have agreed on a number.
            taken = {replica.engine_index for replica in self.connected.values()}
            index = next(index for index in itertools.count() if index not in taken)
        revision = self.revisions.by_build.get(record.build, self.revisions.lead)
        replica = ReplicaHandle(record, revision, send, close, index, now, Backlog(record.slots))
        self.connected[record.id] = replica
        return replica

    def note_unreachable(self, record: Record, reason: str) -> None:
        self._lost.setdefault(record.id, reason)

    def disconnect(self, replica: ReplicaHandle, loss: Loss, reason: str, now: float) -> None:
        del self.connected[replica.record.id]
        self._lost[replica.record.id] = reason
        self.losses.append(LostLink(replica, loss, reason, now))
        replica.is_lost = True
        replica.close()
        self._ready.clear()
        self.review(replica)

    def note_leaving(self, replica: ReplicaHandle) -> None:
        replica.has_left = True
        self._ready.clear()
        self.review(replica)

    def find_silent(self, now: float) -> list[ReplicaHandle]:
        self._forgive_own_stall(now)
        return [replica for replica in self.connected.values() if now - replica.last_heard > self.timeout]

    def has_crashed(self, replica: ReplicaHandle) -> bool:
        """By its record, which tells an ingress what a broken link did not."""
        record = self.records.get(replica.record.id)
        return record is not None and record.last_crash == replica.record.endpoint

    def _forgive_own_stall(self, now: float) -> None:
        """Silence is judged only against the time in which this process was listening."""
        last, self._last_look = self._last_look, now
        if last is not None and (stall := now - last) > _LONGEST_LOOK * self.timeout:
            for replica in self.connected.values():
                replica.last_heard = min(replica.last_heard + stall, now)
            self._last_beats = {key: min(beat + stall, now) for key, beat in self._last_beats.items()}

    def review(self, replica: ReplicaHandle) -> None:
        """To be called after anything that changes whether it has room."""
        self.has_changed = True
        with_room = self.with_room[replica.kind]
        if len(replica.backlog) + replica.reserved < replica.allowance and replica.is_ready:
            with_room[replica] = None
        else:
            with_room.pop(replica, None)

    def tell(self, role: Role, demand: Demand, now: float) -> None:
        """Tells a pool what waits for it. That is repeated, since a replica drops a silent ingress."""
        if is_due := now > self._last_told[role] + self.timeout:
            self._last_told[role] = now
        for replica in self.connected.values():
            if replica.kind == role and (is_due or demand != replica.demand):
                replica.demand = demand
                replica.send(demand)

    def hear(self, replica: ReplicaHandle, status: Status, now: float) -> None:
        if not replica.last_status:
            self._ready.clear()
        replica.hear(status, len(self.ingresses) or 1, now)
        self.review(replica)
        self._lost.pop(replica.record.id, None)
        self.has_opened = (
            self.has_opened
            or status.has_served
            or all(
                len(self.ready(role)) >= each.least for role, each in self.revisions.lead.pools.scales.items()
            )
        )

    def is_linked(self, replica_id: str) -> bool:
        return replica_id in self.connected and self.connected[replica_id].is_ready

    def ready(self, role: Role) -> list[ReplicaHandle]:
        if (ready := self._ready.get(role)) is None:
            kind = role if role == Role.PREFILL else GENERATING
            ready = [each for each in self.connected.values() if each.kind == kind and each.is_ready]
            self._ready[role] = ready
        return ready

    @property
    def own_slots(self) -> int:
        """This ingress's share of the slots in the pool that generates."""
        slots = sum(replica.record.slots for replica in self.ready(GENERATING))
        return -(-slots // (len(self.ingresses) or 1))

    @property
    def healthy(self) -> bool:
        """A decode replica can do without the prefill pool."""
        can_serve = self.revisions.may_idle or (self.has_opened and bool(self.ready(GENERATING)))
        return can_serve and self.desired.stop_at is None

    def sync_statuses(self, now: float) -> dict[str, SyncStatus]:
        """How far each ingress that still reports has followed the desired state."""
        living = (r for r in self.records.values() if self.name in r.reports and self._beats(r, now))
        return {record.id: record.reports[self.name].sync_status for record in living}

    def _beats(self, record: Record, now: float) -> bool:
        return now - self._last_beats[record.id] <= self.timeout

    def describe(self, now: float) -> list[dict[str, Any]]:
        return [self._describe(record, now) for record in self.records.values() if record.role]

    def _describe(self, record: Record, now: float) -> dict[str, Any]:
        replica = self.connected.get(record.id)
        status, state, detail = replica.status if replica else Status(), record.state, record.detail
        if not (heard := replica and replica.last_status) and state != State.FAILED:
            if not self._beats(record, now):
                state, detail = State.FAILED, self._lost.get(record.id, SILENT)
            elif state == State.READY and record.id in self._lost:
                state, detail = State.FAILED, self._lost[record.id]
            elif state == State.READY:
                state, detail = State.STARTING, "connecting"
        elif replica and replica.has_left and state == State.READY:
            state = State.DRAINING
        revision = self.revisions.by_build.get(record.build)
        desired = self.desired.on(revision.base) if revision else self.desired
        adapters = sorted((name, adapter.id) for name, adapter in desired.adapters.items())
        errors = {task_id: outcome.error for task_id, outcome in record.outcomes.items() if outcome.error}
        return {
            "id": record.id,
            "model": self.name,
            "revision": revision and revision.number,
            "role": record.role,
            "state": state,
            "detail": detail,
            "epoch": record.epoch,
            "last_failure": record.last_failure or None,
            "pid": record.pid,
            "engine": replica.engine_index if replica else None,
            "running": status.running,
            "waiting": status.waiting,
            "kv_usage": status.kv_usage,
            "weights_version": status.weights_version if heard else None,
            "adapters": [name for name, task_id in adapters if task_id in status.adapters],
            "adapter_errors": {name: errors[task_id] for name, task_id in adapters if task_id in errors},
            "stages": record.stages,
            "last_stages": record.last_stages,
        }
