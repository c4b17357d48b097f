"""What a replica or an ingress says about itself in the registry."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from podline.workers.config.replica_spec import Role
from podline.workers.protocol.admin_tasks import Outcome
from podline.workers.protocol.link import Endpoint

WAITING = "waiting for hosts."  # how the detail of a replica's record begins during a shortage
TAKEN_OUT = "it failed its probes:"  # how that of a faulty replica begins


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    FAILED = "failed"


class SyncStatus(NamedTuple):
    """How far an ingress has followed the desired state."""

    serial: int
    paused: bool  # It follows a pause, and none of its requests is on a replica any more.
    adapters_in_use: frozenset[int]
    stopped: bool  # The server is stopping, and its last request has ended.
    aborted: dict[int, int]  # how many sequences each of the standing AbortTasks ended
    has_old_calls: bool = False  # that began with the weights before the current ones


@dataclass
class Totals:
    """What an ingress has counted since it started. Two readings give rates and means."""

    time: float = 0.0  # by its own clock
    requests: int = 0  # of clients, each counted when its first sequence ends
    sequences: int = 0  # that have ended: one for each choice of each prompt, or for each input
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_outputs: int = 0
    first_output_seconds: float = 0.0
    later_tokens: int = 0
    later_token_seconds: float = 0.0
    queued: int = 0  # at that time


@dataclass(frozen=True)
class Report:
    """What an ingress says of one model."""

    sync_status: SyncStatus
    totals: Totals = field(default_factory=Totals)
    is_busy: bool = False  # It has calls, or has had some since the last beat.
    revisions: frozenset[int] = frozenset()  # whose front ends it has
    linked: frozenset[str] = frozenset()  # the replicas that it can send requests to
    holds: frozenset[str] = frozenset()  # builds that some of its calls can't do without


class Spending(NamedTuple):
    """What an ingress says of a tenant that has a limit, in tokens. See `limits.Bucket`."""

    spent: int
    held: int
    drawn: int


class Vote(NamedTuple):
    """The numbers that a replica's first probe of its weights gave."""

    kind: str  # the same for all replicas that should give the same answers
    weights_version: int
    numbers: tuple[float, ...]  # none, if updated weights failed the replica's own check
    is_accepted: bool = False  # It has served with them, and has not been outvoted.

    @property
    def subject(self) -> tuple[str, int]:
        return self.kind, self.weights_version


@dataclass(frozen=True)
class Record:
    id: str
    role: Role | None  # None for an ingress, or for a controller that could not start
    state: State = State.STARTING
    detail: str = ""  # progress, or why it failed
    phase: str = ""  # While it starts: the detail without the figures that keep changing.
    share_done: float = 0.0  # of its start, by its slowest stage
    epoch: int = 0  # how often its pipeline has been rebuilt
    last_failure: str = ""
    failed_at: float = 0.0  # by the wall clock
    last_crash: Endpoint | None = None  # of the last pipeline that crashed or hung
    fault: str = ""  # what only a new process can mend
    is_faulty: bool = False  # Its probes have found its numbers wrong, and it keeps its chips from others.
    vote: Vote | None = None
    probes: int = 0  # that have run
    largest_probe_gap: float = 0.0  # within one of those, or to its vote
    beat: int = 0  # rises for as long as the process lives
    pid: int = 0
    endpoint: Endpoint | None = None
    slots: int = 0
    kv_tokens: int = 0
    stages: list[dict[str, Any]] = field(default_factory=list)
    last_stages: list[dict[str, Any]] = field(default_factory=list)  # from a failure until it serves again
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # of the standing tasks, by id
    holders: tuple[tuple[Endpoint, ...], ...] = ()  # of arrays, by stage
    holds: frozenset[int] = frozenset()  # the tasks whose arrays those have
    model: str = ""
    build: str = ""
    node_id: str = ""
    load: float = 0.0  # how many replicas its work would keep at their target
    # Of an ingress:
    reports: dict[str, Report] = field(default_factory=dict)  # by model
    errors: dict[str, dict[int, str]] = field(default_factory=dict)  # of front ends, by model and revision
    spendings: dict[str, Spending] = field(default_factory=dict)  # by tenant
    owes_usage: bool = False  # The server is stopping, and the database has yet to get some.
    catalog: int = 0  # the serial of the last one that it has followed
    release: str = ""
    reported_at: float = 0.0  # its last beat, by the wall clock

    @property
    def pipeline_name(self) -> str:
        return f"{self.id}/{self.epoch}"
