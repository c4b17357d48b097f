"""The image encoders of Qwen2.5-VL and Qwen3-VL: two-axis RoPE, and an MLP over merged patches."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.fusion import rotate
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.layers import LayerNorm, Linear, RMSNorm
from podline.runner.vision.config import Qwen3Vision, Qwen25Vision, QwenVision
from podline.runner.vision.layers import ImageEncoder, PatchEmbedding, VisionBlock, angles_of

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


def _norm(weights: Weights, name: str, size: int, config: QwenVision) -> RMSNorm | LayerNorm:
    return (RMSNorm if isinstance(config, Qwen25Vision) else LayerNorm)(weights, name, size, _NORM_EPS)


class QwenBlock(VisionBlock):
    def __init__(self, weights: Weights, name: str, config: QwenVision) -> None:
        super().__init__(weights, config)
        hidden, heads, inner = Axis(config.hidden_size), self.heads, Axis(config.mlp_size, split=True)
        self.attention_norm = _norm(weights, f"{name}.norm1", config.hidden_size, config)
        thirds = (_Third(heads.units, heads.width, heads.split, index=index) for index in range(3))
        self.q, self.k, self.v = (
            Linear(weights, {f"{name}.attn.qkv": rows}, hidden, True) for rows in thirds
        )
        self.output = Linear(weights, {f"{name}.attn.proj": hidden}, heads, True)
        self.mlp_norm = _norm(weights, f"{name}.norm2", config.hidden_size, config)
        self.is_gated = isinstance(config, Qwen25Vision)
        *first, last = (
            ("gate_proj", "up_proj", "down_proj") if self.is_gated else ("linear_fc1", "linear_fc2")
        )
        self.up = Linear(weights, {f"{name}.mlp.{each}": inner for each in first}, hidden, True)
        self.down = Linear(weights, {f"{name}.mlp.{last}": hidden}, inner, True)
        self.rope_theta = config.rope_theta

    def keys_and_values(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        x = self.attention_norm(x)
        return jnp.concatenate([self._rotate(self.k(x, live), coordinates), self.v(x, live)], axis=-1)

    def queries(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        return self._rotate(self.q(self.attention_norm(x), live), coordinates)

    def finish(self, live: jax.Array, x: jax.Array, mixed: jax.Array) -> jax.Array:
        x += self.output(mixed, live)
        inner = self.up(self.mlp_norm(x), live, gate="silu" if self.is_gated else None)
        return x + self.down(inner if self.is_gated else jax.nn.gelu(inner, approximate=True), live)

    def _rotate(self, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        angles = angles_of(coordinates, self.head_dim, self.rope_theta).reshape(len(x), 1, -1)
        return rotate(x.reshape(len(x), -1, self.head_dim), jnp.cos(angles), jnp.sin(angles)).reshape(x.shape)


class Merger(nnx.Module):
    """Its norm is over each patch, or with `whole` over all of a token's."""

    def __init__(
        self, weights: Weights, name: str, config: QwenVision, text_size: int, whole: bool = False
    ) -> None:
        is_older = isinstance(config, Qwen25Vision)
        parts = ("ln_q", "mlp.0", "mlp.2") if is_older else ("norm", "linear_fc1", "linear_fc2")
        norm, up, down = (f"{name}.{part}" for part in parts)
        self.group, merged = config.patches_per_token, config.patches_per_token * config.hidden_size
        self.normed_size, inner = merged if whole else config.hidden_size, Axis(merged, split=True)
        self.norm = _norm(weights, norm, self.normed_size, config)
        self.up = Linear(weights, {up: inner}, Axis(merged), True)
        self.down = Linear(weights, {down: Axis(text_size)}, inner, True)

    def __call__(self, live: jax.Array, x: jax.Array) -> jax.Array:
        merged = self.norm(x.reshape(-1, self.normed_size)).reshape(len(x) // self.group, -1)
        inner = self.up(merged, live // self.group)
        return self.down(jax.nn.gelu(inner, approximate=False), live // self.group)


class QwenEncoder(ImageEncoder):
    def __init__(self, weights: Weights, name: str, config: QwenVision, text_size: int, bias: bool) -> None:
        super().__init__(config, text_size)
        self.patches = PatchEmbedding(weights, f"{name}.patch_embed.proj", config, bias)
        self.blocks = nnx.List(
            [QwenBlock(weights, f"{name}.blocks.{layer}", config) for layer in range(config.layers)]
        )
        self.merger = Merger(weights, f"{name}.merger", config, text_size)

    def connect(self, live: jax.Array, x: jax.Array) -> jax.Array:
        return self.merger(live, x)


class Qwen25Encoder(QwenEncoder):
    def __init__(self, weights: Weights, config: Qwen25Vision, text_size: int) -> None:
        super().__init__(weights, "visual", config, text_size, bias=False)
        self.full_layers = config.full_layers

    def embed(self, live: jax.Array, pixels: jax.Array, coordinates: jax.Array, last: jax.Array) -> jax.Array:
        return self.patches(pixels)


class Qwen3Encoder(QwenEncoder):
    def __init__(self, weights: Weights, config: Qwen3Vision, text_size: int) -> None:
        super().__init__(weights, name := "model.visual", config, text_size, bias=True)
        self.side, self.deep_layers = config.table_side, config.deep_layers
        table = Axis(self.side**2), Axis(config.hidden_size)
        self.positions = weights.param(f"{name}.pos_embed.weight", *table)
        names = (f"{name}.deepstack_merger_list.{index}" for index in range(config.deep_features))
        self.deep_mergers = nnx.List([Merger(weights, each, config, text_size, whole=True) for each in names])

    def embed(self, live: jax.Array, pixels: jax.Array, coordinates: jax.Array, last: jax.Array) -> jax.Array:
        """The table's corners lie on the image's, and a patch mixes the four entries around it."""
        places = coordinates * (self.side - 1) / jnp.maximum(last, 1)
        taps = places.astype(jnp.int32)[..., None] + jnp.arange(2)
        rows, columns = jnp.unstack(taps.clip(max=self.side - 1), axis=1)
        down, across = jnp.unstack(1 - abs(places[..., None] - taps), axis=1)
        around = self.positions[...][rows[:, :, None] * self.side + columns[:, None, :]]
        shares = down[:, :, None] * across[:, None, :]
        return self.patches(pixels) + jnp.sum(around * shares[..., None], (1, 2))

    def deep_connector(self, layer: int) -> Merger | None:
        return self.deep_mergers[self.deep_layers.index(layer)] if layer in self.deep_layers else None
