"""An ingress's view of the replicas: what their records say, and what they have said over their links."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from podline.cluster.config.pools import Pools
from podline.cluster.routing.router import PrefixIndex
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import Record, State, SyncStatus
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import Status, ToReplica

_FORGET_AFTER = 3  # failure timeouts without a beat


class Backlog:
    """Our requests on a replica, each with the prompt tokens that it still has to compute."""

    def __init__(self) -> None:
        self._requests: dict[str, int] = {}
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def __setitem__(self, request_id: str, tokens: int) -> None:
        self.tokens += tokens - self._requests.get(request_id, 0)
        self._requests[request_id] = tokens

    def __delitem__(self, request_id: str) -> None:
        self.tokens -= self._requests.pop(request_id)


@dataclass(eq=False)
class ReplicaHandle:
    """One epoch of one replica, for as long as our link to it lasts."""

    record: Record
    send: Callable[[ToReplica], None]  # never waits
    engine_index: int
    prefixes: PrefixIndex
    status: Status = field(default_factory=Status)
    last_status: float = 0.0  # 0 until it has first been heard
    turn: int = 0
    backlog: Backlog = field(default_factory=Backlog)
    # What other ingresses have there, which we know only as of the last status.
    others_requests: int = 0
    others_tokens: int = 0

    def hear(self, status: Status, now: float) -> None:
        if status.weights_version != self.status.weights_version:
            self.prefixes.clear()
        self.status, self.last_status = status, now
        self.others_requests = max(status.running + status.waiting - len(self.backlog), 0)
        self.others_tokens = max(status.waiting_tokens - self.backlog.tokens, 0)

    @property
    def requests(self) -> int:
        return len(self.backlog) + self.others_requests

    @property
    def slots(self) -> int:
        return self.record.slots

    @property
    def waiting_tokens(self) -> int:
        return self.backlog.tokens + self.others_tokens

    @property
    def kv_usage(self) -> float:
        return self.status.kv_usage


class ReplicaSet:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self.timeout = pools.generating.options.failure_timeout
        self.desired = DesiredState()
        self.records: dict[str, Record] = {}
        self.ingresses: list[Record] = []  # that still report
        self.connected: dict[str, ReplicaHandle] = {}
        self.counters: dict[str, float] = defaultdict(float)  # over all replicas and their epochs
        self._last_beats: dict[str, float] = {}
        self._lost: dict[str, str] = {}
        self._opened = False  # Every initial replica has been ready, here or for an earlier ingress.

    def follow(self, desired: DesiredState) -> bool:
        """Whether it is newer than the one that we had."""
        if is_newer := desired.revision > self.desired.revision:
            self.desired = desired
        return is_newer

    def update_records(self, records: list[Record], now: float) -> tuple[list[Record], list[str]]:
        """The ready replicas that we have no link to, and the ids of those that are long gone."""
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
        self.ingresses = [record for record in records if record.sync_status and self._beats(record, now)]
        unlinked, gone = [], []
        for record in records:
            replica = self.connected.get(record.id)
            if replica and replica.record.endpoint == record.endpoint:
                replica.record = record
            elif now - self._last_beats[record.id] > _FORGET_AFTER * self.timeout:
                gone.append(record.id)
            elif record.role and record.state == State.READY and record.endpoint:
                unlinked.append(record)
        return unlinked, gone

    def connect(self, record: Record, send: Callable[[ToReplica], None]) -> ReplicaHandle:
        taken = {replica.engine_index for replica in self.connected.values()}
        index = next(index for index in itertools.count() if index not in taken)
        pages = record.kv_tokens // self._pools.generating.limits.page_size
        replica = self.connected[record.id] = ReplicaHandle(record, send, index, PrefixIndex(pages))
        return replica

    def note_unreachable(self, record: Record, reason: str) -> None:
        self._lost.setdefault(record.id, reason)

    def disconnect(self, replica: ReplicaHandle, reason: str) -> None:
        del self.connected[replica.record.id]
        self._lost[replica.record.id] = reason

    def hear(self, replica: ReplicaHandle, status: Status, now: float) -> None:
        for name, total in status.counters.items():  # Its own start again with each epoch.
            self.counters[name] += total - replica.status.counters.get(name, 0)
        replica.hear(status, now)
        self._lost.pop(replica.record.id, None)
        self._opened = (
            self._opened
            or status.has_served
            or all(len(self.ready(role)) >= scale.least for role, scale in self._pools.scales.items())
        )

    def ready(self, role: Role) -> list[ReplicaHandle]:
        return [
            replica
            for replica in self.connected.values()
            if replica.record.role == role and replica.record.state == State.READY and replica.last_status
        ]

    @property
    def healthy(self) -> bool:
        """A decode replica can do without the prefill pool."""
        return self._opened and self.desired.stop_at is None and bool(self.ready(self._pools.generating.role))

    def sync_statuses(self, now: float) -> dict[str, SyncStatus]:
        """Of the ingresses that still report."""
        return {r.id: r.sync_status for r in self.records.values() if r.sync_status and self._beats(r, now)}

    def _beats(self, record: Record, now: float) -> bool:
        return now - self._last_beats[record.id] <= self.timeout

    def describe(self, now: float) -> list[dict[str, Any]]:
        return [self._describe(record, now) for record in self.records.values() if record.role]

    def _describe(self, record: Record, now: float) -> dict[str, Any]:
        replica = self.connected.get(record.id)
        status, state, detail = replica.status if replica else Status(), record.state, record.detail
        if not (heard := replica and replica.last_status):
            if not self._beats(record, now):
                state, detail = State.FAILED, self._lost.get(record.id, "stopped reporting")
            elif state == State.READY and record.id in self._lost:
                state, detail = State.FAILED, self._lost[record.id]
            elif state == State.READY:
                state = State.STARTING
        adapters = sorted((name, adapter.id) for name, adapter in self.desired.adapters.items())
        errors = {task_id: outcome.error for task_id, outcome in record.outcomes.items() if outcome.error}
        return {
            "id": record.id,
            "role": record.role,
            "state": state,
            "detail": detail,
            "epoch": record.epoch,
            "pid": record.pid,
            "engine": replica.engine_index if replica else None,
            "running": status.running,
            "waiting": status.waiting,
            "kv_usage": status.kv_usage,
            "weights_version": status.weights_version if heard else None,
            "adapters": [name for name, task_id in adapters if task_id in status.adapters],
            "adapter_errors": {name: errors[task_id] for name, task_id in adapters if task_id in errors},
            "stages": record.stages,
        }
