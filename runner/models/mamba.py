"""The Mamba-2 layer. A shard has whole groups of heads."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.fusion import normalize
from podline.kernels.recurrent import States, selective_scan
from podline.runner.loading.weights import Axis, Weights, fused
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, Linear, by_head
from podline.runner.models.mixer import Mixed, RecurrentContext
from podline.runner.models.mixer_config import MambaConfig


class Mamba(nnx.Module):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: MambaConfig) -> None:
        state, hidden = config.cache_spec, Axis(model.hidden_size)
        values, keys, heads = (
            Axis(state.heads, width, split=True)
            for width in (
                state.values_per_key * state.value_dim,
                state.key_dim,
                state.values_per_key * state.decays,
            )
        )
        projected, mixed = fused(values, values, keys, keys, heads), fused(values, keys, keys)
        self.input = Linear(weights, {f"{name}.in_proj": projected}, hidden, config.bias)
        self.filters = weights.param(f"{name}.conv1d.weight", mixed, Axis(1), Axis(state.taps))
        self.bias = weights.param(f"{name}.conv1d.bias", mixed) if config.convolution_bias else None
        self.log_speeds = weights.param(f"{name}.A_log", heads)
        self.step_bias = weights.param(f"{name}.dt_bias", heads)
        self.skips = weights.param(f"{name}.D", heads)
        self.gains = weights.param(f"{name}.norm.weight", values)
        self.output = Linear(weights, {f"{name}.{config.output}": hidden}, values, config.bias)
        self.groups, self.sections = state.heads // weights.shards, (values.width, keys.width, keys.width)
        self.norm_eps, self.backend = model.norm_eps, weights.backend

    def __call__(
        self,
        x: jax.Array,
        states: States,
        context: RecurrentContext,
        norm: AnyNorm | None,
        residual: jax.Array | None,
    ) -> Mixed:
        (x, norm), groups = context.tokens.gather(x, norm), self.groups
        cuts = [len(self.gains), len(self.gains) + len(self.filters)]
        gates, projected, steps = jnp.split(self.input(x, *context.tokens, norm=norm), cuts, axis=1)
        mixed, states = selective_scan(
            self._by_group(projected),
            jax.nn.softplus(steps + self.step_bias[...]).reshape(len(x), groups, -1),
            jnp.exp(self.log_speeds[...]).reshape(groups, -1),
            self.skips[...].reshape(groups, -1),
            self._by_group(self.filters[:, 0].T),
            0.0 if self.bias is None else self._by_group(self.bias[...][None])[0],
            states,
            context.route,
            backend=self.backend,
        )
        gated = mixed.reshape(gates.shape) * jax.nn.silu(gates.astype(jnp.float32))
        normed = (
            normalize(gated.reshape(len(x), groups, -1), self.norm_eps).reshape(gates.shape) * self.gains[...]
        )
        return Mixed(self.output(normed.astype(x.dtype), *context.tokens, residual=residual), states)

    def _by_group(self, lines: jax.Array) -> jax.Array:
        """From x, B and C of all groups to C, B and x of each."""
        return by_head(lines, self.groups, self.sections, backwards=True)
