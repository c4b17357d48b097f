"""The smallest layers, which all families share. Each is written for one device's shard of its weights."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from podline.kernels.backend import Backend
from podline.kernels.eight_bits import quantize
from podline.kernels.fusion import ACTIVATIONS, Norm, finish, normalize
from podline.kernels.invariance import is_invariant, sum_lines
from podline.kernels.matmul import matmul
from podline.kernels.matmul.layout import take_rows, unpack
from podline.kernels.matmul.nibbles import Nibbles, widen
from podline.runner.loading.weights import Axis, Matrix, Weights, fused
from podline.runner.lora.low_rank import LowRank
from podline.runner.models.config import MlpConfig, ModelConfig
from podline.runner.models.gating import Clamped, Gating
from podline.runner.sharding import MODEL, first_token, join_shards
from podline.runner.token_split import WHOLE, TokenSplit

# The sampler's group of tokens. A vocabulary's shard has whole ones, so that no draw depends on the layout.
TOKEN_GROUP = 128


class Tokens(NamedTuple):
    """What a matmul needs to know about a step's tokens."""

    live: jax.Array  # [1]: the tokens after this many are padding
    adapter_slots: jax.Array | None = None  # [tokens]: where each one's adapter is, or -1
    split: TokenSplit = WHOLE  # of what a sum over shards gives

    @property
    def own(self) -> "Tokens":
        """Those whose hidden states this shard holds."""
        if not (split := self.split):
            return self
        slots = None if self.adapter_slots is None else split.own(self.adapter_slots)
        return Tokens((self.live - split.first).clip(0, split.run), slots)

    def gather(self, x: jax.Array, norm: "AnyNorm | None") -> tuple[jax.Array, "AnyNorm | None"]:
        """The hidden states of all, and the norm if it is still to be applied."""
        # A matmul's own norm has other bits than the one that a step with split tokens needs.
        if self.split or (is_invariant.value and lax.axis_size(MODEL) > 1):
            return self.split.gather(x if norm is None else norm(x)), None
        return x, norm


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, size: int, eps: float, offset: float = 0.0) -> None:
        self.scale = weights.param(f"{name}.weight", Axis(size))
        self.eps = eps
        self.offset = offset

    @classmethod
    def of(cls, weights: Weights, name: str, model: ModelConfig, size: int | None = None) -> "RMSNorm":
        return cls(weights, name, size or model.hidden_size, model.norm_eps, model.norm_offset)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.operands(x)

    @property
    def operands(self) -> Norm:
        return Norm(self.scale[...] + self.offset if self.offset else self.scale[...], self.eps)


class LayerNorm(nnx.Module):
    """With `heads`, each has weights of its own."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        size: int,
        eps: float,
        bias: bool = True,
        offset: float = 0.0,
        heads: Axis | None = None,
    ) -> None:
        axes = (heads, Axis(size)) if heads else (Axis(size),)
        self.scale = weights.param(f"{name}.weight", *axes)
        self.bias = weights.param(f"{name}.bias", *axes) if bias else None
        self.eps, self.offset = eps, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = normalize(wide - sum_lines(wide) / x.shape[-1], self.eps) * (self.scale[...] + self.offset)
        return (normed if self.bias is None else normed + self.bias[...]).astype(x.dtype)


AnyNorm = RMSNorm | LayerNorm


def load_norm(
    weights: Weights, name: str, model: ModelConfig, size: int | None = None, heads: Axis | None = None
) -> AnyNorm:
    """Of the kind that the model's blocks have."""
    if model.norm == "rms":
        return RMSNorm.of(weights, name, model, size)
    has_bias = model.norm == "layer"
    return LayerNorm(
        weights, name, size or model.hidden_size, model.norm_eps, has_bias, model.norm_offset, heads
    )


def widened(matrix: Matrix, outputs: int, inputs: int, backend: Backend, dtype: Any) -> jax.Array:
    """[outputs, inputs]. It is a copy, so this is for small matrices, whose inputs aren't split."""
    packed, scales, gains, order = matrix
    if not isinstance(packed, Nibbles):
        return unpack(packed, outputs=outputs, backend=backend, scales=scales, dtype=dtype)
    weight = widen(packed, outputs, inputs, backend) * (1 if gains is None else gains[:, None])
    return (weight if order is None else weight[:, jnp.argsort(order)]).astype(dtype)


