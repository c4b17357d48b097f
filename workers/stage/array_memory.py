"""Host memory for a trainer's arrays. A loop sends the same sizes every time, and fresh pages are slow."""

import math
import weakref
from collections import defaultdict

import numpy as np
import psutil

from podline.runner.budget import format_bytes
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import DTYPES

_RESERVE = 1 << 30  # bytes of the host's memory, which arrays never take


class ArrayMemory:
    def __init__(self) -> None:
        self._spare = defaultdict[int, list[np.ndarray]](list)  # by size

    def empty(self, shape: tuple[int, ...], kind: str) -> np.ndarray:
        """Its memory is used again once it and all views of it are gone."""
        spare = self._spare[size := math.prod(shape) * np.dtype(DTYPES[kind]).itemsize]
        try:
            buffer = spare.pop()
        except IndexError:
            self._require(size)
            buffer = np.empty(size, np.uint8)
        weakref.finalize(array := np.frombuffer(buffer.data, DTYPES[kind]), spare.append, buffer)
        return array.reshape(shape)

    def release(self) -> None:
        """Gives back what is spare."""
        for each in list(self._spare.values()):
            each.clear()

    def _require(self, size: int) -> None:
        if psutil.virtual_memory().available < size + _RESERVE:
            self.release()
            if (free := psutil.virtual_memory().available) < size + _RESERVE:
                raise SetupError(f"A host has no room for these arrays: only {format_bytes(free)} is free.")
