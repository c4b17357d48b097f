"""Inputs for the attention kernels, with the answers that dense attention gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.pallas import tpu as pltpu

from podline.kernels.attention.pages import ScaledPages, encode
from podline.kernels.attention.rows import Rows

SCALE = 0.11
MAX_ROWS = 8
_FLOAT8_NAN = 0x7F

# Each row is (tokens already cached, new tokens).
MIXED = [(40, 1), (0, 1), (150, 1), (0, 0), (13, 70), (31, 3), (16, 1)]

STRICT = pltpu.InterpretParams(detect_races=True, on_race="raise")


class Case(NamedTuple):
    arguments: tuple  # of `attend`, or of `attend_latent`
    result: np.ndarray
    pages: Any


def make_case(
    spans,
    tokens,
    *,
    heads=4,
    kv_heads=2,
    head_dim=64,
    rope_dim=None,
    pad_to=1,
    page_size=16,
    dtype=jnp.float32,
    page_dtype=None,
    shared_pages=0,
    cap=None,
    window=None,
    chunked=False,
    sinks=None,
    ahead=None,
):
    """Inputs on shuffled pages with NaN wherever nothing is stored, and the dense answer in float64.

    All rows have the same first `shared_pages` pages. With `rope_dim` the attention is latent, and
    the pages pad both parts of an entry to a multiple of `pad_to`.
    """
    rng = np.random.default_rng(0)
    page_dtype = page_dtype or dtype
    kv_heads, widths = (1, (head_dim, rope_dim)) if rope_dim else (kv_heads, (head_dim, head_dim))
    stored_widths = [width + -width % pad_to for width in widths]
    # The floor gives small cases the same shapes, so that they share a compiled program.
    pages_per_slot = max([160, *map(sum, spans)]) // page_size + 1
    page_tables = rng.permutation(MAX_ROWS * pages_per_slot).reshape(MAX_ROWS, pages_per_slot)
    page_tables[:, :shared_pages] = page_tables[0, :shared_pages]
    slots = rng.permutation(MAX_ROWS)
    bounds = np.cumsum([0] + [new for _, new in spans])
    lengths = [cached + new for cached, new in spans]

    def draw(count, heads):
        """Parts of differing sizes, so that no scale can stand in for another."""
        sizes = rng.uniform(0.3, 1.2, (2, count, heads, 1))
        parts = zip(sizes, widths, strict=True)
        return [(size * rng.normal(size=(count, heads, width))).astype(dtype) for size, width in parts]

    def encoded(parts):
        pairs = zip(parts, stored_widths, strict=True)
        padded = [np.pad(part, ((0, 0), (0, 0), (0, width - part.shape[2]))) for part, width in pairs]
        return [
            np.asarray(leaf)
            for leaf in jax.tree.leaves(jax.jit(encode, static_argnums=2)(*padded, page_dtype))
        ]

    def places(row, start, stop):
        positions = np.arange(start, stop)
        return page_tables[slots[row], positions // page_size], slice(None), positions % page_size

    queries, new_parts = draw(tokens, heads), draw(tokens, kv_heads)
    for array in (*queries, *new_parts):
        array[bounds[-1] :] = np.nan

    # Here the scales have their positions where the entries do.
    history = encoded(draw(page_tables.size * page_size, kv_heads))
    history = [leaf.reshape(-1, page_size, *leaf.shape[1:]).swapaxes(1, 2) for leaf in history]
    is_cached = np.zeros((*history[0].shape[:3], 1), bool)
    for row, (cached, _) in enumerate(spans):
        first_kept = max(cached - window + 1, 0) // page_size * page_size if window else 0
        is_cached[places(row, first_kept, cached)] = True
    for row, (cached, _) in enumerate(spans):
        is_cached[places(row, cached, lengths[row])] = False
    before = [
        np.where(is_cached, leaf, leaf.dtype.type(_FLOAT8_NAN if leaf.dtype == np.int8 else np.nan))
        for leaf in history
    ]
    after = [leaf.copy() for leaf in before]
    for leaf, new in zip(after, encoded(new_parts), strict=True):
        for row, (cached, _) in enumerate(spans):
            leaf[places(row, cached, lengths[row])] = new[bounds[row] : bounds[row + 1]]

    result = np.zeros(queries[0].shape)
    for row, (cached, new) in enumerate(spans):
        entries, *scales = (leaf[places(row, 0, lengths[row])] for leaf in after)
        entries = entries.view(jnp.dtype(page_dtype)).astype(np.float64)
        if scales:
            entries *= scales[0].repeat(stored_widths, axis=-1)
        entries = entries.repeat(heads // kv_heads, axis=1)
        first, second = entries[..., : widths[0]], entries[..., stored_widths[0] :][..., : widths[1]]
        for token, position in enumerate(range(cached, cached + new), bounds[row]):
            seen = slice(
                position - position % window if chunked else max(position - window + 1, 0) if window else 0,
                position + 1 + (0 if ahead is None else ahead[token]),
            )
            scores = np.einsum("hd,shd->hs", queries[0][token].astype(np.float64), first[seen])
            if rope_dim:
                scores += np.einsum("hd,shd->hs", queries[1][token].astype(np.float64), second[seen])
            scores = cap * np.tanh(SCALE * scores / cap) if cap else SCALE * scores
            weights, values = np.exp(scores), (first if rope_dim else second)[seen]
            total = weights.sum(1) + (0 if sinks is None else np.exp(sinks))
            result[token] = np.einsum("hs,shd->hd", weights, values) / total[:, None]

    empty_rows = MAX_ROWS - len(spans)
    fields = [len(spans)], np.pad(bounds, (0, empty_rows), "edge"), lengths + [0] * empty_rows, slots
    rows = Rows(*(jnp.asarray(field, jnp.int32) for field in (*fields, page_tables)))
    inputs = (*queries, *(part[:, 0] for part in new_parts)) if rope_dim else (queries[0], *new_parts)
    return Case((*inputs, _as_pages(page_dtype, *before), rows), result, _as_pages(page_dtype, *after))


def _as_pages(dtype, entries, scales=None):
    return entries if scales is None else ScaledPages(entries, scales.swapaxes(2, 3), jnp.dtype(dtype))


def assert_matches(outputs, result, pages, tolerance):
    actual, expected = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), (outputs, (result, pages)))
    np.testing.assert_allclose(actual[0], expected[0], atol=tolerance, equal_nan=False)
    jax.tree.map(np.testing.assert_array_equal, actual[1], expected[1])


def byte_count(arrays):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def abstract_pool(page, pool_bytes):
    return jax.tree.map(lambda leaf: leaf.update(shape=(pool_bytes // byte_count(page), *leaf.shape)), page)


def abstract_rows(slots=256, pages_per_slot=512):
    shapes = (1,), (slots + 1,), (slots,), (slots,), (slots, pages_per_slot)
    return Rows(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))
