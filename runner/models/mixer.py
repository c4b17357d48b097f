"""What a mixer, which is the part of a block that looks at other tokens, is told and gives back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from podline.kernels.attention.rows import Rows
from podline.kernels.fusion import rotate
from podline.kernels.recurrent.route import Route
from podline.runner.models.layers import Tokens
from podline.runner.models.mixer_config import AttentionConfig


class Rotation(NamedTuple):
    cos: jax.Array  # [tokens, 1, rotary_dim / 2]
    sin: jax.Array
    query_gains: jax.Array | None = None  # [tokens, 1, 1]

    @classmethod
    def at(cls, positions: jax.Array, config: AttentionConfig) -> "Rotation":
        """`positions` is [tokens], or with M-RoPE [tokens, 3]."""
        by_wave = positions[:, None] if positions.ndim == 1 else positions[:, np.array(config.rope.axes)]
        angles = by_wave.astype(jnp.float32)[:, None] * config.rope.frequencies(config.rotary_dim)
        # In a loop over waves, a CPU's compiler would unroll the cosine, which takes it half a second.
        flat = lax.optimization_barrier(angles.ravel())
        cos, sin = jnp.cos(flat) * config.rope.amplitude, jnp.sin(flat) * config.rope.amplitude
        gains = None
        if growth := config.query_growth:
            stretches = (positions + growth.first_position) // growth.stretch
            gains = 1 + growth.factor * jnp.log1p(stretches.astype(jnp.float32))[:, None, None]
        return cls(cos.reshape(angles.shape), sin.reshape(angles.shape), gains)

    @property
    def waves(self) -> tuple[jax.Array, jax.Array] | None:
        return (self.cos, self.sin) if self.cos.size else None

    def apply(self, heads: jax.Array, interleaved: bool) -> jax.Array:
        return rotate(heads, self.cos, self.sin, interleaved)


class Context(NamedTuple):
    rows: Rows
    rotation: Rotation
    tokens: Tokens
    ahead: jax.Array | None = None  # [tokens]: how many tokens of its image follow each
    picks: jax.Array | None = None  # for a layer that borrows them
    other_rows: tuple[Rows, ...] = ()  # with the page tables of its other specs
    ids: jax.Array | None = None  # of the tokens, for a layer that chooses experts by them


class RecurrentContext(NamedTuple):
    route: Route
    tokens: Tokens
    ids: None = None


class MlpContext(NamedTuple):
    tokens: Tokens
    ids: None = None


AnyContext = Context | RecurrentContext | MlpContext


class Mixed(NamedTuple):
    hidden: jax.Array
    pages: Any
    picks: jax.Array | None = None  # [tokens, picks]: the positions that it has read, if it is sparse
    experts: jax.Array | None = None  # [own tokens, choices], from a block that has experts
