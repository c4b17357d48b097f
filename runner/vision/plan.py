"""What the scheduler tells the stages about images. NumPy only."""

from typing import NamedTuple

import numpy as np

Grid = tuple[int, int]  # an image's rows and columns of tokens


class PlacedImage(NamedTuple):
    """One image in one prompt."""

    key: str  # the same for two images only if their pixels are
    places: np.ndarray  # the indices of the prompt's tokens that its embeddings replace, ascending
    grid: Grid | None = None  # None for tiles


class Encoding(NamedTuple):
    """An image that a rank lacks, as the model's processor gives it."""

    rank: int
    key: str
    pixels: np.ndarray  # [tiles, channels, height, width], or with a grid [patches, numbers]
    grid: Grid | None = None


class EncoderWork(NamedTuple):
    """For the first stage, before the step's layers. Room is freed first."""

    freed: tuple[tuple[int, str], ...] = ()  # rank and key
    encodings: tuple[Encoding, ...] = ()
