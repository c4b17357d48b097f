"""What the image encoders share.

They work through an image a block of patches at a time. So no matrix of scores is ever whole, scratch
space grows only in step with the image, and the blocks that a bucket has to spare cost no time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from podline.runner.loading.weights import Axis, Weights
from podline.runner.vision.config import VisionConfig
from podline.runner.vision.patches import Patches, block_size

_UNSEEN = -1e30  # Finite, so that a patch that sees nothing in a block of keys gets no NaN.


class Filled(NamedTuple):
    """How much of a bucket is filled."""

    patches: Any  # [1]
    blocks: Any  # [1]: the most of any rank, so that all devices run the same number of collectives


def by_block(
    step: Callable[..., jax.Array], filled: Filled, size: int, inputs: Any, results: jax.Array | None = None
) -> jax.Array:
    """Writes `step(live, *blocks of inputs)` into `results`, or without them over the first input."""
    rest = inputs[1:] if results is None else inputs

    def one(index: jax.Array, whole: jax.Array) -> jax.Array:
        sources = (whole, *rest) if results is None else rest
        blocks = (lax.dynamic_slice_in_dim(source, index * size, size) for source in sources)
        block = step((filled.patches - index * size).clip(0, size), *blocks)
        return lax.dynamic_update_slice_in_dim(whole, block.astype(whole.dtype), index * len(block), 0)

    return lax.fori_loop(0, filled.blocks[0], one, inputs[0] if results is None else results)


def attend(
    queries: jax.Array,
    keys_and_values: jax.Array,
    spans: jax.Array,
    bias: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """A block of queries, [patches, heads, head_dim], each over its own span of all patches' keys.

    `keys_and_values` is [all patches, 2 * heads * head_dim]. Only blocks that a span touches are read.
    `bias` gives what is added to the scores, [heads, patches, keys], for the keys at some places.
    """
    size = len(queries) // 2
    exact = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    options: dict[str, Any] = {"precision": exact, "preferred_element_type": jnp.float32}
    firsts, ends = spans[:, :1], spans[:, 1:]

    def add_keys(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, mixed = carry
        block = lax.dynamic_slice_in_dim(keys_and_values, index * size, size)
        keys, values = (half.reshape(size, *queries.shape[1:]) for half in jnp.split(block, 2, axis=-1))
        places = index * size + jnp.arange(size)
        scores = jnp.einsum("qhd,khd->hqk", queries, keys, **options) * queries.shape[-1] ** -0.5
        scores = scores if bias is None else scores + bias(places)
        scores = jnp.where((places >= firsts) & (places < ends), scores, _UNSEEN)
        higher = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        shares, fading = jnp.exp(scores - higher), jnp.exp(peak - higher)
        more = jnp.einsum("hqk,khd->hqd", shares.astype(values.dtype), values, **options)
        return higher, total * fading + shares.sum(axis=-1, keepdims=True), mixed * fading + more

    mixed = jnp.zeros(queries.swapaxes(0, 1).shape, jnp.float32)
    start = jnp.full_like(mixed[..., :1], _UNSEEN), jnp.zeros_like(mixed[..., :1]), mixed
    _, total, mixed = lax.fori_loop(firsts[0, 0] // size, -(-ends.max() // size), add_keys, start)
    return (mixed / jnp.maximum(total, 1)).swapaxes(0, 1).astype(queries.dtype)


def angles_of(coordinates: jax.Array, head_dim: int, theta: float) -> jax.Array:
    """[patches, 2, head_dim / 4]: half of a head's waves turn with each of a patch's coordinates."""
    waves = head_dim // 4
    return coordinates[..., None] * (theta ** (-np.arange(waves) / waves)).astype(np.float32)


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, which is a matmul."""

    def __init__(self, weights: Weights, name: str, config: VisionConfig, bias: bool) -> None:
        hidden = Axis(config.hidden_size)
        self.kernel = weights.param(f"{name}.weight", hidden, *map(Axis, config.patch_shape))
        self.bias = weights.param(f"{name}.bias", hidden) if bias else None

    def __call__(self, pixels: jax.Array) -> jax.Array:
        kernel = self.kernel[...].reshape(-1, pixels.shape[1])
        embedded = jnp.einsum("pi,oi->po", pixels.astype(jnp.float32), kernel, precision="highest")
        return embedded if self.bias is None else embedded + self.bias[...]


