"""The image encoder of Gemma 4: layers like its decoder's, and the mean of each token's patches."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.fusion import ACTIVATIONS, normalize, rotate
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.layers import Linear, RMSNorm
from podline.runner.vision.config import Gemma4Vision
from podline.runner.vision.layers import ImageEncoder, PatchEmbedding, VisionBlock, angles_of


class ClippedLinear(nnx.Module):
    def __init__(self, weights: Weights, name: str, outputs: Axis, inputs: Axis, clipped: bool) -> None:
        self.linear = Linear(weights, {f"{name}.linear": outputs}, inputs)
        names = (f"{name}.{side}_{end}" for side in ("input", "output") for end in ("min", "max"))
        self.bounds = nnx.data([weights.scalar(each) for each in names] if clipped else [None] * 4)

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        y = self.linear(x.clip(*self.bounds[:2]).astype(x.dtype), live)
        return y.clip(*self.bounds[2:]).astype(x.dtype)


class GemmaBlock(VisionBlock):
    def __init__(self, weights: Weights, name: str, config: Gemma4Vision) -> None:
        super().__init__(weights, config)
        hidden, heads, inner = Axis(config.hidden_size), self.heads, Axis(config.mlp_size, split=True)

        def linear(part: str, outputs: Axis, inputs: Axis) -> ClippedLinear:
            return ClippedLinear(weights, f"{name}.{part}_proj", outputs, inputs, config.clipped)

        def norm(part: str, size: int = config.hidden_size) -> RMSNorm:
            return RMSNorm(weights, f"{name}.{part}", size, config.norm_eps)

        self.q, self.k, self.v = (linear(f"self_attn.{letter}", heads, hidden) for letter in "qkv")
        self.q_norm, self.k_norm = (norm(f"self_attn.{letter}_norm", config.head_dim) for letter in "qk")
        self.output = linear("self_attn.o", hidden, heads)
        self.gate, self.up = linear("mlp.gate", inner, hidden), linear("mlp.up", inner, hidden)
        self.down = linear("mlp.down", hidden, inner)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            norm(f"{part}_layernorm")
            for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.config = config

    def keys_and_values(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        x = self.before_attention(x)
        keys = self._rotate(self.k_norm(self._heads(self.k(x, live))), coordinates)
        values = normalize(self._heads(self.v(x, live)), self.config.norm_eps)
        return jnp.concatenate([keys, values.reshape(keys.shape)], axis=-1)

    def queries(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        queries = self.q_norm(self._heads(self.q(self.before_attention(x), live)))
        return self._rotate(queries, coordinates) * self.head_dim**0.5  # Its scores aren't scaled.

    def finish(self, live: jax.Array, x: jax.Array, mixed: jax.Array) -> jax.Array:
        x += self.after_attention(self.output(mixed, live))
        normed = self.before_mlp(x)
        inner = ACTIVATIONS["gelu_pytorch_tanh"](self.gate(normed, live)) * self.up(normed, live)
        return x + self.after_mlp(self.down(inner, live))

    def _heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, self.head_dim)

    def _rotate(self, heads: jax.Array, coordinates: jax.Array) -> jax.Array:
        """The first half of a head turns with the column, and the second with the row."""
        angles = angles_of(coordinates[:, ::-1], self.head_dim, self.config.rope_theta)[:, None]
        halves = heads.reshape(*heads.shape[:2], 2, -1)
        return rotate(halves, jnp.cos(angles), jnp.sin(angles)).reshape(len(heads), -1)


class Gemma4Encoder(ImageEncoder):
    def __init__(self, weights: Weights, config: Gemma4Vision, text_size: int) -> None:
        super().__init__(config, text_size)
        name, hidden = "model.vision_tower", Axis(config.hidden_size)
        self.patches = PatchEmbedding(weights, f"{name}.patch_embedder.input_proj", config, bias=False)
        table = Axis(2), Axis(config.table_size), hidden
        self.positions = weights.param(f"{name}.patch_embedder.position_embedding_table", *table)
        self.blocks = nnx.List(
            [GemmaBlock(weights, f"{name}.encoder.layers.{layer}", config) for layer in range(config.layers)]
        )
        self.mean, self.scale = (
            weights.param(f"{name}.std_{part}", hidden) if config.standardized else None
            for part in ("bias", "scale")
        )
        self.projection = Linear(
            weights, {"model.embed_vision.embedding_projection": Axis(text_size)}, hidden
        )
        self.eps = config.norm_eps

    def embed(self, live: jax.Array, pixels: jax.Array, coordinates: jax.Array, last: jax.Array) -> jax.Array:
        embedded, table = self.patches(2 * pixels.astype(jnp.float32) - 1), self.positions[...]
        return embedded + table[0, coordinates[:, 1]] + table[1, coordinates[:, 0]]

    def connect(self, live: jax.Array, x: jax.Array) -> jax.Array:
        group, size = self.config.patches_per_token, x.shape[1]
        pooled = x.astype(jnp.float32).reshape(-1, group, size).mean(axis=1) * size**0.5
        if self.mean is not None and self.scale is not None:
            pooled = (pooled - self.mean[...]) * self.scale[...]
        return self.projection(normalize(pooled, self.eps).astype(x.dtype), live // group)
