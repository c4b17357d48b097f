"""Admin tasks: what stages can be asked to do besides steps, and what their hosts answer."""

import secrets
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from podline.workers.protocol.link import Endpoint
from podline.workers.sources.source import ModelSource


def new_task_id() -> int:
    return secrets.randbits(62) + 1


class _Task(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    # Names the task everywhere, and is never used again. For an adapter it is also vLLM's id.
    id: int = msgspec.field(default_factory=new_task_id)


class Arrays(NamedTuple):
    """Of a task whose tensors are in no file. Only the hosts of replicas hold them."""

    receiver: str = ""  # the pipeline that the trainer has sent them to, under the task's id
    files_version: int = 0  # whose files have the tensors that no update has replaced
    builds_on: int = 0  # the task whose arrays still count, where these don't replace them
    names: str = ""  # a digest of their names, if they build on no other task
    adapter_config: str = ""


ONLY_IN_MEMORY = ModelSource("arrays")


class AdapterTask(_Task, frozen=True):
    """Read this adapter, and keep it in host memory."""

    name: str
    source: ModelSource
    digest: str
    base_model_name: str | None = None
    label: str = ""
    arrays: Arrays | None = None


class WeightsTask(_Task, frozen=True):
    """Read these weights into host memory, while the old ones go on serving."""

    source: ModelSource
    version: int
    label: str = ""
    arrays: Arrays | None = None

    @property
    def files_version(self) -> int:
        return self.arrays.files_version if self.arrays else self.version


class StepKind(StrEnum):
    PREFILL_HEAVY = "prefill-heavy"
    DECODE_HEAVY = "decode-heavy"
    BALANCED = "balanced"


class ProfileTask(_Task, frozen=True):
    """Trace `steps` steps of each phase, of those that come within `seconds`."""

    folder: Path
    phases: tuple[StepKind, ...]
    steps: int
    seconds: float


AdminTask = AdapterTask | WeightsTask | ProfileTask


class CollectTask(_Task, frozen=True):
    """Hold the arrays of another task: those that were uploaded, or with `peers` a copy of theirs."""

    of: int
    version: int
    builds_on: int
    hosts: tuple[tuple[Endpoint, ...], ...]  # the replica's own holders, by stage
    peers: tuple[Endpoint, ...] = ()


WEIGHTS, KV_CACHE = "weights", "kv_cache"


class Sleep(NamedTuple):
    """What the devices have given up. At level 1 the hosts keep a copy of the weights."""

    parts: frozenset[str] = frozenset()
    level: int = 0
    clears_tiers: bool = True


AWAKE = Sleep()


class SleepTask(_Task, frozen=True):
    sleep: Sleep


class SwapWeights(NamedTuple):
    """Every later step uses the weights that this task has read."""

    task_id: int


class Discard(NamedTuple):
    """Stop work on a task, and free what it holds."""

    task_id: int


class StepTrace(NamedTuple):
    stage: int
    host: int
    node: str
    phase: StepKind
    steps: int
    folder: str


class Outcome(NamedTuple):
    """Of one host, or of a whole replica."""

    task_id: int
    error: str = ""
    traces: tuple[StepTrace, ...] = ()


class AppliedState(NamedTuple):
    """Of the tasks that a replica's stages have carried out, those that its engine is to act on."""

    task_ids: frozenset[int] = frozenset()  # every task that still stands, whatever its outcome
    adapters: frozenset[int] = frozenset()
    weights: WeightsTask | None = None
    sleep: Sleep = AWAKE
