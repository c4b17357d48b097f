"""M-RoPE: a token has a position in time, one down and one across. In text the three are the same.

An image's tokens share one time, and the text after it goes on from the end of its longer side. So each
position is the token's index plus a shift, and after the last image the shift never changes. The host
knows the shifts, and the device, which alone knows how many drafts were accepted, knows the indices.
"""

from collections.abc import Sequence

import numpy as np

from podline.runner.vision.plan import PlacedImage

AXES = 3


def shifts(images: Sequence[PlacedImage], start: int, count: int) -> np.ndarray:
    """[count, AXES], for the tokens from `start` on."""
    table = np.zeros((count, AXES), np.int32)
    for image in images:
        assert image.grid is not None
        rows, columns = image.grid
        first, end = image.places[0] - start, image.places[-1] + 1 - start
        table[max(end, 0) :] += max(rows, columns) - rows * columns
        if end > 0 and first < count:
            inside = np.arange(max(first, 0), min(end, count))
            number = inside - first
            table[inside] += np.stack(
                [-number, number // columns - number, number % columns - number], axis=1
            )
    return table
