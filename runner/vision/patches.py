"""Lays an image out as the row of patches that an encoder takes. NumPy only."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from podline.runner.batching.plan import Encoding, Grid
from podline.runner.vision.config import Gemma4Vision, Idefics3Vision, Qwen25Vision, VisionConfig

_SMALLEST_BUCKET_BLOCKS = 2


class Patches(NamedTuple):
    """The patches of a token are neighbours, and so are those of a window or a tile."""

    pixels: Any  # [patches, numbers]
    coordinates: Any  # [patches, 2]: row and column
    windows: Any  # [patches, 2]: the first patch of its window or tile, and the end
    tokens: Any  # [patches / patches_per_token]: which of the image's tokens they become


def cut(image: Encoding, config: VisionConfig) -> Iterator[Patches]:
    """The pieces of an image that can be encoded apart."""
    if isinstance(config, Idefics3Vision):
        for number, tile in enumerate(image.pixels):  # Tiles don't see each other.
            yield _of_tile(tile, number, config)
        return
    assert image.grid is not None
    pixels, (rows, columns), merge = image.pixels, image.grid, config.merge
    if isinstance(config, Gemma4Vision):  # Its patches come row by row, and not token by token.
        pixels = pixels.reshape(rows, merge, columns, merge, -1).swapaxes(1, 2).reshape(pixels.shape)
    window = config.window if isinstance(config, Qwen25Vision) else max(image.grid)
    yield _by_window(pixels, image.grid, config, window)


def block_size(config: VisionConfig) -> int:
    """About 512 patches, in whole tokens: what an encoder works on at a time."""
    tokens = max(640 // config.patches_per_token, 2)
    return config.patches_per_token << (tokens.bit_length() - 1)


def bucket_sizes(config: VisionConfig, most_tokens: int) -> list[int]:
    """In patches. They can be far apart, since a block of padding costs only its memory."""
    block, most = block_size(config), most_tokens * config.patches_per_token
    if isinstance(config, Idefics3Vision):
        return [-(-min(most, config.tile_side**2) // block) * block]
    sizes, size = [], _SMALLEST_BUCKET_BLOCKS * block
    while size < most:
        sizes.append(size)
        size *= 4
    return [*sizes, -(-most // block) * block]


def _coordinates(grid: Grid, merge: int) -> np.ndarray:
    """[tokens, patches_per_token, 2], with the tokens row by row."""
    rows, columns, down, across = np.indices((*grid, merge, merge))
    return np.stack([rows * merge + down, columns * merge + across], axis=-1).reshape(-1, merge**2, 2)


def _of_tile(tile: np.ndarray, number: int, config: Idefics3Vision) -> Patches:
    merge, size = config.merge, config.patch_size
    side, seen, patches = config.tile_side // merge, config.tile_side * size, config.tile_side**2
    divided = tile[:, :seen, :seen].reshape(-1, side, merge, size, side, merge, size)
    return Patches(
        pixels=divided.transpose(1, 4, 2, 5, 0, 3, 6).reshape(patches, -1),
        coordinates=_coordinates((side, side), merge).reshape(-1, 2),
        windows=np.tile([0, patches], (patches, 1)),
        tokens=number * side**2 + np.arange(side**2),
    )


def _by_window(pixels: np.ndarray, grid: Grid, config: VisionConfig, window: int) -> Patches:
    down, across = np.indices(grid).reshape(2, -1) // window
    window_of_token = down * grid[1] + across
    order = np.argsort(window_of_token, kind="stable")
    window_of_patch = np.repeat(window_of_token[order], config.patches_per_token)
    bounds = [np.searchsorted(window_of_patch, window_of_patch, side) for side in ("left", "right")]
    return Patches(
        pixels=pixels.reshape(len(order), -1)[order].reshape(pixels.shape),
        coordinates=_coordinates(grid, config.merge)[order].reshape(-1, 2),
        windows=np.stack(bounds, axis=1),
        tokens=order,
    )
