"""From the last block's hidden states to one vector, or its labels' logits, for each row."""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, LayerNorm, load_norm, shape_logits
from podline.runner.pooling.config import (
    LEAST_NORM,
    BertConfig,
    Dense,
    DenseActivation,
    Layer,
    Logits,
    Mode,
    Normalize,
    Pooling,
    Standardize,
    width_after,
)
from podline.runner.sharding import join_shards
from podline.runner.tensors import Extents, JaxIntermediateTensors

_ACTIVATIONS: dict[DenseActivation, Callable[[jax.Array], jax.Array]] = {
    "ELU": jax.nn.elu,
    "GELU": partial(jax.nn.gelu, approximate=False),
    "Identity": jax.nn.identity,
    "LeakyReLU": jax.nn.leaky_relu,
    "Mish": jax.nn.mish,
    "ReLU": jax.nn.relu,
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Tanh": jnp.tanh,
}


def _project(x: jax.Array, weight: nnx.Param) -> jax.Array:
    return jnp.einsum("ri,oi->ro", x, weight[...], precision="highest")


class _Dense(nnx.Module):
    def __init__(self, weights: Weights, config: Dense, inputs: int) -> None:
        axes = Axis(config.outputs), Axis(inputs)
        self.weight = weights.param(f"{config.name}.weight", *axes)
        self.bias = weights.param(f"{config.name}.bias", axes[0]) if config.has_bias else None
        has_shortcut = config.residual and inputs != config.outputs
        self.shortcut = weights.param(f"{config.residual}.weight", *axes) if has_shortcut else None
        self.config = config

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x, self.weight)
        y = _ACTIVATIONS[self.config.activation](y if self.bias is None else y + self.bias[...])
        if not self.config.residual:
            return y
        return y + (x if self.shortcut is None else _project(x, self.shortcut))


class _Logits(nnx.Module):
    def __init__(self, weights: Weights, config: Logits, model: ModelConfig) -> None:
        shape = model.vocab_size, model.hidden_size
        self.rows = nnx.Param(weights.rows(f"{config.name}.weight", shape, config.tokens))
        self.gain, self.cap = model.logit_gain, model.logit_cap

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = shape_logits(_project(x, self.rows), self.gain, self.cap)
        return logits if logits.shape[1] == 1 else jnp.diff(logits)


class _Normalize(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), LEAST_NORM)


def _load_layers(weights: Weights, model: ModelConfig, layers: tuple[Layer, ...], width: int) -> nnx.List:
    """They are small, and so whole on every device and in float32."""

    def load(layer: Layer, inputs: int) -> nnx.Module:
        match layer:
            case Dense():
                return _Dense(weights, layer, inputs)
            case Logits():
                return _Logits(weights, layer, model)
            case Standardize():
                return LayerNorm(weights, layer.name, inputs, layer.eps, layer.has_bias)
            case Normalize():
                return _Normalize()

    return nnx.List([load(layer, width_after(layers[:place], width)) for place, layer in enumerate(layers)])


def _through(layers: Iterable[Callable[[jax.Array], jax.Array]], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = layer(x)
    return x


def _final_norm(weights: Weights, model: ModelConfig) -> AnyNorm | None:
    if isinstance(model.encoder, BertConfig):  # Its blocks end with a norm.
        return None
    return load_norm(weights, f"{model.prefix}.{model.names.norm}", model)


class PoolingHead(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, config: Pooling) -> None:
        self.modes = config.modes
        self.norm = _final_norm(weights, model)
        self.token_layers = _load_layers(weights, model, config.token_layers, model.hidden_size)
        width = len(config.modes) * width_after(config.token_layers, model.hidden_size)
        self.layers = _load_layers(weights, model, config.layers, width)

    @jax.named_scope("pooling")
    def __call__(self, tensors: JaxIntermediateTensors, unpooled: jax.Array) -> jax.Array:
        """[rows, width]. `unpooled` is how many of each row's first tokens don't count.

        Only LAST allows a row to be a later chunk of its text.
        """
        pooled = [self._pool(mode, tensors.hidden, tensors.extents, unpooled) for mode in self.modes]
        return _through(self.layers, jnp.concatenate(pooled, axis=1))

    def _pool(self, mode: Mode, hidden: jax.Array, extents: Extents, unpooled: jax.Array) -> jax.Array:
        if mode in ("CLS", "LAST"):
            firsts = extents.bounds[:-1] + jnp.where(unpooled < extents.counts, unpooled, 0)
            picks = firsts if mode == "CLS" else extents.bounds[1:] - 1
            return self._final(hidden[picks.clip(0, len(hidden) - 1)])
        rows, (owners, offsets) = len(extents.counts), extents.locate(len(hidden))
        counts = (offsets >= unpooled[owners]) & (offsets < extents.counts[owners])
        states = jnp.where(counts[:, None], self._final(hidden), 0)
        if mode == "MAX":
            peaks = jax.ops.segment_max(states, jnp.where(counts, owners, rows), rows)
            return jnp.where((unpooled < extents.counts)[:, None], peaks, 0)
        is_counted = (jnp.arange(rows)[:, None] == owners) * counts
        shares = is_counted * (offsets + 1.0 if mode == "WEIGHTED_MEAN" else 1.0)
        totals = jnp.maximum(shares.sum(axis=1, keepdims=True), 1)
        sums = jnp.matmul(shares, states, precision="highest")
        return sums / (jnp.sqrt(totals) if mode == "MEAN_SQRT_LEN" else totals)

    def _final(self, columns: jax.Array) -> jax.Array:
        whole = join_shards(columns).astype(jnp.float32)
        return _through(self.token_layers, whole if self.norm is None else self.norm(whole))
