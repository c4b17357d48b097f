"""A short causal convolution between two gates. A shard has whole runs of channels, which count as heads."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.recurrent import States, convolve
from podline.runner.loading.weights import Axis, Weights, fused
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, Linear
from podline.runner.models.mixer import Mixed, RecurrentContext
from podline.runner.models.mixer_config import ConvolutionConfig


class GatedConvolution(nnx.Module):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: ConvolutionConfig) -> None:
        state, hidden = config.cache_spec, Axis(model.hidden_size)
        channels = Axis(state.heads, state.value_dim, split=True)
        self.input = Linear(weights, {f"{name}.in_proj": fused(*[channels] * 3)}, hidden, config.bias)
        self.filters = weights.param(f"{name}.conv.weight", channels, Axis(1), Axis(state.taps))
        self.bias = weights.param(f"{name}.conv.bias", channels) if config.bias else None
        self.output = Linear(weights, {f"{name}.{config.output}": hidden}, channels, config.bias)
        self.heads = state.heads // weights.shards

    def __call__(
        self,
        x: jax.Array,
        states: States,
        context: RecurrentContext,
        norm: AnyNorm | None,
        residual: jax.Array | None,
    ) -> Mixed:
        x, norm = context.tokens.gather(x, norm)
        before, after, values = jnp.split(self.input(x, *context.tokens, norm=norm), 3, axis=1)
        inputs, filters = (
            lines.reshape(len(lines), self.heads, -1) for lines in (before * values, self.filters[:, 0].T)
        )
        mixed, states = convolve(inputs, filters, states, context.route)
        mixed = mixed.reshape(after.shape) + (0 if self.bias is None else self.bias[...])
        return Mixed(self.output((mixed * after).astype(x.dtype), *context.tokens, residual=residual), states)
