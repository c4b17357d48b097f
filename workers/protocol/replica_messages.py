"""What an ingress and a replica say to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

import msgspec

from podline.workers.config.tenant import BATCH_PRIORITY, DEFAULT, Tenant
from podline.workers.protocol.admin_tasks import AWAKE, Sleep
from podline.workers.protocol.kv_tiers import Tier
from podline.workers.protocol.kv_transfer import KVTicket, Transfer
from podline.workers.protocol.work import Figures, Outputs, Remark, Work


class Submit(NamedTuple):
    request_id: str
    work: Work
    number: int = 0  # by which its outputs name it
    earlier_output: tuple[int, ...] = ()  # what a replica that is gone had generated for it
    ticket: KVTicket | None = None
    weights_version: int = 0
    most_uncached: int | None = None  # With more tokens than this to compute, it is for the prefill pool.
    borrows: bool = False  # A peer has been asked for its prefix, and Lent will follow.
    is_owed: bool = False  # It is its tenant's turn, and that has no backlog to speak of.


class Uncached(NamedTuple):
    """The replica lacks the prefix that it was thought to have. It has done nothing."""

    request_id: str


class Declined(NamedTuple):
    """The replica has other weights by now, or no longer has the adapter. It has done nothing."""

    request_id: str


class Abort(NamedTuple):
    """Also ends the requests' leases."""

    request_ids: list[str]


class Failed(NamedTuple):
    """The request has ended, after the tokens that have been sent."""

    request_id: str
    message: str
    is_invalid: bool = False  # Its own options are to blame.


@dataclass(frozen=True)
class Status:
    """Sent a few times a second, so that silence means trouble."""

    running: int = 0
    waiting: int = 0
    batched: int = 0  # Of those that run or wait, these are batches' lines.
    waiting_tokens: int = 0  # of the others
    kv_usage: float = 0.0
    slots_used: int = 0
    leases: int = 0
    seat_claims: int = 0  # of ingresses that have its trial seat, or wait for it
    has_served: bool = False
    weights_version: int = 0
    sleep: Sleep = AWAKE
    adapters: frozenset[int] = frozenset()
    counters: dict[str, float] = field(default_factory=dict)  # totals since the engine started

    @property
    def holds_requests(self) -> bool:
        return bool(self.running or self.waiting or self.leases)


class CacheNews(NamedTuple):
    """The pages that a tier has gained and lost, by their keys. The first tells of all that it holds."""

    tier: Tier
    stride: int  # Only keys that this divides are told of, which bounds what an ingress has to remember.
    gained: list[int]
    lost: list[int]


class Leaving(NamedTuple):
    """The replica has stopped all requests, and takes no more. Those with a ticket can take their pages."""

    tickets: dict[str, KVTicket]


class PauseRequests(NamedTuple):
    """Stop all requests of this ingress, which keeps them. It sends no other until RequestsPaused."""


class RequestsPaused(NamedTuple):
    """Every token that they made has been sent, and nothing is left of them."""


class ResetCache(NamedTuple):
    id: int
    running_too: bool  # Running requests give up their pages, and compute them again.
    tiers_too: bool


class CacheReset(NamedTuple):
    id: int
    success: bool  # False while pages are in use


class Demand(NamedTuple):
    """The replica's share of what waits in an ingress for its pool. It also shows that the ingress lives."""

    requests: int = 0
    tokens: int = 0


class Loss(StrEnum):
    """How a replica's pipeline came to its end."""

    CRASH = "crash"  # A process died or raised.
    HANG = "hang"  # A step did not end.
    SILENCE = "silence"
    DRAIN = "drain"
    PROBE = "probe"  # Its numbers were wrong.

    @property
    def is_suspicious(self) -> bool:
        """Whether a request can have caused it."""
        return self in (Loss.CRASH, Loss.HANG)


class Goodbye(NamedTuple):
    """The replica's last word on a link. Its unfinished requests are the ingress's to move."""

    loss: Loss


class ClaimSeat(NamedTuple):
    """Asks for the replica's trial seat, which is the ingress's from SeatGranted until FreeSeat."""


class SeatGranted(NamedTuple):
    pass


class FreeSeat(NamedTuple):
    pass


