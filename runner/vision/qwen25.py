"""The image encoder of Qwen2.5-VL: windowed attention with two-axis RoPE, and an MLP over merged patches."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.layers import Linear, RMSNorm
from podline.runner.vision.config import Qwen25Vision
from podline.runner.vision.layers import Encoder, EncoderBlock, PatchEmbedding, heads_axis
from podline.runner.vision.patches import block_size

_NORM_EPS = 1e-6


@dataclass(frozen=True)
class _Third(Axis):
    """The queries', keys' or values' rows of a tensor that holds all three."""

    index: int = 0

    @property
    def _own(self) -> Axis:
        return Axis(self.units, self.width, self.split)

    @property
    def size(self) -> int:
        return 3 * self._own.size

    def shard_size(self, shards: int) -> int:
        return self._own.shard_size(shards)

    def shard(self, index: int, shards: int) -> slice:
        rows, first = self._own.shard(index, shards), self.index * self._own.size
        return slice(first + rows.start, first + rows.stop)


class QwenBlock(EncoderBlock):
    def __init__(self, weights: Weights, name: str, config: Qwen25Vision) -> None:
        hidden, inner = Axis(config.hidden_size), Axis(config.mlp_size, split=True)
        heads = heads_axis(weights, config)
        self.attention_norm = RMSNorm(weights, f"{name}.norm1", config.hidden_size, _NORM_EPS)
        thirds = (_Third(heads.units, heads.width, heads.split, index) for index in range(3))
        self.q, self.k, self.v = (
            Linear(weights, {f"{name}.attn.qkv": rows}, hidden, True) for rows in thirds
        )
        self.output = Linear(weights, {f"{name}.attn.proj": hidden}, heads, True)
        self.mlp_norm = RMSNorm(weights, f"{name}.norm2", config.hidden_size, _NORM_EPS)
        projections = {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}
        self.gate_up = Linear(weights, projections, hidden, True)
        self.down = Linear(weights, {f"{name}.mlp.down_proj": hidden}, inner, True)
        self.width, self.head_dim = heads.shard_size(weights.shards), config.head_dim
        self.size = block_size(config)
        self.rope_theta = config.rope_theta

    def keys_and_values(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        x = self.attention_norm(x)
        return jnp.concatenate([self._rotate(self.k(x, live), coordinates), self.v(x, live)], axis=-1)

    def queries(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        return self._rotate(self.q(self.attention_norm(x), live), coordinates)

    def finish(self, live: jax.Array, x: jax.Array, mixed: jax.Array) -> jax.Array:
        x += self.output(mixed, live)
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x), live), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up, live)

    def _rotate(self, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        """Half of a head's waves turn with the patch's row, and half with its column."""
        waves = self.head_dim // 4
        frequencies = (self.rope_theta ** (-np.arange(waves) / waves)).astype(np.float32)
        angles = (coordinates[..., None] * frequencies).reshape(len(x), 1, -1)
        first, second = jnp.split(x.reshape(len(x), -1, self.head_dim).astype(jnp.float32), 2, axis=-1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return turned.reshape(x.shape).astype(x.dtype)


class Qwen25Encoder(Encoder):
    def __init__(self, weights: Weights, config: Qwen25Vision, text_size: int) -> None:
        super().__init__(config, text_size)
        self.full_layers = config.full_layers
        self.patches = PatchEmbedding(weights, "visual.patch_embed.proj", config, bias=False)
        self.blocks = nnx.List(
            [QwenBlock(weights, f"visual.blocks.{layer}", config) for layer in range(config.layers)]
        )
        self.norm = RMSNorm(weights, "visual.merger.ln_q", config.hidden_size, _NORM_EPS)
        merged = config.patches_per_token * config.hidden_size
        inner = Axis(merged, split=True)
        self.up = Linear(weights, {"visual.merger.mlp.0": inner}, Axis(merged), True)
        self.down = Linear(weights, {"visual.merger.mlp.2": Axis(text_size)}, inner, True)

    def embed(self, live: jax.Array, pixels: jax.Array, coordinates: jax.Array) -> jax.Array:
        return self.patches(pixels)

    def connect(self, live: jax.Array, x: jax.Array) -> jax.Array:
        group = self.config.patches_per_token
        inner = self.up(self.norm(x).reshape(len(x) // group, -1), live // group)
        return self.down(jax.nn.gelu(inner, approximate=False), live // group)
