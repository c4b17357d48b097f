"""Reads slices of tensors from a folder of safetensors files."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from podline.runner.errors import SetupError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
INTEGERS = ("I64", "I32")
FLOATS = ("F32", "F16", "BF16")
FP8S = ("F8_E4M3",)
_DTYPES: dict[str, Any] = {
    "I64": np.int64,
    "I32": np.int32,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


def weight_files(folder: Path, tensors: Iterable[str] | None = None) -> list[str]:
    """The files that hold `tensors`, or all of the checkpoint's files."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    try:
        homes = dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{folder / INDEX_FILE} is damaged: {error!r}") from None
    return sorted({homes[name] for name in (homes if tensors is None else tensors) if name in homes})


class _Entry(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """Opens only the files that hold `tensors`, if they are given, or else only `files`."""

    def __init__(self, folder: Path, tensors: Iterable[str] | None = None, files: Iterable[str] = ()) -> None:
        self.folder = folder
        self._entries: dict[str, _Entry] = {}
        for name in files or weight_files(folder, tensors):
            self._read_header(folder / name)

    def _read_header(self, path: Path) -> None:
        if not path.exists():
            raise SetupError(f"{path} is missing. Weights must be in safetensors files.")
        try:
            # The library checks the file. It can't give FP8 to NumPy, so we read the data ourselves.
            with safe_open(path, "numpy"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError, ValueError) as error:
            raise SetupError(f"{path} is damaged: {error}") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = start + entry["data_offsets"][0]
            self._entries[name] = _Entry(path, offset, tuple(entry["shape"]), entry["dtype"])

    @property
    def names(self) -> set[str]:
        return set(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._entries:
            raise SetupError(f"The checkpoint in {self.folder} lacks the tensor {name}.")
        return self._entries[name].shape

    def require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = FLOATS) -> None:
        if (found := self.shape(name)) != shape:
            raise SetupError(f"{name} has the shape {found}, but the model's config.json implies {shape}.")
        if (dtype := self._entries[name].dtype) not in kinds:
            raise SetupError(f"{name} is stored as {dtype}, where only {', '.join(kinds)} can be loaded.")

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """A mapped file would count against the process's memory, and end it if it were cut short."""
        path, offset, shape, kind = self._entries[name]
        dtype, (rows, *rest) = np.dtype(_DTYPES[kind]), shape or (1,)
        first, end, _ = (index[0] if index else slice(None)).indices(rows)
        wanted = np.empty((end - first, *rest), dtype)
        try:
            with path.open("rb") as file:
                file.seek(offset + first * math.prod(rest) * dtype.itemsize)
                if file.readinto(wanted.reshape(-1).view(np.uint8).data) < wanted.nbytes:
                    raise OSError("it ends too soon")
        except OSError as error:
            raise SetupError(f"Could not read {name} from {path}: {error}") from None
        return wanted[:, *index[1:]]