class VisionBlock(nnx.Module):
    """A pre-norm transformer layer. A family gives its parts, each for one block of patches."""

    def __init__(self, weights: Weights, config: VisionConfig) -> None:
        # With fewer heads than shards, every shard has them all.
        self.heads = Axis(config.heads, config.head_dim, split=config.heads >= weights.shards)
        self.width, self.head_dim = self.heads.shard_size(weights.shards), config.head_dim
        self.size = block_size(config)

    def keys_and_values(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        raise NotImplementedError

    def queries(self, live: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
        raise NotImplementedError

    def finish(self, live: jax.Array, x: jax.Array, mixed: jax.Array) -> jax.Array:
        """Adds the attention's output, and then the MLP's."""
        raise NotImplementedError

    @jax.jit  # All layers then share one trace.
    def __call__(
        self, x: jax.Array, room: jax.Array, coordinates: jax.Array, spans: jax.Array, filled: Filled
    ) -> tuple[jax.Array, jax.Array]:
        """`room` is for the keys and values. It is handed on so that it needn't be cleared again."""
        room = by_block(self.keys_and_values, filled, self.size, (x, coordinates), room)

        def update(live: jax.Array, x: jax.Array, coordinates: jax.Array, spans: jax.Array) -> jax.Array:
            queries = self.queries(live, x, coordinates).reshape(len(x), -1, self.head_dim)
            return self.finish(live, x, attend(queries, room, spans).reshape(len(x), -1))

        return by_block(update, filled, self.size, (x, coordinates, spans)), room


class ImageEncoder(nnx.Module):
    """From patches to the text model's embeddings. A family gives its layers and both ends."""

    blocks: nnx.List
    full_layers: tuple[int, ...] = ()  # those that see the whole image

    def __init__(self, config: VisionConfig, text_size: int) -> None:
        self.config = config
        self.text_size = text_size

    def embed(self, live: jax.Array, pixels: jax.Array, coordinates: jax.Array, last: jax.Array) -> jax.Array:
        """`last` is the coordinates of the image's last patch."""
        raise NotImplementedError

    def connect(self, live: jax.Array, x: jax.Array) -> jax.Array:
        """Merges a block's patches into tokens."""
        raise NotImplementedError

    def deep_connector(self, layer: int) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
        """Like `connect`, for a layer whose output goes to the decoder too."""
        return None

    def __call__(self, patches: Patches, filled: Filled, dtype: Any) -> jax.Array:
        count, size = len(patches.pixels), block_size(self.config)
        x = jnp.zeros((count, self.config.hidden_size), dtype)
        embed = partial(self.embed, last=patches.coordinates.max(axis=0))
        x = by_block(embed, filled, size, (patches.pixels, patches.coordinates), x)
        room = jnp.zeros((count, 2 * self.blocks[0].width), dtype)
        everything = jnp.zeros_like(patches.windows).at[:, 1].set(filled.patches[0])
        tokens, deep = jnp.zeros((len(patches.tokens), self.text_size), dtype), []
        for layer, block in enumerate(self.blocks):
            spans = everything if layer in self.full_layers else patches.windows
            x, room = block(x, room, patches.coordinates, spans, filled)
            if connect := self.deep_connector(layer):
                deep.append(by_block(connect, filled, size, (x,), tokens))
        return jnp.concatenate([by_block(self.connect, filled, size, (x,), tokens), *deep], axis=1)
