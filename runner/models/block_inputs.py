"""Gemma 4's per-layer embeddings: a small input of its own for each block, made from the token."""

import jax
from flax import nnx

from podline.kernels.fusion import ACTIVATIONS
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import Linear, RMSNorm, Tokens, Vocabulary
from podline.runner.sharding import join_shards


class BlockInputs(nnx.Module):
    """On the first stage, for all blocks. Those of later stages travel with the hidden states."""

    def __init__(self, weights: Weights, model: ModelConfig) -> None:
        name, size = model.prefix, model.block_input_size
        self.table = Vocabulary(
            weights, f"{name}.embed_tokens_per_layer", model.vocab_size, model.layers * size
        )
        outputs = {f"{name}.per_layer_model_projection": Axis(model.layers * size, split=True)}
        self.projection = Linear(weights, outputs, Axis(model.hidden_size))
        self.norm = RMSNorm.of(weights, f"{name}.per_layer_projection_norm", model, size)
        self.size = size

    def __call__(self, ids: jax.Array, embedded: jax.Array, live: jax.Array) -> jax.Array:
        """[tokens, layers * size]"""
        projected = join_shards(self.projection(embedded, live)) * embedded.shape[1] ** -0.5
        looked_up = self.table.embed(ids, embedded.dtype) * self.size**0.5
        normed = self.norm(projected.reshape(len(ids), -1, self.size)).reshape(projected.shape)
        return (normed + looked_up) * 0.5**0.5


class _InputMixer(nnx.Module):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, activation: str) -> None:
        hidden, inner = Axis(model.hidden_size), Axis(model.block_input_size)
        self.gate = Linear(weights, {f"{name}.per_layer_input_gate": inner}, hidden)
        self.projection = Linear(weights, {f"{name}.per_layer_projection": hidden}, inner)
        self.norm = RMSNorm.of(weights, f"{name}.post_per_layer_input_norm", model)
        self.activation = activation

    def __call__(self, x: jax.Array, block_input: jax.Array, tokens: Tokens) -> jax.Array:
        gated = ACTIVATIONS[self.activation](self.gate(x, *tokens)) * block_input
        return self.norm(self.projection(gated, *tokens))


class BlockEnding(nnx.Module):
    """After the MLP, a few families add the block's own input, and multiply by a stored number."""

    def __init__(self, weights: Weights, name: str, model: ModelConfig, activation: str) -> None:
        self.mixer = _InputMixer(weights, name, model, activation) if model.block_input_size else None
        self.gain = weights.param(f"{name}.layer_scalar", Axis(1)) if model.block_gains else None

    def __call__(self, x: jax.Array, own_input: jax.Array | None, tokens: Tokens) -> jax.Array:
        if own_input is not None:
            own_input = tokens.split.own(own_input)
            x += own_input if self.mixer is None else self.mixer(x, own_input, tokens.own)
        return x if self.gain is None else (x * self.gain[...]).astype(x.dtype)
