"""What an ingress remembers of a request, so that any replica can go on with it.

Here a request is one sequence. A call of the API brings one for each choice of each prompt.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from podline.cluster.routing.replica_set import ReplicaHandle
from podline.cluster.routing.shares import Account
from podline.workers.protocol.kv_transfer import KVTicket
from podline.workers.protocol.replica_messages import Abandon, Abort, Job, Phase, Received


class Whereabouts(Enum):
    """A request's status in the ingress."""

    UNPLACED = auto()  # It is new, or has just been taken back. No event ends with a request in this status.
    QUEUED = auto()  # It waits in the ingress.
    PREFILLING = auto()  # Its prompt runs on its `prefiller`.
    RECEIVING = auto()  # Its `replica` is pulling the pages that its `prefiller` still keeps.
    RUNNING = auto()  # Its `replica` has it.
    ENDED = auto()


UNPLACED, QUEUED, PREFILLING, RECEIVING, RUNNING, ENDED = Whereabouts

_TRANSITIONS = {
    UNPLACED: (QUEUED, ENDED),
    QUEUED: (PREFILLING, RUNNING, UNPLACED),
    PREFILLING: (RECEIVING, UNPLACED),
    RECEIVING: (RUNNING,),
    RUNNING: (UNPLACED,),
    ENDED: (),
}


class Needs(NamedTuple):
    """What a queued request asks of a replica."""

    revision: int = 1
    adapter: int | None = None
    weights_version: int | None = None  # that it began with. A request without tokens takes the current one.
    prefill: bool = False  # Its prompt goes to the prefill pool first.
    cached_prefix: bool = False  # It skips the prefill pool, since a decode replica seems to have its prefix.
    resumes: bool = False  # It has been on a replica before.
    trial: bool = False  # It is suspected of crashing replicas.
    bulk: bool = False  # It is not the first sequence of its call.
    batch: bool = False  # It is a line of a batch, and goes only where there is room.


@dataclass(eq=False)
class SequenceGroup:
    """Choices of one prompt. If one can crash a replica they all can, so they stay on the same one."""

    members: dict[str, "RequestState"] = field(default_factory=dict)
    crashes: int = 0  # in its whole life
    tokens_to_crash: int = 0  # the most that a member had made on a replica that it may have crashed
    has_borrowed: bool = False  # Only one member borrows a peer's prefix, and the others share its pages.

    @property
    def weights_version(self) -> int | None:
        """That any member's output comes from. Those without a token keep to it too, to stay together."""
        return next((member.weights_version for member in self.members.values() if member.output), None)

    @property
    def replica(self) -> ReplicaHandle | None:
        return next((member.replica for member in self.members.values() if member.replica), None)

    @property
    def prefiller(self) -> ReplicaHandle | None:
        return next((member.prefiller for member in self.members.values() if member.prefiller), None)


@dataclass(eq=False, slots=True)
class RequestState:
    job: Job
    group: SequenceGroup
    account: Account
    arrival: int  # counts the ingress's requests
    last_output: float  # when it came, or else the request itself
    status: Whereabouts = UNPLACED
    is_counted: bool = False  # Its prompt is in its tenant's usage.
    output: list[int] = field(default_factory=list)
    weights_version: int | None = None  # that its output comes from. A pause frees it to go on with another.
    # While it is queued:
    needs: Needs = field(default_factory=Needs)
    waiting_since: float = 0.0
    overtaken: int = 0
    is_owed: bool = False  # when it was placed
    ticket: KVTicket | None = None  # for the pages that it has left with its lender
    # The replicas that have it in their books:
    replica: ReplicaHandle | None = None  # where it generates
    prefiller: ReplicaHandle | None = None
    reserved: ReplicaHandle | None = None  # the decode replica that keeps room for it while it is prefilling
    lender: ReplicaHandle | None = None  # that keeps pages for it: a peer, or the replica that it has left
    brought_tokens: int = 0  # of its output, which other replicas made

    def become(self, status: Whereabouts) -> None:
        assert status in _TRANSITIONS[self.status], (self.status, status)
        self.status = status

    def runs_on(self, replica: ReplicaHandle) -> bool:
        """A prefill replica that only keeps the request's pages doesn't run it."""
        return replica is (self.prefiller if self.status is PREFILLING else self.replica)

    def note(self, phase: Phase, replica: ReplicaHandle | None = None, cause: str = "") -> None:
        """Adds to its trace. A wait that a migration or a pause has caused keeps that name."""
        trace = self.job.trace
        if trace and not (
            phase == Phase.QUEUE and trace.phase in (Phase.QUEUE, Phase.MIGRATION, Phase.PAUSE)
        ):
            trace.enter(phase, replica.record.id if replica else "", cause)

    def open_loan(self, lender: ReplicaHandle) -> None:
        self.lender, lender.loans[self.job.id] = lender, None

    def close_loan(self, received: bool) -> None:
        if lender := self.lender:
            self.lender = self.ticket = None
            del lender.loans[self.job.id]
            self.end_lease(lender, received)

    def give_up_on_loan(self) -> None:
        """Its replica then computes what the pages held."""
        self.close_loan(received=False)
        if borrower := self.prefiller or self.replica:
            borrower.send(Abandon(self.job.id))

    def end_lease(self, sender: ReplicaHandle, received: bool) -> None:
        sender.send(Received(self.job.id, whole=True) if received else Abort([self.job.id]))

    @property
    def number(self) -> int:
        """Replicas name it by this in their tables of tokens."""
        return self.arrival % 2**31

    @property
    def length(self) -> int:
        return self.job.prompt_length + len(self.output)

    @property
    def tokens_made_here(self) -> int:
        return len(self.output) - self.brought_tokens
