"""Kimi Delta Attention. A shard has whole heads."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.recurrent import States, gated_delta
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, Linear, RMSNorm, by_head
from podline.runner.models.mixer import Mixed, RecurrentContext
from podline.runner.models.mixer_config import KimiDeltaConfig


class KimiDeltaAttention(nnx.Module):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: KimiDeltaConfig) -> None:
        state, hidden = config.cache_spec, Axis(model.hidden_size)
        heads, channels = Axis(state.heads, split=True), Axis(state.heads, state.key_dim, split=True)
        rank, is_whole = Axis(state.key_dim), config.full_rank_gate
        wide = {f"{name}.{letter}_proj": channels for letter in ("qkvg" if is_whole else "qkv")}
        narrow = {f"{name}.b_proj": heads, f"{name}.f_a_proj": rank} | (
            {} if is_whole else {f"{name}.g_a_proj": rank}
        )
        self.wide, self.narrow = Linear(weights, wide, hidden), Linear(weights, narrow, hidden)
        self.forgetting = Linear(weights, {f"{name}.f_b_proj": channels}, rank)
        self.gate = None if is_whole else Linear(weights, {f"{name}.g_b_proj": channels}, rank)
        filters = {
            f"{name}.{letter}_conv1d.weight": (channels, Axis(1), Axis(state.taps)) for letter in "qkv"
        }
        self.filters = nnx.Param(weights.vector(filters))
        self.log_speeds = weights.by_head(f"{name}.A_log", heads)
        self.step_bias = weights.param(f"{name}.dt_bias", channels)
        self.norm = RMSNorm.of(weights, f"{name}.o_norm", model, state.key_dim)
        self.output = Linear(weights, {f"{name}.{config.output}": hidden}, channels)
        self.heads, self.config, self.backend = state.heads // weights.shards, config, weights.backend

    def __call__(
        self,
        x: jax.Array,
        states: States,
        context: RecurrentContext,
        norm: AnyNorm | None,
        residual: jax.Array | None,
    ) -> Mixed:
        tokens, heads, size = context.tokens, self.heads, self.config.cache_spec.key_dim
        x, norm = tokens.gather(x, norm)
        projected, gates = jnp.split(self.wide(x, *tokens, norm=norm), [3 * heads * size], axis=1)
        rates, forgetting, gating = jnp.split(
            self.narrow(x, *tokens, norm=norm), [heads, heads + size], axis=1
        )
        steps = (self.forgetting(forgetting, *tokens) + self.step_bias[...]).reshape(len(x), heads, 1, size)
        speeds, least = jnp.exp(self.log_speeds[...])[:, None, None], self.config.least_log_decay
        mixed, states = gated_delta(
            by_head(projected, heads, (size,) * 3),
            -speeds * jax.nn.softplus(steps) if least is None else least * jax.nn.sigmoid(speeds * steps),
            jax.nn.sigmoid(rates.astype(jnp.float32))[..., None],
            by_head(self.filters[:, 0].T, heads, (size,) * 3),
            states,
            context.route,
            backend=self.backend,
        )
        gates = gates if self.gate is None else self.gate(gating, *tokens)
        gated = self.norm(mixed).reshape(gates.shape) * jax.nn.sigmoid(gates.astype(jnp.float32))
        return Mixed(self.output(gated.astype(x.dtype), *tokens, residual=residual), states)
