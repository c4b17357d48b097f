"""Reduces logits, on the device, to the few numbers that a client asked for."""

import jax
import jax.numpy as jnp
from jax import lax

from podline.runner.batching.plan import Logprobs
from podline.runner.config import StageConfig


def reduce_logits(logits: jax.Array, tokens: jax.Array, config: StageConfig) -> Logprobs[jax.Array]:
    shape, vocabulary = tokens.shape, logits.shape[-1]
    # XLA's fast top-k takes a matrix.
    logits, tokens = logits.reshape(-1, vocabulary), tokens.reshape(-1, 1)
    own = jnp.take_along_axis(logits, tokens, axis=1)
    best_values, best_tokens = lax.top_k(logits, min(config.limits.max_logprobs, vocabulary))
    values = jnp.concatenate([own, best_values], axis=1)
    if config.logprobs_mode.endswith("logprobs"):
        values -= jax.nn.logsumexp(logits, axis=1, keepdims=True)
    return Logprobs(
        tokens=jnp.concatenate([tokens, best_tokens], axis=1).reshape(*shape, -1),
        values=values.reshape(*shape, -1),
        ranks=(logits >= own).sum(axis=1, dtype=jnp.int32).reshape(shape),
    )