# Pages on their way between two replicas. The ingress relays what the two replicas tell each other.


class Prefill(NamedTuple):
    """Run this request's prompt, and keep its pages."""

    request_id: str
    work: Work
    borrows: bool = False
    is_owed: bool = False


class Prefilled(NamedTuple):
    request_id: str
    ticket: KVTicket | None


class Lend(NamedTuple):
    """Keep the pages that are cached of this request's prompt, for a peer."""

    request_id: str
    work: Work


class Lent(NamedTuple):
    request_id: str
    ticket: KVTicket | None


class Wanted(NamedTuple):
    """From the receiver: it has all that it wanted before, and is pulling these pages."""

    request_id: str
    transfer: Transfer


class Received(NamedTuple):
    """From the receiver: it needs the lease no more."""

    request_id: str
    whole: bool  # False if offers may be left that nobody will pull


class LeaseEnded(NamedTuple):
    """From the sender: the pages are gone."""

    request_id: str


class Abandon(NamedTuple):
    """To the receiver: the pages won't come."""

    request_id: str


ToEngine = Submit | Prefill | Lend | Lent | Abort | Wanted | Received | Abandon | PauseRequests | ResetCache
ToReplica = ToEngine | Demand | ClaimSeat | FreeSeat
RequestNews = Failed | Declined | Uncached | Prefilled | Lent | Wanted | Received | LeaseEnded
ToIngress = (
    Outputs | Figures | Status | CacheNews | Leaving | RequestsPaused | CacheReset | SeatGranted | RequestNews
)


# Between the part of an ingress that is vLLM's and the part that is ours.


class Phase(StrEnum):
    """Of a sequence's way through the cluster."""

    QUEUE = "queue"
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"
    MIGRATION = "migration"  # from the loss of its replica until another has it
    PAUSE = "pause"


class Trace(Protocol):
    """Each phase lasts until the next."""

    phase: Phase | None

    def enter(self, phase: Phase, replica: str = "", cause: str = "") -> None: ...
    def end(self, error: str = "") -> None: ...


GROUP_SIZE = 16


class Job(NamedTuple):
    id: str
    work: Callable[[], Work]  # only when it is sent, since many may share large options
    prompt_length: int
    keys: Sequence[int]  # of the prompt's whole pages. Each stands for all that decides what the page holds.
    scores_prompt: bool
    adapter: int | None
    group: str  # the same for up to GROUP_SIZE choices of one prompt, which stay on one replica
    priority: int = 0
    place: int = 0  # among the sequences of its call of the API
    call: int = 0  # the number that the ingress's gate gave that call
    trace: Trace | None = None
    trace_headers: Mapping[str, str] | None = None
    revision: int = 1  # of its model, whose front end took it in
    tenant: Tenant = DEFAULT
    repeats_prompt: bool = False  # It is a further choice or beam, so its prompt has been counted.
    earlier_output: Sequence[int] = ()  # of a background response that another ingress has begun
    returns_experts: bool = False
    label: str = ""  # of its adapter, which its answer names in the place of the weights

    @property
    def is_batch(self) -> bool:
        return self.priority == BATCH_PRIORITY


class Screened(NamedTuple):
    body: bytes  # for vLLM's handler
    sequences: int  # that the request generates


class Source(Protocol):
    def submit(self, job: Job) -> None: ...
    def abort(self, request_ids: list[str]) -> list[str]:
        """Gives those that had not ended yet."""


class Made(msgspec.Struct, gc=False):
    """One row of `Outputs`. There is one for every token, and a struct is the cheapest to make."""

    job: Job
    row: int
    tokens: list[int]
    logprob_columns: int
    remark: Remark | None


class Sink(Protocol):
    def deliver(self, engine_index: int, outputs: Outputs, rows: list[Made]) -> None: ...
    def record(self, engine_index: int, figures: Figures) -> None: ...
    def fail(self, request_id: str, message: str, retryable: bool) -> None: ...
    def refuse(self, request_id: str, message: str) -> None: ...
    def retire(self, engine_index: int) -> None: ...


class Refusal(Exception):
    """A request that is turned away, with the HTTP status that says why."""

    def __init__(self, message: str, parameter: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.status = status
