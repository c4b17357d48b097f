"""Checkpoints that are no files: arrays in memory, and several of those on top of another checkpoint."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from podline.runner.loading.checkpoint import DTYPES, FLOATS, Checkpoint, Entry
from podline.runner.loading.naming import Naming

_PLACE = Path("the update")


class ArraysCheckpoint(Checkpoint):
    """`tensors` has each one's shape and kind. `read(name, index)` takes a slice for every axis."""

    def __init__(
        self,
        tensors: Mapping[str, tuple[tuple[int, ...], str]],
        read: Callable[[str, tuple[slice, ...]], np.ndarray],
    ) -> None:
        super().__init__(_PLACE, files=[])
        self._entries.update({name: Entry(name, 0, *described) for name, described in tensors.items()})
        self._read_box = read

    def _read(self, name: str, entry: Entry, index: tuple[slice, ...]) -> np.ndarray:
        whole = self._entries[entry.file].shape

        def read(*index: slice) -> np.ndarray:
            parts = (*index, *[slice(None)] * len(whole))
            return self._read_box(
                entry.file,
                tuple(slice(*part.indices(size)[:2]) for part, size in zip(parts, whole, strict=False)),
            )

        if entry.shape == whole:
            return np.atleast_1d(read(*index))
        # It is one expert of a stack, or one of several matrices that are stored as one.
        line, first = math.prod(whole[1:]), entry.offset // np.dtype(DTYPES[entry.dtype]).itemsize
        end = first + math.prod(entry.shape)
        lines = read(slice(first // line, -(-end // line))).ravel()
        return lines[first % line :][: end - first].reshape(entry.shape)[index]


class Layered(Checkpoint):
    """Each tensor comes from the first layer that stores it, under whichever name, or else from the last.

    `scales` are the endings of the tensors that belong to a quantized weight. A newer weight hides those.
    """

    def __init__(self, layers: Sequence[Checkpoint], scales: Collection[str] = ()) -> None:
        super().__init__(_PLACE, files=[])
        self._layers, self._scales = layers, scales

    def _owner(self, name: str) -> Checkpoint:
        module, _, part = name.rpartition(".")
        names = (name, f"{module}.weight") if part in self._scales else (name,)
        return next((each for each in self._layers if any(map(each.stores, names))), self._layers[-1])

    def _viewed(self, view: Callable[[Checkpoint], Checkpoint]) -> Self:
        return type(self)(list(map(view, self._layers)), self._scales)

    def with_naming(self, naming: Naming) -> Self:
        return self._viewed(lambda each: each.with_naming(naming))

    def with_tied(self, one: str, other: str) -> Self:
        return self._viewed(lambda each: each.with_tied(one, other))

    def with_stacks(self, hidden_size: int, square_ones_are_transposed: bool) -> Self:
        return self._viewed(lambda each: each.with_stacks(hidden_size, square_ones_are_transposed))

    def __contains__(self, name: str) -> bool:
        return name in self._owner(name)

    def stores(self, name: str) -> bool:
        return self._owner(name).stores(name)

    def are_equal(self, one: str, other: str) -> bool:
        """A layer that has one of two tied matrices has both."""
        return self._owner(one).are_equal(one, other)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._owner(name).shape(name)

    def require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = FLOATS) -> None:
        self._owner(name).require(name, shape, kinds)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self._owner(name).read(name, index)