class Linear(nnx.Module):
    """One or more projections of the same input, as one matmul."""

    def __init__(
        self,
        weights: Weights,
        outputs: dict[str, Axis],
        inputs: Axis,
        bias: bool = False,
        adaptable: bool = True,
    ) -> None:
        tensors = {f"{name}.weight": (axis, inputs) for name, axis in outputs.items()}
        self.matrix = nnx.data(weights.matrix(tensors))
        biases = {f"{name}.bias": (axis,) for name, axis in outputs.items()}
        self.bias = nnx.Param(weights.vector(biases)) if bias else None
        self.adapters = (
            LowRank.of(weights, outputs, inputs) if adaptable and weights.in_blocks(tensors) else None
        )
        self.outputs, self.inputs = weights.shard_shape(tensors)
        self.partial = inputs.split and weights.shards > 1
        self.narrows = weights.narrows_inputs(tensors)
        self.backend, self.may_round = weights.backend, weights.dtype != jnp.float32 and not self.narrows

    def __call__(
        self,
        x: jax.Array,
        live: jax.Array,
        adapter_slots: jax.Array | None = None,
        split: TokenSplit = WHOLE,
        *,
        dtype: Any = None,
        norm: AnyNorm | None = None,
        gate: str | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """The matmul takes `norm`, `gate` and `residual` along, unless another step comes in between."""
        if self.adapters is not None and adapter_slots is not None:
            y = self.own_share(x if norm is None else norm(x), live, adapter_slots, dtype)
        elif self.partial or self.narrows or self.bias is not None or self.matrix.gains is not None:
            y = self._multiply(x, live, dtype, norm)
        else:
            return self._multiply(x, live, dtype, norm, gate=gate, residual=residual)
        if self.partial:
            y = split.sum(y)
        return finish(y if self.bias is None else (y + self.bias[...]).astype(y.dtype), gate, residual)

    def own_share(
        self, x: jax.Array, live: jax.Array, adapter_slots: jax.Array | None = None, dtype: Any = None
    ) -> jax.Array:
        """Before the sum over shards, and without the bias."""
        y = self._multiply(x, live, dtype)
        return (
            y
            if self.adapters is None or adapter_slots is None
            else y + self.adapters(x, adapter_slots).astype(y.dtype)
        )

    def _multiply(
        self, x: jax.Array, live: jax.Array, dtype: Any, norm: AnyNorm | None = None, **after: Any
    ) -> jax.Array:
        packed, scales, gains, order = self.matrix
        if isinstance(norm, LayerNorm):  # The kernels take only an RMSNorm along.
            x, norm = norm(x), None
        if order is not None:
            x, norm = x if norm is None else norm(x), None
            x = (join_shards(x) if self.partial else x)[:, order]
        dtype = dtype or x.dtype
        if self.narrows:
            (x, gains), norm = quantize(x if norm is None else norm(x), packed.dtype), None
        y = matmul(
            x,
            packed,
            live,
            outputs=self.outputs,
            backend=self.backend,
            scales=scales,
            out_dtype=dtype,
            norm=None if norm is None else norm.operands,
            may_round=self.may_round,
            **after,
        )
        return y if gains is None else (y * gains).astype(y.dtype)


def by_head(lines: jax.Array, heads: int, sections: tuple[int, ...], backwards: bool = False) -> jax.Array:
    """[lines, heads, width], from lines that have each section of all heads apart."""
    parts = jnp.split(lines, np.cumsum(sections[:-1], dtype=int) * heads, axis=1)[:: -1 if backwards else 1]
    return jnp.concatenate([part.reshape(len(lines), heads, -1) for part in parts], axis=2)


def vocabulary_axis(size: int) -> Axis:
    return Axis(size, split=True, multiple=TOKEN_GROUP)


def shape_logits(logits: jax.Array, gain: float, cap: float | None) -> jax.Array:
    logits = logits if gain == 1 else logits * gain
    return jnp.tanh(logits / cap) * cap if cap else logits


class Vocabulary(nnx.Module):
    """A row for each token: an embedding table, an output head, or both at once."""

    def __init__(self, weights: Weights, name: str, size: int, hidden_size: int) -> None:
        self.table = Linear(weights, {name: vocabulary_axis(size)}, Axis(hidden_size))
        self.size = size

    def local_rows(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's row in this shard, and whether it really is here."""
        local = tokens - lax.axis_index(MODEL) * self.table.outputs
        held = (local >= 0) & (local < self.table.outputs)
        return jnp.where(held, local, 0), held[:, None]

    def embed(
        self,
        tokens: jax.Array,
        dtype: Any,
        adapters: LowRank | None = None,
        adapter_slots: jax.Array | None = None,
        split: TokenSplit = WHOLE,
    ) -> jax.Array:
        local, held = self.local_rows(tokens)
        matrix, take = self.table.matrix, partial(take_rows, ids=local, backend=self.table.backend)
        rows = (take(matrix.packed) * (1 if matrix.scales is None else take(matrix.scales))).astype(dtype)
        if adapters is not None and adapter_slots is not None:
            rows += adapters.look_up(local, adapter_slots).astype(dtype)
        return split.sum(jnp.where(held, rows, 0))

    def logits(
        self,
        x: jax.Array,
        norm: AnyNorm | None,
        live: jax.Array,
        adapters: LowRank | None = None,
        adapter_slots: jax.Array | None = None,
        gain: float = 1.0,
        cap: float | None = None,
    ) -> jax.Array:
        """Of this shard's tokens. Those past the vocabulary's end have -inf."""
        own = self.table(x, live, dtype=jnp.float32, norm=norm)
        if adapters is not None and adapter_slots is not None:
            own += adapters(x if norm is None else norm(x), adapter_slots)
        own = shape_logits(own, gain, cap)
        if own.shape[1] * lax.axis_size(MODEL) == self.size:
            return own
        return jnp.where(jnp.arange(own.shape[1]) < self.size - first_token(own), own, -jnp.inf)


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, name: str, hidden_size: int, config: MlpConfig) -> None:
        hidden, inner = Axis(hidden_size), weights.inner_axis(config.size)
        *first, last = (f"{name}.{projection}" for projection in config.projections)
        outputs = fused(inner, inner) if config.gated and len(first) == 1 else inner
        self.up = Linear(weights, dict.fromkeys(first, outputs), hidden, config.bias)
        self.down = Linear(weights, {last: hidden}, inner, config.bias)
        self.config = config

    def __call__(
        self, x: jax.Array, tokens: Tokens, norm: AnyNorm | None, residual: jax.Array | None
    ) -> jax.Array:
        return self.down(self._inner(tokens, *tokens.gather(x, norm)), *tokens, residual=residual)

    def own_share(self, x: jax.Array, tokens: Tokens) -> jax.Array:
        """Of all tokens, before the sum over shards."""
        return self.down.own_share(self._inner(tokens, x, None), tokens.live, tokens.adapter_slots)

    def _inner(self, tokens: Tokens, x: jax.Array, norm: AnyNorm | None) -> jax.Array:
        if self.config.gated and not self.config.gating:
            return self.up(x, *tokens, norm=norm, gate=self.config.activation)
        return activate(self.up(x, *tokens, norm=norm), self.config)


def activate(y: jax.Array, config: MlpConfig) -> jax.Array:
    """What comes between an MLP's matmuls."""
    if config.gating:
        return _gate(y.astype(jnp.float32), config.gating).astype(y.dtype)
    return finish(y, gate=config.activation) if config.gated else ACTIVATIONS[config.activation](y)


def _gate(y: jax.Array, gating: Gating) -> jax.Array:
    gates, values = jnp.split(y, 2, axis=1)
    if isinstance(gating, Clamped):
        gates, values = jnp.minimum(gates, gating.limit), values.clip(-gating.limit, gating.limit)
        return gates * jax.nn.sigmoid(gating.slope * gates) * (values + gating.shift)
    values = gating.value_limit * jnp.tanh(values / gating.value_limit) if gating.value_limit else values
    return gating.gate_limit * jnp.tanh(gates / gating.gate_limit) * jax.nn.sigmoid(gates) * values
