"""Variants of SwiGLU. These are only descriptions, since reading a config must not import JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Clamped:
    """Gates and values are cut off at `limit`."""

    limit: float
    slope: float = 1.0
    shift: float = 0.0  # of the values


@dataclass(frozen=True)
class Situ:
    """Gates and values level off towards their limits, as in Kimi K3."""

    gate_limit: float
    value_limit: float | None


Gating = Clamped | Situ
