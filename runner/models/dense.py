"""The dense decoder of Llama, Mistral, Qwen2 and Qwen3, or the part of it that one stage holds."""

import jax
from flax import nnx

from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import Attention, Context, GatedMLP, RMSNorm, Vocabulary
from podline.runner.weights import Weights


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        size, eps = config.hidden_size, config.norm_eps
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm", size, eps)
        self.attention = Attention(weights, f"{name}.self_attn", config)
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm", size, eps)
        self.mlp = GatedMLP(weights, f"{name}.mlp", config)

    @jax.jit  # All blocks then share one trace.
    def __call__(self, x: jax.Array, pages: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        mixed, pages = self.attention(self.attention_norm(x), pages, context)
        x += mixed
        return x + self.mlp(self.mlp_norm(x), context.live), pages


class Head(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, embedding: Vocabulary | None) -> None:
        self.norm = RMSNorm(weights, "model.norm", config.hidden_size, config.norm_eps)
        if config.tied_embeddings:
            self.vocabulary = embedding or load_embedding(weights, config)
        else:
            self.vocabulary = Vocabulary(weights, "lm_head", config.vocab_size, config.hidden_size)

    def __call__(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        return self.vocabulary.logits(self.norm(hidden), live)


def load_embedding(weights: Weights, config: ModelConfig) -> Vocabulary:
    return Vocabulary(weights, "model.embed_tokens", config.vocab_size, config.hidden_size)


class Trunk(nnx.Module):
    """A run of blocks, after the embedding if it starts at the first."""

    def __init__(self, weights: Weights, config: ModelConfig, layers: range) -> None:
        self.embedding = load_embedding(weights, config) if layers.start == 0 else None
        self.blocks = nnx.List([Block(weights, f"model.layers.{layer}", config) for layer in layers])


def load_model(weights: Weights, config: ModelConfig, layers: range) -> tuple[Trunk, Head | None]:
    trunk = Trunk(weights, config, layers)
    return trunk, Head(weights, config, trunk.embedding) if layers.stop == config.layers else None
