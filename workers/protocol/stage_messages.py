"""What a pipeline's driver and its stages' hosts say to each other, besides plans, masks and results."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from podline.runner.kv.spec import Reach
from podline.workers.protocol.link import Endpoint


class HostId(NamedTuple):
    stage: int
    worker: int

    def __str__(self) -> str:
        return f"stage {self.stage}, host {self.worker}"


class Phase(IntEnum):
    """Of a start, in order."""

    PLACING, MEASURING, DOWNLOADING, LOADING, COMPILING, STARTING = range(6)


class Progress(NamedTuple):
    text: str
    phase: Phase = Phase.PLACING
    figures: str = ""  # They keep changing within a phase.
    done: float = 0.0  # of the phase


class Heartbeat(NamedTuple):
    """Sent a few times a second, so that silence means trouble."""

    compiles_after_warmup: int = 0
    steps_finished: int = 0


class Failure(NamedTuple):
    reason: str


class RingEnd(NamedTuple):
    """What the hosts of the neighbouring stages need to know of a host."""

    host: HostId
    address: str
    positions: tuple[int, ...]  # of its devices, in its stage's mesh
    signature: tuple[str, ...]  # of what it sends
    secret: bytes  # behind the ids of its offers


def neighbours_of(host: HostId, ends: Sequence[RingEnd]) -> tuple[list[RingEnd], list[RingEnd]]:
    """Of all hosts' ends: those of the stage before this host's, and those of the stage after it."""
    stages = 1 + max(end.host.stage for end in ends)
    before, after = ([end for end in ends if end.host.stage == (host.stage + by) % stages] for by in (-1, 1))
    return before, after


class Holder(NamedTuple):
    """One device's share of every page of its rank."""

    host: HostId
    address: str
    device: int
    rank: int
    layers: range
    shard: int  # of the KV heads
    shards: int


@dataclass(frozen=True)
class HostReport:
    node: str
    node_id: str
    pid: int
    devices: tuple[str, ...]
    backend: str
    kernels: str  # the backend, for people
    pages: int  # the size of the pool that this host would choose
    ring_end: RingEnd
    holders: tuple[Holder, ...] = ()
    page_layouts: str = ""  # a digest of how its devices order the pieces of a page
    host_slots: tuple[tuple[Reach, int], ...] = ()  # pages that its memory keeps, for each rank
    kv_folder: str = ""  # tells the folder that it sees from another of the same name
    holder: Endpoint | None = None  # of arrays
