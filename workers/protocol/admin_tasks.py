"""What an administrator can have stages do besides steps, and what their hosts answer."""

import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from podline.workers.host.hub import ModelSource


@dataclass(frozen=True)
class _Ordered:
    # Names the order everywhere, and is never used again. For an adapter it is also vLLM's id.
    token: int = field(default_factory=lambda: secrets.randbits(62) + 1, kw_only=True)


@dataclass(frozen=True)
class AdapterOrder(_Ordered):
    """Read this adapter, and keep it in stock."""

    name: str
    source: ModelSource
    digest: str
    base_model_name: str | None = None


@dataclass(frozen=True)
class WeightsOrder(_Ordered):
    """Read these weights into host memory, while the old ones go on serving."""

    source: ModelSource
    version: int


class Phase(StrEnum):
    PREFILL_HEAVY = "prefill-heavy"
    DECODE_HEAVY = "decode-heavy"
    BALANCED = "balanced"


@dataclass(frozen=True)
class ProfileOrder(_Ordered):
    """Trace `steps` steps of each phase, of those that come within `seconds`."""

    folder: Path
    phases: tuple[Phase, ...]
    steps: int
    seconds: float


AnyOrder = AdapterOrder | WeightsOrder | ProfileOrder


class SwapWeights(NamedTuple):
    """Every later step uses the weights that this order has read."""

    token: int


class Discard(NamedTuple):
    """Stop work on an order, and free what it holds."""

    token: int


class Trace(NamedTuple):
    stage: int
    host: int
    node: str
    phase: Phase
    steps: int
    folder: str


class Outcome(NamedTuple):
    """Of one host, or of a whole replica."""

    token: int
    error: str = ""
    traces: tuple[Trace, ...] = ()


class Stock(NamedTuple):
    """Of the orders that a replica's stages have carried out, those that its engine is to act on."""

    tokens: frozenset[int] = frozenset()  # every order that still stands, whatever its outcome
    adapters: frozenset[int] = frozenset()
    weights: WeightsOrder | None = None
