"""A trainer's arrays, under the checkpoint's names, one at a time."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from podline.runner.loading.checkpoint import INDEX_FILE

_FILE_BYTES = 1 << 30

Arrays = Mapping[str, Any] | Iterable[tuple[str, Any]]
Names = Mapping[str, str] | Callable[[str], str]


class Tensor(NamedTuple):
    name: str
    array: Any
    is_transposed: bool


def arrange(arrays: Arrays, names: Names, transpose: Collection[str]) -> Iterator[Tensor]:
    """A mapping is checked at once, and a generator as it goes."""
    if isinstance(arrays, Mapping):
        return iter(list(_arrange(_flatten(arrays), names, set(transpose))))
    return _arrange(arrays, names, set(transpose))


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _arrange(arrays: Iterable[tuple[str, Any]], names: Names, transpose: set[str]) -> Iterator[Tensor]:
    awaited, targets = transpose.union(() if callable(names) else names), set()
    for name, array in arrays:
        if (target := names(name) if callable(names) else names.get(name, name)) in targets:
            raise ValueError(f"{name} and another array would both be {target}.")
        if not hasattr(array, "shape"):
            raise ValueError(f"{name} is a {type(array).__name__}, and not an array.")
        if name in transpose and len(array.shape) != 2:
            raise ValueError(f"{name} has the shape {tuple(array.shape)}. Only a matrix can be transposed.")
        targets.add(target)
        awaited.discard(name)
        yield Tensor(target, array, name in transpose)
    if awaited:
        raise ValueError(f"There is no array named {min(awaited)}.")
    if not targets:
        raise ValueError("weights has no arrays.")


def make_empty(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. A replica may yet need what is in it, so use a new one.")


def write_checkpoint(folder: Path, tensors: Iterable[Tensor]) -> None:
    """Only one file's tensors are in host memory at a time."""
    homes: dict[str, str] = {}
    held: dict[str, np.ndarray] = {}

    def write() -> None:
        file = f"model-{len(set(homes.values())) + 1:05}.safetensors"
        save_file(held, folder / file)
        homes.update(dict.fromkeys(held, file))
        held.clear()

    for tensor in tensors:
        held[tensor.name] = as_stored(tensor)
        if sum(each.nbytes for each in held.values()) >= _FILE_BYTES:
            write()
    if held:
        write()
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": homes}))


def as_stored(tensor: Tensor) -> np.ndarray:
    """A copy, since a generator may fill the same buffer again."""
    array = to_numpy(tensor.array)
    return np.array(array.T if tensor.is_transposed else array, order="C")


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def to_numpy(array: Any) -> np.ndarray:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    tensor = array.detach().cpu()
    if narrow := getattr(ml_dtypes, type_name(tensor), None):  # torch won't hand these to NumPy.
        return tensor.float().numpy().astype(narrow)
    return tensor.numpy()
