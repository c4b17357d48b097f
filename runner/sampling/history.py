"""Every slot's tokens, on the last stage's devices. The drafts for the next step follow the last token."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from podline.runner.batching.plan import Admission
from podline.runner.config import StageConfig


class History(NamedTuple):
    tokens: Any  # [slots, max_model_len + window]

    @classmethod
    def initial_line(cls, request: Admission, config: StageConfig) -> Self:
        line = np.full(config.limits.max_model_len + config.window, -1, np.int32)
        line[: len(request.tokens)] = request.tokens
        return cls(line)

    def read(self, slots: jax.Array, positions: jax.Array) -> jax.Array:
        return self.tokens.at[slots, jnp.maximum(positions, 0)].get(mode="clip")

    def write(self, slots: jax.Array, first: jax.Array, tokens: jax.Array) -> "History":
        positions = first[:, None] + jnp.arange(tokens.shape[1])
        return History(self.tokens.at[slots[:, None], positions].set(tokens, mode="drop"))
