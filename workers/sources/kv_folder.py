"""The files of --kv-offloading-dir, on a disk or in an object store. All faults are raised as OSError.

A page is a folder named by a hash, with a file for each tile. A file is the tile's bytes, between a header
that says what it is and a checksum of both.
"""

import contextlib
import hashlib
import itertools
import os
import re
import secrets
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from obstore.exceptions import BaseError

from podline.runner.errors import SetupError
from podline.workers.protocol.kv_tiers import Tile
from podline.workers.sources.disk import written_whole
from podline.workers.sources.object_store import SCHEME_LIST, SCHEMES, open_store
from podline.workers.sources.source import is_url

FORMAT = b"podline-kv 1\n"
LEVELS = 2  # of folders that are named by one hex digit
_OURS = "podline-kv"  # Nothing outside this subfolder is ever touched.
_RETRY_SECONDS = 1  # A page that is late is computed instead.
_DELETED_AT_ONCE = 1000


class File(NamedTuple):
    name: str  # within the folder
    size: int
    written_at: float


class KVFolder(Protocol):
    def identify(self) -> str:
        """The same on two hosts only if they see the same files."""

    def read(self, name: str) -> bytes: ...
    def write(self, name: str, content: bytes) -> None:
        """A reader gets the file whole, or not at all."""

    def files_under(self, prefix: str) -> list[File]: ...
    def delete(self, names: Sequence[str]) -> None: ...


def check_folder_name(name: str) -> None:
    if is_url(name) and name.partition("://")[0] not in SCHEMES:
        raise SetupError(f"--kv-offloading-dir {name} is neither a folder nor in one of {SCHEME_LIST}.")


def open_folder(name: str) -> KVFolder:
    return _InStore(f"{name.rstrip('/')}/{_OURS}") if is_url(name) else _OnDisk(Path(name) / _OURS)


def page_name(namespace: bytes, block_hash: bytes) -> str:
    digest = hashlib.sha256(namespace + block_hash).hexdigest()
    return "/".join([*digest[:LEVELS], digest[LEVELS:48]])


def file_name(page: str, tile: Tile) -> str:
    layers, heads = tile
    return f"{page}/{layers.start}-{layers.stop}.{heads.start}-{heads.stop}"


def tile_of(name: str) -> Tile | None:
    if match := re.fullmatch(r".*/(\d{1,4})-(\d{1,4})\.(\d{1,4})-(\d{1,4})", name):
        first_layer, last_layer, first_head, last_head = map(int, match.groups())
        return Tile(range(first_layer, last_layer), range(first_head, last_head))
    return None


def write_tile(folder: KVFolder, name: str, content: memoryview) -> None:
    header = _header(name)
    folder.write(name, b"".join([header, content, zlib.crc32(content, zlib.crc32(header)).to_bytes(4)]))


def read_tile(folder: KVFolder, name: str, size: int) -> memoryview:
    """A damaged file is deleted, so that it is a miss from then on."""
    header, stored = _header(name), memoryview(folder.read(name))
    body, checksum = stored[:-4], int.from_bytes(stored[-4:])
    if len(body) != len(header) + size or body[: len(header)] != header or zlib.crc32(body) != checksum:
        folder.delete([name])
        raise OSError(f"the file {name} of --kv-offloading-dir is damaged")
    return body[len(header) :]


def _header(name: str) -> bytes:
    """With the name, so that no file can pass for another."""
    return FORMAT + name.encode() + b"\n"


class _OnDisk:
    def __init__(self, root: Path) -> None:
        self._root = root

    def identify(self) -> str:
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # A link is made atomically, and even on a full disk.
                (self._root / "id").symlink_to(secrets.token_hex(8))
            return os.readlink(self._root / "id")
        except OSError as error:
            raise SetupError(f"--kv-offloading-dir can't be used: {error}") from None

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        path = self._root / name
        self._root.mkdir(0o700, exist_ok=True)  # It may be deleted at any time.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with written_whole(path) as file:
            file.write(content)

    def files_under(self, prefix: str) -> list[File]:
        files = []
        for folder, _, names in (self._root / prefix).walk():
            for path in map(folder.joinpath, names) if folder != self._root else ():
                with contextlib.suppress(FileNotFoundError):
                    facts = path.stat()
                    files.append(File(str(path.relative_to(self._root)), facts.st_size, facts.st_mtime))
        return files

    def delete(self, names: Sequence[str]) -> None:
        for path in map(self._root.joinpath, names):
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It has other tiles still.
                path.parent.rmdir()


class _InStore:
    def __init__(self, url: str) -> None:
        self._url = url
        self._store = open_store(url, _RETRY_SECONDS)

    def identify(self) -> str:
        return self._url

    def read(self, name: str) -> bytes:
        with _as_os_error():
            return bytes(self._store.get(name).bytes())

    def write(self, name: str, content: bytes) -> None:
        with _as_os_error():
            self._store.put(name, content, use_multipart=False)

    def files_under(self, prefix: str) -> list[File]:
        with _as_os_error():
            found = self._store.list(prefix or None).collect()
        return [File(each["path"], each["size"], each["last_modified"].timestamp()) for each in found]

    def delete(self, names: Sequence[str]) -> None:
        for batch in itertools.batched(names, _DELETED_AT_ONCE):
            with _as_os_error():
                self._delete(batch)

    def _delete(self, names: Sequence[str]) -> None:
        """A file that another replica has just swept ends a batch, so its halves are then tried apart."""
        try:
            self._store.delete(list(names))
        except FileNotFoundError:
            if middle := len(names) // 2:
                self._delete(names[:middle])
                self._delete(names[middle:])


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from None
