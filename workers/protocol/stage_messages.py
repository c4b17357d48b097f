"""What a pipeline's driver and its stages' hosts say to each other, besides plans, masks and results."""

from dataclasses import dataclass
from typing import NamedTuple


class HostId(NamedTuple):
    stage: int
    worker: int

    def __str__(self) -> str:
        return f"stage {self.stage}, host {self.worker}"


class Progress(NamedTuple):
    text: str


class Heartbeat(NamedTuple):
    """Sent a few times a second, so that silence means trouble."""

    compiles_after_warmup: int = 0
    steps_finished: int = 0


class Failure(NamedTuple):
    reason: str


class TransferSource(NamedTuple):
    """Where the next stage pulls from, and a description of what it will get."""

    address: str
    signature: str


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
    transfer_source: TransferSource
    holders: tuple[Holder, ...] = ()
