"""What a replica or an ingress says about itself in the registry."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from podline.workers.blueprint import Role
from podline.workers.link import Endpoint


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    FAILED = "failed"


@dataclass(frozen=True)
class Record:
    id: str
    role: Role | None  # None for an ingress
    state: State = State.STARTING
    detail: str = ""  # progress, or why it failed
    epoch: int = 0  # how often its pipeline has been rebuilt
    last_failure: str = ""
    beat: int = 0  # rises for as long as the process lives
    pid: int = 0
    endpoint: Endpoint | None = None
    slots: int = 0
    kv_tokens: int = 0
    stages: list[dict[str, Any]] = field(default_factory=list)
    metrics: bytes = b""  # an ingress's page, for its peers
