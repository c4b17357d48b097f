"""The first stage's images: encodes them, and keeps their embeddings on the device until they are freed."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import zip_longest

import jax
import jax.numpy as jnp
import numpy as np

from podline.runner.batching.plan import EncoderWork, Encoding, PlacedImage
from podline.runner.config import StageConfig
from podline.runner.loading.weights import Weights
from podline.runner.programs import Flat, Programs
from podline.runner.sharding import describe
from podline.runner.tensors import activation_dtype
from podline.runner.vision.config import Gemma4Vision, Idefics3Vision, Qwen3Vision, Qwen25Vision, VisionConfig
from podline.runner.vision.gemma4 import Gemma4Encoder
from podline.runner.vision.idefics3 import Idefics3Encoder
from podline.runner.vision.layers import Filled, ImageEncoder
from podline.runner.vision.patches import Patches, block_size, bucket_sizes, cut
from podline.runner.vision.qwen import Qwen3Encoder, Qwen25Encoder

_ENCODERS: dict[type[VisionConfig], Callable[..., ImageEncoder]] = {
    Idefics3Vision: Idefics3Encoder,
    Qwen25Vision: Qwen25Encoder,
    Qwen3Vision: Qwen3Encoder,
    Gemma4Vision: Gemma4Encoder,
}


def load_encoder(weights: Weights, config: VisionConfig, text_size: int) -> ImageEncoder:
    return _ENCODERS[type(config)](weights, config, text_size)


class ImageStore:
    """Each rank has a row for each of `Limits.image_tokens`, and its scheduler never asks for more.

    An image's rows needn't be neighbours, so no room is lost between images. Programs run in the order
    of their launch, so a row can be given away while a step that reads it is still in flight.
    """

    def __init__(self, config: StageConfig, encoder: Flat[ImageEncoder], programs: Programs) -> None:
        assert config.vision is not None
        self._config = config.vision
        self._encoder = encoder
        self._capacity = config.limits.image_tokens
        self._dtype, self._activations = jnp.dtype(config.dtype), activation_dtype(config, programs.mesh)
        self._ranks = config.dp
        self._rows: dict[tuple[int, str], np.ndarray] = {}
        self._unencoded: dict[tuple[int, str], list[Patches]] = {}  # with rows of the cache as their tokens
        self._due: list[list[Patches]] = [[] for _ in range(self._ranks)]
        self._taken = np.zeros((self._ranks, self._capacity), bool)
        self._run_encode = programs.define(self._encode_images, donate=(1,))
        self.buckets = bucket_sizes(self._config, config.limits.largest_image)
        width = (1 + self._config.deep_features) * config.model.hidden_size
        self.cache = programs.zeros(describe(programs.mesh, (self._capacity, width), config.dtype))

    def rehearse(self) -> None:
        """An abstract stage is only measured, by its largest bucket."""
        abstract = isinstance(self.cache, jax.ShapeDtypeStruct)
        for size in self.buckets[-1:] if abstract else self.buckets:
            self._launch([None] * self._ranks, size)

    def take(self, work: EncoderWork) -> None:
        """An image gets its rows at once. Each of its pieces is encoded when a step first reads from it."""
        for rank, key in work.freed:
            self._free(rank, key)
        for image in work.encodings:
            self._make_room(image)

    def find(self, rows: np.ndarray, start: int, rank: int, images: Sequence[PlacedImage]) -> None:
        """Fills in the `rows` of the image tokens among a prompt's tokens from `start` on."""
        for image in images:
            first, end = np.searchsorted(image.places, (start, start + len(rows)))
            if end > first:
                read = rows[image.places[first:end] - start] = self._rows[rank, image.key][first:end]
                pieces, self._unencoded[rank, image.key] = self._unencoded[rank, image.key], []
                for piece in pieces:
                    is_read = np.isin(piece.tokens, read).any()
                    (self._due[rank] if is_read else self._unencoded[rank, image.key]).append(piece)

    def encode(self) -> jax.Array:
        """The cache, with all that has been found in it. The ranks' pieces are encoded side by side."""
        due, self._due = self._due, [[] for _ in self._due]
        for pieces in zip_longest(*due):
            most = max(len(piece.pixels) for piece in pieces if piece)
            self._launch(pieces, self.buckets[bisect_left(self.buckets, most)])
        return self.cache

    def _free(self, rank: int, key: str) -> None:
        if (rows := self._rows.pop((rank, key), None)) is not None:
            self._taken[rank, rows] = False
            del self._unencoded[rank, key]

    def _make_room(self, image: Encoding) -> None:
        self._free(image.rank, image.key)
        pieces = list(cut(image, self._config))
        count = sum(len(piece.tokens) for piece in pieces)
        rows = np.flatnonzero(~self._taken[image.rank])[:count]
        if len(rows) < count:
            raise RuntimeError(f"an image needs {count} rows of the cache, and {len(rows)} are free")
        self._rows[image.rank, image.key], self._taken[image.rank, rows] = rows, True
        self._unencoded[image.rank, image.key] = [
            piece._replace(tokens=rows[piece.tokens]) for piece in pieces
        ]

    def _launch(self, pieces: Sequence[Patches | None], size: int) -> None:
        config, ranks = self._config, self._ranks
        padded = Patches(
            pixels=np.zeros((ranks, size, math.prod(config.patch_shape)), self._dtype),
            coordinates=np.zeros((ranks, size, 2), np.int32),
            windows=np.zeros((ranks, size, 2), np.int32),
            tokens=np.full((ranks, size // config.patches_per_token), self._capacity, np.int32),
        )
        for rank, piece in enumerate(pieces):
            for room, values in zip(padded, piece or (), strict=False):
                room[rank, : len(values)] = values
        counts = np.array([len(piece.pixels) if piece else 0 for piece in pieces], np.int32)
        filled = Filled(counts, np.full_like(counts, -(-counts.max() // block_size(config))))
        stacked = Patches(*(column.reshape(-1, *column.shape[2:]) for column in padded))
        self.cache = self._run_encode(size, self._encoder.arrays, self.cache, stacked, filled)

    def _encode_images(
        self, arrays: list[jax.Array], cache: jax.Array, patches: Patches, filled: Filled
    ) -> jax.Array:
        embeddings = self._encoder.rebuild(arrays)(patches, filled, self._activations)
        return cache.at[patches.tokens].set(embeddings.astype(cache.dtype), mode="drop")
