"""A model's files in a folder, where anyone may overwrite them. So each is checked whenever it is read.

A checkpoint of up to 2 GiB is hashed whole. Of a larger one about as much is hashed: its headers, and
pieces from all over each tensor.
"""

import contextlib
import hashlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from cachetools import LRUCache, cached

from podline.runner.errors import SetupError
from podline.runner.loading.files import LARGEST_HEADER, Block, Files
from podline.workers.sources.disk import written_whole
from podline.workers.sources.pins import Pin, changed

_HASHED_BYTES = 2 << 30
_LEAST_PIECE, _LARGEST_PIECE = 4 << 10, 64 << 10
_FILES_AT_ONCE = 16  # A network's file system answers slowly, but many reads at once.
_TICK_NS = 20_000_000  # Two writes within one tick of the kernel's clock leave the same times.


def list_files(folder: Path) -> set[str]:
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)}


def pin_files(folder: Path, names: Sequence[str]) -> tuple[Pin, ...]:
    with _explained():
        stride = _stride(sum((folder / name).stat().st_size for name in names))
        with ThreadPoolExecutor(_FILES_AT_ONCE, "pin") as threads:
            return tuple(threads.map(lambda name: _pin(folder, name, stride), names))


def copy_file(folder: Path, pin: Pin, target: Path) -> None:
    """The copy gets its name only if it is whole, and is what was pinned."""
    with _explained():
        target.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(target) as copy, (folder / pin.name).open("rb") as file:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            if _digest(copy, 1) != pin.digest:
                raise changed(folder / pin.name)


class PinnedFiles(Files):
    """`pins` are all that were pinned together. Those of `names` are checked at once."""

    def __init__(self, folder: Path, pins: Sequence[Pin], names: Sequence[str]) -> None:
        super().__init__(folder)
        self._folder = folder
        self._pins = {pin.name: pin for pin in pins}
        self._stride = _stride(sum(pin.size for pin in pins))
        with ThreadPoolExecutor(_FILES_AT_ONCE, "pin") as threads:
            list(threads.map(self._check, names))

    def _check(self, name: str) -> None:
        """It costs one `stat`, unless the file has been touched since this process last hashed it."""
        if name not in self._pins:
            raise SetupError(f"{self._folder / name} is missing. Weights must be in safetensors files.")
        with _explained():
            found, pin = _pin(self._folder, name, self._stride), self._pins[name]
        if (found.size, found.digest) != (pin.size, pin.digest):
            raise changed(self._folder / name)

    def header(self, name: str) -> tuple[dict[str, Any], int]:
        self._check(name)
        return super().header(name)

    def read(self, name: str, block: Block, columns: range) -> np.ndarray:
        try:
            return super().read(name, block, columns)
        finally:
            self._check(name)  # A load takes minutes, in which the file may be replaced.


def _stride(total_bytes: int) -> int:
    """One in this many bytes is hashed."""
    return max(-(-total_bytes // _HASHED_BYTES), 1)


def _pin(folder: Path, name: str, stride: int) -> Pin:
    facts = (path := folder / name).stat()
    # A size and a time of modification can be copied, but the time of the last change can't be set.
    version = facts.st_dev, facts.st_ino, facts.st_size, facts.st_ctime_ns
    is_settled = abs(time.time_ns() - facts.st_ctime_ns) > _TICK_NS
    digest = _remembered_digest(path, stride, version if is_settled else object())
    return Pin(name, facts.st_size, digest, facts.st_mtime_ns if stride > 1 else 0)


@cached(LRUCache(4096), condition=threading.Condition())
def _remembered_digest(path: Path, stride: int, version: object) -> str:
    with path.open("rb", buffering=0) as file:
        return _digest(file, stride)


def _digest(file: Any, stride: int) -> str:
    if stride == 1:
        return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    for part in _parts(file):
        for piece in _sample(part, stride if part.start else 1):
            digest.update(os.pread(file.fileno(), len(piece), piece.start))
    return digest.hexdigest()


def _parts(file: IO[bytes]) -> list[range]:
    """The header, and then each tensor. Any other kind of file counts as one tensor."""
    size, start = os.fstat(file.fileno()).st_size, 8 + int.from_bytes(file.read(8), "little")
    if start <= min(size, LARGEST_HEADER):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # Loading will object.
            header = json.loads(file.read(start - 8))
            spans = sorted(entry["data_offsets"] for name, entry in header.items() if name != "__metadata__")
            return [range(start), *(range(size)[start + first : start + end] for first, end in spans)]
    return [range(8), range(8, size)]


def _sample(part: range, stride: int) -> list[range]:
    """Evenly spread pieces. The last one ends the tensor, since that is where new tokens get their rows."""
    count = -(-len(part) // (stride * _LARGEST_PIECE))
    size = max(-(-len(part) // (stride * max(count, 1))), _LEAST_PIECE)
    ends = (len(part) * number // count for number in range(1, count + 1))
    return [part[max(end - size, 0) : end] for end in ends]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Could not use {error.filename or 'a file'}: {error.strerror}.") from None
