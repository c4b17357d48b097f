"""Reads one device's shard of some tensors from a checkpoint, on the host."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from podline.runner.loading.checkpoint import EXPONENTS, FLOATS, FP8S, Checkpoint
from podline.runner.loading.quantization import Quantization


@dataclass(frozen=True)
class Axis:
    """A logical axis: `units` things of `width` numbers each, such as heads. Shards get whole units."""

    units: int
    width: int = 1
    split: bool = False
    paired: bool = False  # It holds two things in turn, which a shard holds one after the other.
    multiple: int = 1  # of units that a shard has, if there are several

    @property
    def size(self) -> int:
        return self.units * self.width

    def shard_size(self, shards: int) -> int:
        if not self.split or shards == 1:
            return self.size
        return -(-self.units // (shards * self.multiple)) * self.multiple * self.width

    def shard(self, index: int, shards: int) -> slice:
        """Units that are fewer than the shards are repeated. Otherwise the last shards may be short."""
        if not self.split:
            return slice(0, self.size)
        size = self.shard_size(shards)
        first = index * self.units // shards * self.width if self.units < shards else index * size
        return slice(min(first, self.size), min(first + size, self.size))

    def pieces(self, index: int, shards: int) -> list[tuple[int, slice]]:
        """Each stretch that the shard has, after the place at which it holds that."""
        return [(0, self.shard(index, shards))]


@dataclass(frozen=True)
class _Fused(Axis):
    parts: tuple[Axis, ...] = ()

    def shard_size(self, shards: int) -> int:
        return sum(part.shard_size(shards) for part in self.parts)

    def pieces(self, index: int, shards: int) -> list[tuple[int, slice]]:
        pieces, place, first = [], 0, 0
        for part in self.parts:
            own = part.shard(index, shards)
            pieces.append((place, slice(first + own.start, first + own.stop)))
            place, first = place + part.shard_size(shards), first + part.size
        return pieces


def fused(*parts: Axis) -> Axis:
    """The rows of a tensor that holds several matrices. A shard gets its part of each."""
    return _Fused(sum(part.size for part in parts), split=parts[0].split, parts=parts)


@dataclass(frozen=True)
class _OneUnit(Axis):
    place: int = 0

    def shard_size(self, shards: int) -> int:
        return self.width

    def shard(self, index: int, shards: int) -> slice:
        first = (index * self.units // shards + self.place) * self.width
        return slice(first, first + self.width)


def one_unit(axis: Axis, place: int) -> Axis:
    """Of the units that each shard has, only the one at this place."""
    return _OneUnit(axis.units, axis.width, split=True, place=place)


Tensors = Mapping[str, tuple[Axis, ...]]
Index = tuple[slice, ...]


class Matrix(NamedTuple):
    """One shard, packed for its backend. Those of experts have one more axis in front."""

    packed: Any  # an array, or Nibbles
    scales: Any = None  # of 8-bit numbers
    gains: Any = None  # [outputs], which multiply the product
    order: Any = None  # [inputs]: which of all shards' inputs each column meets


def whole_shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def shard_shape(tensors: Tensors, shards: int) -> tuple[int, ...]:
    shapes = [[axis.shard_size(shards) for axis in axes] for axes in tensors.values()]
    return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def join(
    tensors: Tensors,
    shard: int,
    shards: int,
    dtype: Any,
    read: Callable[[str, Index], np.ndarray],
    width: int = 0,
) -> np.ndarray:
    """Each tensor's part of the shard, one below the other. Zeros fill up a part that is short."""
    shape = shard_shape(tensors, shards)
    joined, row = np.zeros((shape[0], width) if width else shape, dtype), 0
    for name, axes in tensors.items():
        rows = joined[row : (row := row + axes[0].shard_size(shards))]
        for place, piece in axes[0].pieces(shard, shards):
            index = piece, *(axis.shard(shard, shards) for axis in axes[1:])
            if all(part.stop > part.start for part in index):
                values = read(name, index)
                rows[place:][tuple(map(slice, values.shape))] = values
        if axes[0].paired:
            rows[:] = np.concatenate([rows[::2], rows[1::2]])
    return joined


