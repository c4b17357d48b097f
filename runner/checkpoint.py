"""Reads slices of tensors from a folder of safetensors files."""

import json
from collections.abc import Iterable
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
from safetensors import SafetensorError, safe_open

from podline.runner.errors import SetupError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_INTEGERS = ("I64", "I32")
_FLOATS = ("F32", "F16", "BF16")


def weight_files(folder: Path, tensors: Iterable[str] | None = None) -> list[str]:
    """The files that hold `tensors`, or all of the checkpoint's files."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    try:
        homes = dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{folder / INDEX_FILE} is damaged: {error!r}") from None
    return sorted({homes[name] for name in (homes if tensors is None else tensors) if name in homes})


class Checkpoint:
    """Opens only the files that hold `tensors`, if they are given."""

    def __init__(self, folder: Path, tensors: Iterable[str] | None = None) -> None:
        self.folder = folder
        self._paths: dict[str, Path] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for name in weight_files(folder, tensors):
            self._read_header(folder / name)

    def _read_header(self, path: Path) -> None:
        if not path.exists():
            raise SetupError(f"{path} is missing. Weights must be in safetensors files.")
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is no dict.
                    tensor = file.get_slice(name)
                    self._paths[name] = path
                    self._headers[name] = tuple(tensor.get_shape()), tensor.get_dtype()
        except (SafetensorError, OSError) as error:
            raise SetupError(f"{path} is damaged: {error}") from None

    @property
    def names(self) -> set[str]:
        return set(self._paths)

    def require(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        if name not in self._headers:
            raise SetupError(f"The checkpoint in {self.folder} lacks the tensor {name}.")
        found, dtype = self._headers[name]
        if found != shape:
            raise SetupError(f"{name} has the shape {found}, but the model's config.json implies {shape}.")
        if dtype not in (kinds := _INTEGERS if integers else _FLOATS):
            raise SetupError(f"{name} is stored as {dtype}. Only {', '.join(kinds)} can be loaded.")

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # A file that stayed mapped would count against the process for as long as it loads.
        with safe_open(self._paths[name], "numpy") as file:
            return file.get_slice(name)[index]
