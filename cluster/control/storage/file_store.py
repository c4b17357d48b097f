"""The bytes of tenants' files, in a folder or an object store. All faults are raised as OSError.

A file is a folder of pieces, each written by itself, so an upload outlasts the controller.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from shutil import disk_usage
from typing import IO, Any

from obstore.exceptions import BaseError
from obstore.store import LocalStore

from podline.cluster.batch.objects import RangeReader
from podline.cluster.state.storage_calls import PIECE_BYTES
from podline.workers.sources.object_store import open_store
from podline.workers.sources.source import is_url

_RESERVE = 1 << 30  # bytes of a disk, for Ray and the database
_RETRY_SECONDS = 10


class FileStore:
    def __init__(self, place: str, folder: str) -> None:
        """A relative `place` starts from `folder`."""
        self._place, self._root = place, None if is_url(place) else Path(folder, Path(place).expanduser())

    @cached_property
    def _store(self) -> Any:
        """Not before it is needed, since most servers never get a file."""
        if self._root is None:
            return open_store(self._place, _RETRY_SECONDS)
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        return LocalStore(self._root)

    def write(self, file: str, number: int, content: bytes) -> None:
        with _as_os_error():
            store, name = self._store, _name_of(file, number)
            if self._root:
                if disk_usage(self._root).free < _RESERVE + len(content):
                    raise OSError(f"{self._root} has less than {_RESERVE >> 30} GiB free")
                (self._root / file).mkdir(0o700, exist_ok=True)
            store.put(name, content, use_multipart=False)
        if self._root:
            for path in self._root / name, self._root / file, self._root:
                _sync(path)

    def read(self, file: str, start: int, end: int) -> bytes:
        parts = []
        for number in range(start // PIECE_BYTES, -(-end // PIECE_BYTES)):
            first, last = max(start - number * PIECE_BYTES, 0), min(end - number * PIECE_BYTES, PIECE_BYTES)
            with _as_os_error():
                parts.append(self._store.get_range(_name_of(file, number), start=first, end=last))
        if len(content := b"".join(parts)) != end - start:
            raise FileNotFoundError(f"a piece of {file} is too short")
        return content

    def open(self, file: str, size: int) -> IO[bytes]:
        return io.BufferedReader(RangeReader(partial(self.read, file), size), PIECE_BYTES)

    def erase(self, file: str) -> None:
        with _as_os_error():
            for piece in self._store.list(file).collect():
                self._store.delete(piece["path"])
        if self._root:
            with contextlib.suppress(FileNotFoundError):
                for leftover in (self._root / file).iterdir():  # A kill can leave one that is half written.
                    leftover.unlink()
                (self._root / file).rmdir()


def _name_of(file: str, number: int) -> str:
    return f"{file}/{number:06}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (BaseError, ValueError) as error:
        raise OSError(str(error).partition("\n")[0]) from None
