"""Random weights, for `--load-format dummy`: a model's speed can be tried without its download."""

import math
import zlib
from pathlib import Path

import numpy as np

from podline.runner.loading.checkpoint import BYTES, EXPONENTS, FLOATS, INTEGERS, WORDS, Checkpoint

_NOISE = np.random.default_rng(0).uniform(-0.02, 0.02, 65537).astype(np.float32)  # A prime, so rows differ.


class DummyCheckpoint(Checkpoint):
    """It has whatever tensor is required of it. The numbers are the same in every layout."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, files=[])
        self._required: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {}

    def __contains__(self, name: str) -> bool:
        return True

    def are_equal(self, one: str, other: str) -> bool:
        return True

    def shape(self, name: str) -> tuple[int, ...]:
        return self._required[name][0] if name in self._required else ()

    def require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = FLOATS) -> None:
        self._required[name] = shape, kinds

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        shape, kinds = self._required[name]
        rows, *rest = shape or (1,)
        first, end, _ = (index[0] if index else slice(None)).indices(rows)
        start = zlib.crc32(min(name, self._twins.get(name, name)).encode()) + first * math.prod(rest)
        values = np.resize(np.roll(_NOISE, -start), (end - first, *rest))[:, *index[1:]]
        if kinds in (BYTES, EXPONENTS, WORDS):  # Sevens are sound as codes, as zeros and as exponents.
            return np.full(values.shape, 0x77777777).astype(np.int32 if kinds == WORDS else np.uint8)
        return values.astype(np.int32) if kinds == INTEGERS else values
