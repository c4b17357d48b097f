"""Reads slices of tensors from a folder of safetensors files."""

import copy
import json
import math
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from podline.runner.errors import SetupError
from podline.runner.loading.files import Block, Files
from podline.runner.loading.naming import Naming, StoredNames

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
INTEGERS = ("I64", "I32")
FLOATS = ("F32", "F16", "BF16")
FP8S, EXPONENTS = ("F8_E4M3",), ("F8_E8M0",)
WORDS, BYTES = ("I32",), ("U8", "I8")  # of nibbles
_BLOCK_ROWS = 4096
_ALL = slice(None)
DTYPES: dict[str, Any] = {
    "I64": np.int64,
    "I32": np.int32,
    "U8": np.uint8,
    "I8": np.int8,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor. As in transformers, an index beside a whole checkpoint is a leftover."""
    if not (folder / INDEX_FILE).exists():
        return {}
    try:
        homes = dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"The model's {INDEX_FILE} is damaged: {error!r}") from None
    return {} if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in homes.values() else homes


def weight_files(folder: Path, tensors: Container[str] | None = None) -> list[str]:
    """The files that hold `tensors`, or all of the checkpoint's files."""
    if not (homes := read_index(folder)):
        return [SINGLE_FILE]
    return sorted({file for name, file in homes.items() if tensors is None or name in tensors})


def row_blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice]]:
    """For going through a large tensor without holding it."""
    return ((slice(first, first + _BLOCK_ROWS),) for first in range(0, shape[0], _BLOCK_ROWS))


class Entry(NamedTuple):
    file: str
    offset: int
    shape: tuple[int, ...]
    dtype: str
    columns: range | None = None  # If set, the tensor is the transpose of these columns of what is stored.

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shape if self.columns is None else (len(self.columns), self.shape[0])


