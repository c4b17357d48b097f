"""The layers that all families share. Each is written for one device's shard of its weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from podline.kernels.attention import attend
from podline.kernels.matmul import matmul, take_rows
from podline.kernels.rows import Rows
from podline.runner.models.config import ModelConfig
from podline.runner.sharding import MODEL, join_shards, sum_shards
from podline.runner.weights import Axis, Weights


class Rotation(NamedTuple):
    cos: jax.Array  # [tokens, 1, head_dim / 2]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, config: ModelConfig) -> "Rotation":
        angles = positions.astype(jnp.float32)[:, None, None] * config.rope.frequencies(config.head_dim)
        return cls(jnp.cos(angles) * config.rope.amplitude, jnp.sin(angles) * config.rope.amplitude)

    def apply(self, heads: jax.Array) -> jax.Array:
        first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(heads.dtype)


class Context(NamedTuple):
    """What every layer of a step needs to know about its tokens."""

    rows: Rows
    rotation: Rotation
    live: jax.Array  # [1]: the tokens after this many are padding


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self.scale = nnx.Param(weights.vector({f"{name}.weight": (Axis(size),)}))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.scale[...]).astype(x.dtype)


class Linear(nnx.Module):
    """One or more projections of the same input, as one matmul."""

    def __init__(self, weights: Weights, outputs: dict[str, Axis], inputs: Axis, bias: bool = False) -> None:
        tensors = {f"{name}.weight": (axis, inputs) for name, axis in outputs.items()}
        self.weight = nnx.Param(weights.matrix(tensors))
        biases = {f"{name}.bias": (axis,) for name, axis in outputs.items()}
        self.bias = nnx.Param(weights.vector(biases)) if bias else None
        self.outputs, self.inputs = weights.shard_shape(tensors)
        self.partial = inputs.split
        self.backend = weights.backend

    def __call__(self, x: jax.Array, live: jax.Array, dtype: Any = None) -> jax.Array:
        y = matmul(x, self.weight[...], live, outputs=self.outputs, backend=self.backend, out_dtype=dtype)
        if self.partial:
            y = sum_shards(y)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


class Vocabulary(nnx.Module):
    """A row for each token: an embedding table, an output head, or both at once."""

    def __init__(self, weights: Weights, name: str, size: int, hidden_size: int) -> None:
        self.table = Linear(weights, {name: Axis(size, split=True)}, Axis(hidden_size))
        self.size = size

    def embed(self, tokens: jax.Array, dtype: Any) -> jax.Array:
        table = self.table
        local = tokens - lax.axis_index(MODEL) * table.outputs
        held = (local >= 0) & (local < table.outputs)
        rows = take_rows(table.weight[...], jnp.where(held, local, 0), backend=table.backend)
        return sum_shards(jnp.where(held[:, None], rows, 0).astype(dtype))

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        return join_shards(self.table(hidden, live, jnp.float32))[:, : self.size]


class Attention(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig, inputs: int | None = None) -> None:
        heads = Axis(config.heads, config.head_dim, split=True)
        kv_heads = Axis(config.kv_heads, config.head_dim, split=True)
        projections = {f"{name}.q_proj": heads, f"{name}.k_proj": kv_heads, f"{name}.v_proj": kv_heads}
        self.qkv = Linear(weights, projections, Axis(inputs or config.hidden_size), config.qkv_bias)
        self.output = Linear(weights, {f"{name}.o_proj": Axis(config.hidden_size)}, heads, config.output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(weights, f"{name}.{norm}", config.head_dim, config.norm_eps) if config.qk_norm else None
            for norm in ("q_norm", "k_norm")
        )
        self.heads = config.heads // weights.shards
        self.head_dim = config.head_dim
        self.backend = weights.backend

    def __call__(self, x: jax.Array, pages: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        projected = self.qkv(x, context.live).reshape(len(x), -1, self.head_dim)
        queries = projected[:, : self.heads]
        keys, values = jnp.split(projected[:, self.heads :], 2, axis=1)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries, keys = context.rotation.apply(queries), context.rotation.apply(keys)
        mixed, pages = attend(
            queries, keys, values, pages, context.rows, scale=self.head_dim**-0.5, backend=self.backend
        )
        return self.output(mixed.reshape(len(x), -1), context.live), pages


class GatedMLP(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        hidden, inner = Axis(config.hidden_size), Axis(config.mlp_size, split=True)
        projections = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = Linear(weights, projections, hidden, config.mlp_bias)
        self.down = Linear(weights, {f"{name}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(x, live), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up, live)
