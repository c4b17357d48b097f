"""The page format of the plain and Pallas forms of attention.

For each head and position, a page holds an *entry* of two parts side by side: a key and a value, or a latent
and a RoPE key, or one vector and nothing. They share an axis because a TPU would copy a pool of width 64 on
every call.

An 8-bit page also holds a scale for each part, which maps its largest number to the largest of the dtype.
Positions are the last axis of the scales, as they are of the scores that the scales multiply.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from podline.kernels.eight_bits import quantize

SCALED_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")
DTYPES = ("float32", "bfloat16", *SCALED_DTYPES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledPages[Leaf]:
    """8-bit pages. Their bits are held as int8: to index a float8 array, XLA on a CPU widens all of it."""

    entries: Leaf  # [..., kv_heads, page_size, width]
    scales: Leaf  # [..., kv_heads, 2, page_size]
    dtype: np.dtype = field(metadata={"static": True})  # of the numbers that `entries` stand for


# One page is described without the leading axis of pages that a layer's pool has.
PageShape = jax.ShapeDtypeStruct | ScaledPages[jax.ShapeDtypeStruct]
Pages = jax.Array | ScaledPages[jax.Array]


def is_scaled(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).name in SCALED_DTYPES


def page_shape(kv_heads: int, page_size: int, width: int, dtype: DTypeLike) -> PageShape:
    if jnp.dtype(dtype).name not in DTYPES:
        raise ValueError(f"Pages must be one of {', '.join(DTYPES)}, not {jnp.dtype(dtype).name}")
    entries = jax.ShapeDtypeStruct((kv_heads, page_size, width), dtype)
    if not is_scaled(dtype):
        return entries
    scales = jax.ShapeDtypeStruct((kv_heads, 2, page_size), jnp.float32)
    return ScaledPages(entries.update(dtype=jnp.int8), scales, entries.dtype)


def unpack[Leaf](pages: Leaf | ScaledPages[Leaf]) -> tuple[Leaf, Leaf | None]:
    """The entries, and the scales if there are any."""
    return (pages.entries, pages.scales) if isinstance(pages, ScaledPages) else (pages, None)


def folds_of(pages: Pages, head_dim: int) -> tuple[int, int]:
    """How many heads of this size the pages hold, and how many of their own heads each one takes."""
    _, narrow_heads, _, width = unpack(pages)[0].shape
    folds = 2 * head_dim // width
    return narrow_heads // folds, folds


def encode(first: jax.Array, second: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """Entries [..., width] for pages of `dtype`, and with 8 bits their scales [..., 2]."""
    if not is_scaled(dtype):
        return jnp.concatenate([first, second], axis=-1).astype(dtype), None
    parts, scales = zip(*(quantize(part, dtype) for part in (first, second) if part.size), strict=True)
    entries = jnp.concatenate([part.view(jnp.int8) for part in parts], axis=-1)
    return entries, jnp.concatenate([scales[0], scales[-1]], axis=-1)