class Checkpoint:
    """Opens only the files that hold `tensors`, if they are given, or else only `files`.

    With a `reader`, the folder has only their index.
    """

    def __init__(
        self,
        folder: Path,
        tensors: Container[str] | None = None,
        files: Iterable[str] | None = None,
        reader: Files | None = None,
    ) -> None:
        self.reader = reader or Files(folder)
        self._entries: dict[str, Entry] = {}
        self._stored = StoredNames(self._entries, Naming())
        self._twins: dict[str, str] = {}
        self._hidden_size, self._square_stacks_are_transposed = 0, False
        self.homes = read_index(folder) if files is None else {}  # of all tensors, opened or not
        names = weight_files(folder, tensors) if files is None else list(files)
        self._modules: dict[str, Files] = {}
        for file, header in zip(names, self.reader.map(self.reader.header, names), strict=True):
            self._add(file, *header)

    def _add(self, file: str, header: dict[str, Any], start: int, prefix: str = "") -> None:
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = start + entry["data_offsets"][0]
            self._entries[prefix + name] = Entry(file, offset, tuple(entry["shape"]), entry["dtype"])

    def add_module(self, file: str, reader: Files) -> None:
        """Its tensors are named after its folder, as `2_Dense/linear.weight` is."""
        self._modules[file] = reader
        self._add(file, *reader.header(file), prefix=f"{file.partition('/')[0]}/")

    @property
    def names(self) -> set[str]:
        """As they are stored, in the files that were opened."""
        return set(self._entries)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def stores(self, name: str) -> bool:
        """Whether a file holds it. Random weights contain every tensor, and store none."""
        return self._twins.get(name, name) in self._stored

    def with_naming(self, naming: Naming) -> Self:
        """A view that also takes a family's other names for its tensors."""
        view = copy.copy(self)
        view._stored = StoredNames(self._entries, naming)
        return view

    def with_tied(self, one: str, other: str) -> Self:
        """A view in which each of two matrices stands in for the other, where only that one is stored."""
        view, modules = copy.copy(self), [name.removesuffix(".weight") for name in (one, other)]
        view._twins = {
            f"{absent}.{part}": f"{twin}.{part}"
            for absent, twin in (modules, modules[::-1])
            if not self._stored.parts_of(absent)
            for part in self._stored.parts_of(twin) or ["weight"]
        }
        return view

    def with_stacks(self, hidden_size: int, square_ones_are_transposed: bool) -> Self:
        """A view that also takes stacks of experts with their inputs first, which it knows by their shape."""
        view = copy.copy(self)
        view._hidden_size, view._square_stacks_are_transposed = hidden_size, square_ones_are_transposed
        return view

    def are_equal(self, one: str, other: str) -> bool:
        if self._entry(one) == self._entry(other):
            return True
        return self.shape(one) == self.shape(other) and all(
            np.array_equal(self.read(one, rows), self.read(other, rows), equal_nan=True)
            for rows in row_blocks(self.shape(one))
        )

    def _find(self, name: str) -> Entry | None:
        if (spelling := self._stored.find(self._twins.get(name, name))) is None:
            return None
        (stored, expert, part, parts, is_transposed), entry = spelling, self._entries[spelling.stored]
        if is_transposed and len(entry.shape) == 2:
            return entry._replace(columns=range(entry.shape[1]))
        if expert is None and parts > 1 and entry.shape and entry.dtype in DTYPES:
            entry, expert = entry._replace(shape=(1, *entry.shape)), 0
        if expert is None:
            return entry
        if len(entry.shape) < 2 or expert >= entry.shape[0] or entry.dtype not in DTYPES:
            return None
        (_, rows, *rest), itemsize = entry.shape, np.dtype(DTYPES[entry.dtype]).itemsize
        size = rows * math.prod(rest) * itemsize
        offset = entry.offset + expert * size
        if len(rest) == 1 and self._is_transposed(stored.removesuffix("_scale_inv")):
            columns = range(part * rest[0] // parts, (part + 1) * rest[0] // parts)
            return entry._replace(offset=offset, shape=(rows, *rest), columns=columns)
        return entry._replace(offset=offset + part * size // parts, shape=(rows // parts, *rest))

    def _is_transposed(self, stack: str) -> bool:
        shape = self._entries[stack].shape if stack in self._entries else ()
        if len(shape) != 3 or not stack.endswith("_proj"):
            return False
        if shape[1] == shape[2]:
            return self._square_stacks_are_transposed
        return shape[2 if stack.endswith("down_proj") else 1] == self._hidden_size

    def _entry(self, name: str) -> Entry:
        if (entry := self._find(name)) is None:
            raise SetupError(f"The checkpoint in {self.reader.place} lacks the tensor {name}.")
        return entry

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).own_shape

    def require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = FLOATS) -> None:
        entry, spelling = self._entry(name), self._stored.find(name)
        if spelling and spelling.stored != name:
            name = f"{name}, which is in {spelling.stored},"
        if entry.own_shape != shape:
            raise SetupError(
                f"{name} has the shape {entry.own_shape}, but the model's config.json implies {shape}."
            )
        if entry.dtype not in kinds:
            raise SetupError(
                f"{name} is stored as {entry.dtype}, where only {', '.join(kinds)} can be loaded."
            )

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        entry = self._entry(name)
        if entry.columns is None:
            return self._read(name, entry, index)
        rows, columns = (*index, _ALL, _ALL)[:2]
        own = entry.columns[rows]
        return self._read(name, entry, (columns, slice(own.start, own.stop))).T

    def _read(self, name: str, entry: Entry, index: tuple[slice, ...]) -> np.ndarray:
        file, offset, shape, kind, _ = entry
        dtype, (rows, columns, *rest) = np.dtype(DTYPES[kind]), (*shape, 1, 1)[: max(len(shape), 2)]
        (first, end, _), (left, right, _) = map(slice.indices, (*index, _ALL, _ALL), (rows, columns))
        width = math.prod(rest) * dtype.itemsize
        block = Block(offset + first * columns * width, end - first, columns * width)
        try:
            content = self._modules.get(file, self.reader).read(
                file, block, range(left * width, right * width)
            )
        except OSError as error:
            raise SetupError(f"Could not read {name} from {self.reader.place}/{file}: {error}") from None
        values = content.view(dtype).reshape(end - first, right - left, *rest)
        return values[:, :, *index[2:]] if len(shape) > 1 else values[:, 0]