@dataclass(frozen=True)
class ScaledMatrix:
    """Matrices in 8 bits, with a float32 scale for each run of `run` inputs in each row."""

    tensors: Tensors
    quantization: Quantization
    shards: int

    @property
    def run(self) -> int:
        """Shards may cut through a checkpoint's blocks, and then get shorter runs."""
        inputs = shard_shape(self.tensors, self.shards)[1]
        return math.gcd(inputs, self.quantization.block[1]) if self.quantization.block else inputs

    @property
    def runs(self) -> int:
        return shard_shape(self.tensors, self.shards)[1] // self.run

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: whole_shape(axes) for name, axes in self.tensors.items()}
        if not self.quantization.stored_as:
            return shapes
        return shapes | {self._scales_of(name): self._grid(name) for name in self.tensors}

    def check(self, checkpoint: Checkpoint) -> None:
        for name, axes in self.tensors.items():
            if self.quantization.comes_plain(name, checkpoint.stores):
                checkpoint.require(name, whole_shape(axes))
                continue
            checkpoint.require(name, whole_shape(axes), FP8S)
            scales, grid = self._scales_of(name), self._grid(name)
            others = (
                [self._grid(name, by_unit=True)] if self.quantization.block else [(), (1,), (1, 1), grid[:1]]
            )
            checkpoint.require(
                scales, found if (found := checkpoint.shape(scales)) in others else grid, FLOATS + EXPONENTS
            )

    def read(self, checkpoint: Checkpoint, shard: int) -> tuple[np.ndarray, np.ndarray]:
        scales: dict[tuple[str, Index], np.ndarray] = {}

        def read_values(name: str, index: Index) -> np.ndarray:
            is_plain = self.quantization.comes_plain(name, checkpoint.stores)
            part = self._read_and_quantize if is_plain else self._read_stored
            values, scales[name, index] = part(checkpoint, name, index)
            return values

        values = join(self.tensors, shard, self.shards, self.quantization.dtype, read_values)
        return values, join(self.tensors, shard, self.shards, np.float32, lambda *at: scales[at], self.runs)

    def widen(self, checkpoint: Checkpoint, name: str, rows: slice) -> np.ndarray:
        """The float32 numbers that whole rows stand for."""
        values, scales = self._read_stored(checkpoint, name, (rows, slice(0, self.tensors[name][1].size)))
        return values.astype(np.float32) * scales.astype(np.float32).repeat(self.run, axis=1)

    def _scales_of(self, name: str) -> str:
        return f"{name.removesuffix('weight')}{self.quantization.stored_as}"

    def _block(self, name: str) -> tuple[int, int]:
        return self.quantization.block or (1, self.tensors[name][1].size)

    def _grid(self, name: str, by_unit: bool = False) -> tuple[int, ...]:
        """`by_unit`, the blocks start anew with each head, as in some of MiMo-V2's keys."""
        (rows, columns), (height, width) = self.tensors[name], self._block(name)
        units, size = (rows.units, rows.width) if by_unit and rows.width > height else (1, rows.size)
        return units * -(-size // height), -(-columns.size // width)

    def _read_stored(self, checkpoint: Checkpoint, name: str, index: Index) -> tuple[np.ndarray, np.ndarray]:
        stored = checkpoint.read(self._scales_of(name)).astype(np.float32)
        (rows, columns), (height, width) = index, self._block(name)
        by_unit, axis = len(stored) > self._grid(name)[0], self.tensors[name][0]
        grid = np.broadcast_to(stored.reshape(len(stored), -1), self._grid(name, by_unit))
        unit, row = np.divmod(np.arange(rows.start, rows.stop), axis.width if by_unit else axis.size)
        blocks = (
            unit * -(-axis.width // height) + row // height,
            np.arange(columns.start, columns.stop, self.run) // width,
        )
        return checkpoint.read(name, index), grid[np.ix_(*blocks)]

    def _read_and_quantize(
        self, checkpoint: Checkpoint, name: str, index: Index
    ) -> tuple[np.ndarray, np.ndarray]:
        """A scale is taken from one row of a whole block, so that the numbers don't depend on the layout."""
        rows, width = checkpoint.read(name, index[:1]).astype(np.float32), self._block(name)[1]
        is_integer = self.quantization.dtype == "int8"
        largest = 127 if is_integer else float(ml_dtypes.finfo(self.quantization.dtype).max)
        scales = np.maximum.reduceat(np.abs(rows), range(0, rows.shape[1], width), axis=1) / largest
        blocks = np.arange(index[1].start, index[1].stop, self.run) // width
        scales, own = np.maximum(scales, np.finfo(np.float32).tiny)[:, blocks], rows[:, index[1]]
        by_input = scales if self.runs == 1 else scales.repeat(self.run, axis=1)[:, : own.shape[1]]
        scaled = np.nan_to_num(own / by_input)  # The scale still shows a row that isn't finite.
        return np.rint(scaled) if is_integer else scaled, scales
