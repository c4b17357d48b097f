"""Reads one device's shard of 4-bit matrices, from any packing or from 16 bits, for the kernels."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import ml_dtypes
import numpy as np

from podline.kernels.backend import Backend
from podline.kernels.matmul import nibbles
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import FLOATS, INTEGERS, Checkpoint
from podline.runner.loading.packings import PACKINGS, Packing
from podline.runner.loading.quantization import Quantization
from podline.runner.loading.rounding import SAMPLE_ROWS, importance_of, round_groups, round_symmetric
from podline.runner.loading.shards import Axis, Index, Matrix, Tensors, join, shard_shape, whole_shape

_OFFSET = 8  # of stored integers


def cheapest_split(size: int, shards: int, quantization: Quantization) -> Axis:
    """Shards that cut through a group need more scales, and those that don't may need padding."""
    group = quantization.block[1] if quantization.block else nibbles.PER_WORD
    widths = range(nibbles.PER_WORD, min(group, size // shards) + 1, nibbles.PER_WORD)
    axes = [Axis(size // width, width, split=True) for width in widths if size % width == group % width == 0]

    def bits(axis: Axis) -> float:
        return axis.shard_size(shards) * quantization.bits(math.gcd(axis.shard_size(shards), group))

    return min(axes, key=bits, default=Axis(size, split=True))


class _Part(NamedTuple):
    """Of one tensor. Each array but the order has a row for each output."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    gains: np.ndarray | None = None
    order: np.ndarray | None = None


@dataclass(frozen=True)
class NibbleMatrix:
    tensors: Tensors
    quantization: Quantization
    shards: int
    backend: Backend

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return shard_shape(self.tensors, self.shards)

    @property
    def _form(self) -> nibbles.Form:
        return cast(nibbles.Form, self.quantization.dtype)

    @property
    def _packing(self) -> Packing | None:
        return PACKINGS[self.quantization.stored_as] if self.quantization.stored_as else None

    @property
    def _group(self) -> int:
        return (self.quantization.block or whole_shape(self.tensors[min(self.tensors)]))[1]

    @property
    def _run(self) -> int:
        return math.gcd(self._shape[1], self._group) if self.quantization.block else self._shape[1]

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape, _ in self._stored()}

    def describe(self) -> Matrix:
        (outputs, inputs), quantization = self._shape, self.quantization
        if self._run % nibbles.PER_WORD:
            raise SetupError(
                f"4-bit weights come in eights, and on each device {min(self.tensors)} would have "
                f"{inputs} inputs in groups of {self._group}. Try another --tensor-parallel-size, or 8 bits."
            )
        return Matrix(
            nibbles.describe(outputs, inputs, self._form, self._run, quantization.has_zeros, self.backend),
            gains=jax.ShapeDtypeStruct((outputs,), np.float32) if self._form == "nvfp4" else None,
            order=jax.ShapeDtypeStruct((inputs,), np.int32) if quantization.is_reordered else None,
        )

    def check(self, checkpoint: Checkpoint) -> None:
        for name, shape, kinds in self._stored(checkpoint.stores):
            checkpoint.require(name, (1,) if not shape and checkpoint.shape(name) == (1,) else shape, kinds)

    def read(self, checkpoint: Checkpoint, shard: int) -> Matrix:
        inputs = self._shape[1]
        parts: dict[tuple[str, Index], _Part] = {}

        def read_codes(name: str, index: Index) -> np.ndarray:
            read_part = self._read_stored
            if self.quantization.comes_plain(name, checkpoint.stores):
                read_part = self._round if self._packing else self._quantize
            parts[name, index] = read_part(checkpoint, name, *index)
            return parts[name, index].codes

        def joined(field: str, dtype: Any, width: int = inputs // self._run) -> np.ndarray:
            return join(self.tensors, shard, self.shards, dtype, lambda *at: getattr(parts[at], field), width)

        codes = join(self.tensors, shard, self.shards, np.uint8, read_codes)
        with np.errstate(over="ignore"):
            scales = joined("scales", nibbles.SCALE_DTYPES[self._form])
        if not np.isfinite(scales).all():
            raise SetupError(
                f"{' or '.join(self.tensors)} holds numbers that are too large, or aren't finite."
            )
        zeros = joined("zeros", np.int8) if self.quantization.has_zeros else None
        return Matrix(
            nibbles.pack(codes, scales, zeros, self._form, self.backend),
            gains=joined("gains", np.float32, 1)[:, 0] if self._form == "nvfp4" else None,
            order=self._shared_order(parts.values()) if self.quantization.is_reordered else None,
        )

    def widen(self, checkpoint: Checkpoint, name: str, rows: slice) -> np.ndarray:
        """The float32 numbers that whole rows stand for."""
        part = self._read_stored(checkpoint, name, rows, slice(0, self._shape[1]))
        kind = ml_dtypes.int4 if self._form == "int4" else ml_dtypes.float4_e2m1fn
        values = np.ascontiguousarray(part.codes).view(kind).astype(np.float32)
        if part.zeros is not None:
            values -= part.zeros.repeat(self._run, axis=1)
        values *= part.scales.astype(np.float32).repeat(self._run, axis=1)
        if part.gains is not None:
            values *= part.gains
        return values if part.order is None else values[:, np.argsort(part.order)]

    def _stored(
        self, has: Callable[[str], bool] = lambda name: False
    ) -> Iterator[tuple[str, tuple[int, ...], tuple[str, ...]]]:
        packing, quantization, group = self._packing, self.quantization, self._group
        for name, axes in self.tensors.items():
            module, (outputs, inputs) = name.removesuffix(".weight"), whole_shape(axes)
            if packing is None or quantization.comes_plain(name, has):
                yield name, (outputs, inputs), FLOATS
                continue
            zeros = packing.zeros if quantization.has_zeros or packing.always_has_zeros else None
            for field in filter(None, (packing.codes, packing.scales, zeros)):
                columns = inputs if field is packing.codes else -(-inputs // group)
                yield f"{module}.{field.suffix}", field.stored_shape(outputs, columns), field.kinds
            if quantization.is_reordered:
                yield f"{module}.{packing.groups}", (inputs,), INTEGERS
            if packing.gain:
                yield f"{module}.{packing.gain}", (), FLOATS

    def _read_stored(self, checkpoint: Checkpoint, name: str, rows: slice, columns: slice) -> _Part:
        packing, module, inputs = self._packing, name.removesuffix(".weight"), self.tensors[name][1].size
        assert packing is not None
        if self.quantization.is_reordered:
            # The inputs are sorted by group, and a shard is a stretch of those.
            by_input = checkpoint.read(f"{module}.{packing.groups}")
            order = np.argsort(by_input, kind="stable")[columns]
            groups = by_input[order[:: self._run]]
            is_even = np.array_equal(groups.repeat(self._run)[: len(order)], by_input[order])
            if not (is_even and groups[0] >= 0 and groups[-1] * self._group < inputs):
                raise SetupError(f"{module}.{packing.groups} doesn't make groups of {self._group} inputs.")
            codes = packing.codes.read(checkpoint, module, rows, slice(0, inputs))[:, order]
        else:
            order, groups = None, np.arange(columns.start, columns.stop, self._run) // self._group
            codes = packing.codes.read(checkpoint, module, rows, columns)

        span, own = slice(int(groups[0]), int(groups[-1]) + 1), groups - groups[0]
        scales, zeros, gains = packing.scales.read(checkpoint, module, rows, span)[:, own], None, None
        if packing.zeros and (self.quantization.has_zeros or packing.always_has_zeros):
            zeros = packing.zeros.read(checkpoint, module, rows, span)[:, own].astype(np.int8) - _OFFSET
            if zeros.any() and not self.quantization.has_zeros:
                raise SetupError(
                    f"{module}.{packing.zeros.suffix} isn't symmetric, as the config.json says it is."
                )
        if packing.gain:
            gain = checkpoint.read(f"{module}.{packing.gain}").astype(np.float32)
            gains = np.broadcast_to(1 / gain if packing.gain_divides else gain, (len(codes), 1))
        if self._form == "mxfp4":
            scales = scales.view(nibbles.SCALE_DTYPES["mxfp4"])
        return _Part(codes ^ _OFFSET if self._form == "int4" else codes, scales, zeros, gains, order)

    def _quantize(self, checkpoint: Checkpoint, name: str, rows: slice, columns: slice) -> _Part:
        """Whole groups are read, so that the numbers don't depend on the layout."""
        group, skipped = self._group, columns.start % self._group
        span = slice(columns.start - skipped, columns.stop + -columns.stop % group)

        def read(rows: slice) -> np.ndarray:
            values = checkpoint.read(name, (rows, span)).astype(np.float32)
            return np.pad(values, ((0, 0), (0, -values.shape[1] % group))).reshape(len(values), -1, group)

        codes, scales, zeros = round_groups(read(rows), importance_of(read(slice(0, SAMPLE_ROWS))))
        own = np.arange(skipped, columns.stop - span.start, self._run) // group
        codes = codes.reshape(len(codes), -1)[:, skipped : columns.stop - span.start]
        return _Part(codes ^ _OFFSET, scales[:, own], zeros[:, own] - _OFFSET)

    def _round(self, checkpoint: Checkpoint, name: str, rows: slice, columns: slice) -> _Part:
        """To a published format, for an update. Whole rows are read, so that the layout plays no part."""
        values, group = checkpoint.read(name, (rows,)).astype(np.float32), self._group
        if not np.isfinite(values).all():
            raise SetupError(f"{name} holds numbers that aren't finite.")
        groups = np.pad(values, ((0, 0), (0, -values.shape[1] % group))).reshape(len(values), -1, group)
        codes, scales, gains = round_symmetric(groups, self._form)
        scales = scales[:, np.arange(columns.start, columns.stop, self._run) // group]
        zeros, order = np.zeros(scales.shape, np.int8), np.arange(columns.start, columns.stop)
        return _Part(codes.reshape(len(codes), -1)[:, columns], scales, zeros, gains, order)

    def _shared_order(self, parts: Iterable[_Part]) -> np.ndarray:
        first, *others = [part.order for part in parts if part.order is not None] or [np.zeros(0)]
        if not all(np.array_equal(first, other) for other in others):
            raise SetupError(
                f"{' and '.join(self.tensors)} run as one matrix, so their inputs must have one order."
            )
        return np.pad(first.astype(np.int32), (0, self._shape[1] - len(first)))
