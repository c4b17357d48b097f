"""The layers of ModernBERT: norms before attention and MLP, RoPE, a gated MLP, and local attention."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.attention import rotate_and_attend
from podline.kernels.attention.pages import Pages
from podline.runner.loading.weights import Axis, Weights, fused
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import Linear, Tokens, Vocabulary, load_norm
from podline.runner.models.mixer import Context, Mixed


class ModernBertEmbedding(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig) -> None:
        name = f"{model.prefix}.embeddings"
        self.vocabulary = Vocabulary(weights, f"{name}.tok_embeddings", model.vocab_size, model.hidden_size)
        self.norm = load_norm(weights, f"{name}.norm", model)

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array, positions: jax.Array, tokens: Tokens, dtype: jnp.dtype) -> jax.Array:
        return self.norm(self.vocabulary.embed(ids, jnp.float32, split=tokens.split)).astype(dtype)


class ModernBertBlock(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, layer: int) -> None:
        name, config, mlp = f"{model.block_prefix}.{layer}", model.attentions[layer], model.blocks[layer].mlp
        hidden, heads = Axis(model.hidden_size), Axis(config.heads, config.head_dim, split=True)
        inner = weights.inner_axis(mlp.size)
        # The embedding's norm serves the first block.
        self.before_attention = load_norm(weights, f"{name}.attn_norm", model) if layer else None
        self.qkv = Linear(weights, {f"{name}.attn.Wqkv": fused(heads, heads, heads)}, hidden, config.qkv_bias)
        self.output = Linear(weights, {f"{name}.attn.Wo": hidden}, heads, config.output_bias)
        self.before_mlp = load_norm(weights, f"{name}.mlp_norm", model)
        self.gate_up = Linear(weights, {f"{name}.mlp.Wi": fused(inner, inner)}, hidden, mlp.bias)
        self.down = Linear(weights, {f"{name}.mlp.Wo": hidden}, inner, mlp.bias)
        self.config, self.backend = config, weights.backend

    @jax.jit  # Blocks that are alike then share one trace.
    def __call__(self, x: jax.Array, pages: Pages, context: Context, own_input: None) -> Mixed:
        tokens, gather = context.tokens, context.tokens.split.gather
        with jax.named_scope("attention"):
            normed = x if self.before_attention is None else self.before_attention(x)
            mixed, pages = self._attend(self.qkv(gather(normed), *tokens), pages, context)
            x = self.output(mixed.reshape(len(mixed), -1), *tokens, residual=x)
        with jax.named_scope("mlp"):
            gates, values = jnp.split(self.gate_up(gather(self.before_mlp(x)), *tokens), 2, axis=1)
            return Mixed(
                self.down(jax.nn.gelu(gates, approximate=False) * values, *tokens, residual=x), pages
            )

    def _attend(self, projected: jax.Array, pages: Pages, context: Context) -> tuple[jax.Array, Pages]:
        heads, radius = projected.reshape(len(projected), -1, self.config.head_dim), self.config.radius
        assert context.ahead is not None
        return rotate_and_attend(
            heads,
            context.rotation.waves,
            pages,
            context.rows,
            heads=heads.shape[1] // 3,
            backend=self.backend,
            scale=self.config.scale,
            window=None if radius is None else radius + 1,
            ahead=context.ahead.clip(max=radius),
        )
