"""How each published format lays a 4-bit matrix out in a checkpoint's tensors."""

from typing import NamedTuple

import numpy as np

from podline.runner.loading.checkpoint import BYTES, EXPONENTS, FLOATS, FP8S, WORDS, Checkpoint

_OUTPUTS, _INPUTS = 0, 1
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word


class Field(NamedTuple):
    """One of a matrix's tensors, read as if it had a row for each output and a number in each place."""

    suffix: str
    kinds: tuple[str, ...]
    packed_axis: int | None = None  # along which neighbours share an element, the first in its lowest bits
    is_transposed: bool = False
    is_shuffled: bool = False  # in AWQ's way
    block: int = 0  # If set, a last axis holds this many nibbles.
    lowered_by: int = 0  # what was taken off each word

    @property
    def _per_element(self) -> int:
        return self.block or (8 if self.kinds == WORDS else 2)

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        shape = [rows, columns]
        if self.packed_axis is not None:
            shape[self.packed_axis] = -(-shape[self.packed_axis] // self._per_element)
        return (*shape[:: -1 if self.is_transposed else 1], *([self.block // 2] if self.block else []))

    def read(self, checkpoint: Checkpoint, module: str, rows: slice, columns: slice) -> np.ndarray:
        def elements(index: list[slice]) -> np.ndarray:
            stored = checkpoint.read(
                f"{module}.{self.suffix}", tuple(index[:: -1 if self.is_transposed else 1])
            )
            return stored.T if self.is_transposed else stored

        index, count = [rows, columns], self._per_element
        if self.packed_axis is None:
            return elements(index)
        span = index[self.packed_axis]
        index[self.packed_axis] = slice(span.start // count, -(-span.stop // count))
        lines = np.ascontiguousarray(elements(index).swapaxes(self.packed_axis, 1))
        if self.lowered_by:
            lines = lines + self.lowered_by
        pairs = lines.view(np.uint8).reshape(len(lines), -1)
        nibbles = np.stack([pairs & 15, pairs >> 4], axis=2)
        if self.is_shuffled:
            nibbles = nibbles.reshape(len(lines), -1, 8).take(_AWQ_PLACES, axis=2)
        nibbles = nibbles.reshape(len(lines), -1)[:, span.start % count :][:, : span.stop - span.start]
        return nibbles.swapaxes(self.packed_axis, 1)


class Packing(NamedTuple):
    """Integer codes and zeros are stored with 8 added."""

    codes: Field
    scales: Field
    zeros: Field | None = None
    always_has_zeros: bool = False
    groups: str = ""  # the suffix of a list with each input's group
    gain: str = ""  # and of one more scale, for the whole matrix
    gain_divides: bool = False


_SCALES_BY_INPUT = Field("scales", FLOATS, is_transposed=True)


def _gptq(zeros_lowered_by: int) -> Packing:
    return Packing(
        Field("qweight", WORDS, _INPUTS, is_transposed=True),
        _SCALES_BY_INPUT,
        Field("qzeros", WORDS, _OUTPUTS, is_transposed=True, lowered_by=zeros_lowered_by),
        always_has_zeros=True,
        groups="g_idx",
    )


PACKINGS = {
    "awq": Packing(
        Field("qweight", WORDS, _OUTPUTS, is_transposed=True, is_shuffled=True),
        _SCALES_BY_INPUT,
        Field("qzeros", WORDS, _OUTPUTS, is_transposed=True, is_shuffled=True),
    ),
    "gptq": _gptq(0x11111111),
    "gptq_v2": _gptq(0),
    "compressed": Packing(
        Field("weight_packed", WORDS, _INPUTS),
        Field("weight_scale", FLOATS),
        Field("weight_zero_point", WORDS, _OUTPUTS),
        groups="weight_g_idx",
    ),
    "compressed mxfp4": Packing(Field("weight_packed", BYTES, _INPUTS), Field("weight_scale", BYTES)),
    "compressed nvfp4": Packing(
        Field("weight_packed", BYTES, _INPUTS),
        Field("weight_scale", FP8S),
        gain="weight_global_scale",
        gain_divides=True,
    ),
    "modelopt": Packing(Field("weight", BYTES, _INPUTS), Field("weight_scale", FP8S), gain="weight_scale_2"),
    "scale": Packing(Field("weight", BYTES, _INPUTS), Field("scale", EXPONENTS)),
    "blocks": Packing(Field("blocks", BYTES, _INPUTS, block=32), Field("scales", BYTES)),
}
