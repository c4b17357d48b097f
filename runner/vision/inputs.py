"""What images add to a step's layers: embeddings on the first stage, and positions on every stage.

With M-RoPE a token has a position in time, one down and one across, and in text the three are the same.
An image's tokens share one time, and the text after it goes on from the end of its longer side. So each
position is the token's index plus a shift, and after the last image the shift never changes. The host
knows the shifts, and the device, which alone knows how many drafts were accepted, knows the indices.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from podline.runner.batching.batch import Batch, Slots
from podline.runner.batching.plan import PlacedImage
from podline.runner.config import StageConfig
from podline.runner.tensors import Extents
from podline.runner.vision.store import ImageStore


class Features(NamedTuple):
    in_image: jax.Array  # [tokens]
    values: jax.Array  # [tokens, width]: the embedding and then any deeper features, or zeros in text


class ImageInputs(NamedTuple):
    """Each part is None where a stage has no use for it. Tokens are laid out as in `Batch.tokens`."""

    cache: Any = None
    rows: Any = None  # [tokens]: the row of the cache that is the token's embedding, or -1
    shifts: Any = None  # [tokens, 3]
    ahead: Any = None  # [tokens]: how many tokens of its image follow each

    @classmethod
    def of(cls, batch: Batch, slots: Slots, config: StageConfig, store: ImageStore | None) -> "ImageInputs":
        if not config.limits.image_tokens:
            return cls()
        size, each = len(batch.tokens), config.limits.slots
        rows = np.full(size, -1, np.int32) if store else None
        shifts = np.zeros((size, 3), np.int32) if config.model.attentions[0].rope.axes else None
        ahead = np.zeros(size, np.int32) if config.model.sees_whole_images else None
        ends = [rank * size // config.dp for rank in range(config.dp)]
        for row in np.flatnonzero(batch.counts).tolist():
            rank, (slot, start, count, *_, continues) = row // each, batch.table[row].tolist()
            own, images = slice(ends[rank], ends[rank] + count), slots.requests[rank * each + slot].images
            ends[rank] += count
            if store and rows is not None and not continues:
                store.find(rows[own], start, rank, images)
            if shifts is not None:
                _shift(shifts[own], start, images)
            if ahead is not None and not continues:
                _count_ahead(ahead[own], start, images)
        return cls(store.encode() if store else None, rows, shifts, ahead)

    def features(self, batch: Batch, extents: Extents) -> Features | None:
        if self.cache is None:
            return None
        rows = self.rows[_as_planned(batch, extents)]
        return Features(rows >= 0, jnp.where(rows[:, None] >= 0, self.cache[rows], 0))

    def tokens_ahead(self, batch: Batch, extents: Extents) -> jax.Array | None:
        return None if self.ahead is None else self.ahead[_as_planned(batch, extents)]

    def positions(self, batch: Batch, extents: Extents) -> jax.Array:
        """[tokens], or with M-RoPE [tokens, 3]."""
        indices = extents.positions(len(batch.tokens))
        return indices if self.shifts is None else indices[:, None] + self.shifts[_as_planned(batch, extents)]


def _as_planned(batch: Batch, extents: Extents) -> jax.Array:
    """Where each token is in the plan, which has no drafts. A draft goes with the token before it."""
    rows, offsets = extents.locate(len(batch.tokens))
    ends = jnp.cumsum(batch.counts)
    return jnp.minimum((ends - batch.counts)[rows] + offsets, ends[rows] - 1)


def _shift(shifts: np.ndarray, start: int, images: Sequence[PlacedImage]) -> None:
    """Fills in the shifts of a prompt's tokens from `start` on."""
    for image in images:
        assert image.grid is not None
        rows, columns = image.grid
        first = int(image.places[0]) - start
        end = first + rows * columns
        shifts[max(end, 0) :] += max(rows, columns) - rows * columns
        if end > 0 and first < len(shifts):
            inside = np.arange(max(first, 0), min(end, len(shifts)))
            down, across = np.divmod(inside - first, columns)
            shifts[inside] += np.stack([0 * down, down, across], axis=1) - (inside - first)[:, None]


def _count_ahead(ahead: np.ndarray, start: int, images: Sequence[PlacedImage]) -> None:
    """For a prompt's tokens from `start` on. The scheduler ends no step within an image."""
    for image in images:
        first, end = int(image.places[0]) - start, int(image.places[-1]) + 1 - start
        inside = np.arange(max(first, 0), min(end, len(ahead)))
        ahead[inside] = min(end, len(ahead)) - 1 - inside
