"""What the controller sees of the cluster in one look, and what it then has the fleet do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from podline.cluster.state.records import WAITING, Record, Report, State
from podline.workers.config.replica_spec import Role


class Standing(Enum):
    """From the replica that a pool would miss most to the one that it would miss least."""

    READY = auto()
    STARTING = auto()  # for the first time, or after a failure
    WAITING = auto()  # for chips
    FAULTY = auto()  # by its probes
    LEAVING = auto()

    @classmethod
    def of(cls, record: Record) -> "Standing":
        if record.is_faulty:
            return cls.FAULTY
        if record.detail.startswith(WAITING):
            return cls.WAITING
        return cls.READY if record.state == State.READY else cls.STARTING


@dataclass(frozen=True)
class Member:
    """A replica's process, from when it is asked for until it has ended."""

    id: str
    model: str
    build: str
    role: Role
    standing: Standing = Standing.STARTING
    detail: str = ""
    load: float = 0.0
    leave_by: float | None = None  # Ray is draining its own node.

    @property
    def is_working(self) -> bool:
        """It has chips, and serves or is about to."""
        return self.standing in (Standing.READY, Standing.STARTING)


class Death(NamedTuple):
    """Of a member that nobody had stopped."""

    member: Member
    cause: str
    could_not_start: bool = False  # It has said why. Another try would end in the same way.


@dataclass(frozen=True)
class View:
    now: float  # by the wall clock, since deadlines outlast a controller
    members: Sequence[Member] = ()
    deaths: Sequence[Death] = ()  # since the last look
    ingresses: Sequence[Record] = ()  # that still report
    release: str = ""  # the controller's own
    free_chips: Mapping[str, int] = field(default_factory=dict)  # by type of slice, and in all under ""
    can_grow: bool = True  # Slices may yet join the cluster.

    def reports_on(self, model: str) -> list[Report]:
        return [each.reports[model] for each in self.ingresses if model in each.reports]

    @property
    def voters(self) -> list[Record]:
        """An ingress of an earlier release is on its way out, and may not understand a new revision."""
        return [each for each in self.ingresses if each.release == self.release]

    def all_follow(self, serial: int) -> bool:
        return all(each.catalog >= serial for each in self.ingresses)


class Start(NamedTuple):
    model: str
    revision: int
    role: Role


class Stop(NamedTuple):
    member: Member


Order = Start | Stop
