"""The image encoder of Idefics3 and SmolVLM: SigLIP, and one projection of merged patches."""

import jax
from flax import nnx

from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.layers import LayerNorm, Linear
from podline.runner.vision.config import Idefics3Vision
from podline.runner.vision.layers import ImageEncoder, PatchEmbedding, VisionBlock


class SiglipBlock(VisionBlock):
    def __init__(self, weights: Weights, name: str, config: Idefics3Vision) -> None:
        super().__init__(weights, config)
        hidden, heads, inner = Axis(config.hidden_size), self.heads, Axis(config.mlp_size, split=True)
        attention = f"{name}.self_attn"
        self.attention_norm = LayerNorm(weights, f"{name}.layer_norm1", config.hidden_size, config.norm_eps)
        self.q = Linear(weights, {f"{attention}.q_proj": heads}, hidden, True)
        self.kv = Linear(weights, {f"{attention}.k_proj": heads, f"{attention}.v_proj": heads}, hidden, True)
        self.output = Linear(weights, {f"{attention}.out_proj": hidden}, heads, True)
        self.mlp_norm = LayerNorm(weights, f"{name}.layer_norm2", config.hidden_size, config.norm_eps)
        self.up = Linear(weights, {f"{name}.mlp.fc1": inner}, hidden, True)
        self.down = Linear(weights, {f"{name}.mlp.fc2": hidden}, inner, True)

    def keys_and_values(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        return self.kv(self.attention_norm(x), live)

    def queries(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        return self.q(self.attention_norm(x), live)

    def finish(self, live: jax.Array, x: jax.Array, mixed: jax.Array) -> jax.Array:
        x += self.output(mixed, live)
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x), live), approximate=True), live)


class Idefics3Encoder(ImageEncoder):
    def __init__(self, weights: Weights, config: Idefics3Vision, text_size: int) -> None:
        super().__init__(config, text_size)
        name, self.side = "model.vision_model", config.tile_side
        self.patches = PatchEmbedding(weights, f"{name}.embeddings.patch_embedding", config, bias=True)
        table = Axis(self.side**2), Axis(config.hidden_size)
        self.positions = weights.param(f"{name}.embeddings.position_embedding.weight", *table)
        self.blocks = nnx.List(
            [SiglipBlock(weights, f"{name}.encoder.layers.{layer}", config) for layer in range(config.layers)]
        )
        self.norm = LayerNorm(weights, f"{name}.post_layernorm", config.hidden_size, config.norm_eps)
        merged = Axis(config.patches_per_token * config.hidden_size)
        self.projection = Linear(
            weights, {"model.connector.modality_projection.proj": Axis(text_size)}, merged
        )

    def embed(self, live: jax.Array, pixels: jax.Array, coordinates: jax.Array, last: jax.Array) -> jax.Array:
        return self.patches(pixels) + self.positions[...][coordinates[:, 0] * self.side + coordinates[:, 1]]

    def connect(self, live: jax.Array, x: jax.Array) -> jax.Array:
        group = self.config.patches_per_token
        return self.projection(self.norm(x).reshape(len(x) // group, -1), live // group)
