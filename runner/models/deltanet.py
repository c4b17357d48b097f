"""The Gated DeltaNet layer. A shard has whole key heads, each with the value heads that share it."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.recurrent import States, gated_delta
from podline.runner.loading.weights import Axis, Weights, fused
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, Linear, RMSNorm, by_head
from podline.runner.models.mixer import Mixed, RecurrentContext
from podline.runner.models.mixer_config import DeltaNetConfig


class GatedDeltaNet(nnx.Module):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: DeltaNetConfig) -> None:
        state, hidden = config.cache_spec, Axis(model.hidden_size)
        self.sections = state.key_dim, state.key_dim, state.values_per_key * state.value_dim

        def of_heads(*widths: int) -> Axis:
            return Axis(state.heads, sum(widths), split=True)

        mixed, values = fused(*map(of_heads, self.sections)), of_heads(self.sections[2])
        numbers = of_heads(state.values_per_key)
        if config.fused:
            wide = {f"{name}.in_proj_qkvz": of_heads(*self.sections, values.width)}
            narrow = {f"{name}.in_proj_ba": of_heads(2 * numbers.width)}
        else:
            wide = {f"{name}.in_proj_qkv": mixed, f"{name}.in_proj_z": values}
            narrow = {f"{name}.in_proj_b": numbers, f"{name}.in_proj_a": numbers}
        # Two matmuls, since checkpoints quantize only the wide one.
        self.wide, self.narrow = Linear(weights, wide, hidden), Linear(weights, narrow, hidden)
        self.filters = weights.param(f"{name}.conv1d.weight", mixed, Axis(1), Axis(state.taps))
        self.log_speeds = weights.param(f"{name}.A_log", numbers)
        self.step_bias = weights.param(f"{name}.dt_bias", numbers)
        self.norm = RMSNorm(weights, f"{name}.norm", state.value_dim, model.norm_eps)
        self.output = Linear(weights, {f"{name}.out_proj": hidden}, values)
        self.heads, self.fused, self.backend = state.heads // weights.shards, config.fused, weights.backend

    def __call__(
        self,
        x: jax.Array,
        states: States,
        context: RecurrentContext,
        norm: AnyNorm | None,
        residual: jax.Array | None,
    ) -> Mixed:
        x, norm = context.tokens.gather(x, norm)
        wide, narrow = (each(x, *context.tokens, norm=norm) for each in (self.wide, self.narrow))
        group = self.narrow.outputs // 2 // self.heads
        wide = by_head(wide, self.heads, () if self.fused else (*self.sections, self.sections[2]))
        narrow = by_head(narrow.astype(jnp.float32), self.heads, () if self.fused else (group, group))
        (projected, gates), (rates, steps) = jnp.split(wide, [sum(self.sections)], 2), jnp.split(narrow, 2, 2)
        speeds, bias = (each[...].reshape(self.heads, group) for each in (self.log_speeds, self.step_bias))
        mixed, states = gated_delta(
            projected,
            -jnp.exp(speeds) * jax.nn.softplus(steps + bias),
            jax.nn.sigmoid(rates),
            by_head(self.filters[:, 0].T, self.heads, self.sections),
            states,
            context.route,
            backend=self.backend,
        )
        gated = self.norm(mixed) * jax.nn.silu(gates.reshape(mixed.shape).astype(jnp.float32))
        gated = gated.reshape(len(x), -1).astype(x.dtype)
        return Mixed(self.output(gated, *context.tokens, residual=residual), states)
