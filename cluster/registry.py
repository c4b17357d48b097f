"""Where replicas say who they are and how they are doing: a few keys in Ray's key-value store."""

import pickle
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ray.experimental import internal_kv

from podline.workers.blueprint import Role
from podline.workers.link import Endpoint

_NAMESPACE = b"podline"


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


class Registry:
    def __init__(self, application: str, fingerprint: str) -> None:
        self._prefix = f"{application}/{fingerprint}/".encode()

    def publish(self, record: Record) -> None:
        internal_kv._internal_kv_put(
            self._prefix + record.id.encode(), pickle.dumps(record), namespace=_NAMESPACE
        )

    def remove(self, record_id: str) -> None:
        internal_kv._internal_kv_del(self._prefix + record_id.encode(), namespace=_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def read(self) -> list[Record]:
        keys = sorted(internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE))
        values = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)
        return [pickle.loads(value) for value in values if value]
