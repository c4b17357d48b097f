"""The objects of one folder in gs://, s3:// or az://."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator, Buffer, Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from podline.runner.errors import SetupError
from podline.workers.sources.object_store import SCHEMES, open_store

_PIECE_BYTES = 8 << 20
_MOST_PIECES = 9000  # Stores take 10,000 for an upload.
_UPLOADS_AT_ONCE = 4


class Version(NamedTuple):
    name: str
    size: int
    etag: str | None


def split_url(url: str) -> tuple["ObjectFolder", str]:
    """The folder, and the object's name in it."""
    scheme, _, path = url.partition("://")
    if scheme not in SCHEMES:
        schemes = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise SetupError(f"{url} is neither a file nor in one of {schemes}.")
    folder, _, name = path.rpartition("/")
    if not (folder and name):
        raise SetupError(f"{url} names no object. Write it as {scheme}://BUCKET/NAME.")
    return ObjectFolder(f"{scheme}://{folder}"), name


def open_object(url: str) -> IO[bytes]:
    folder, name = split_url(url)
    if (version := folder.find(name)) is None:
        raise SetupError(f"Could not read {url}: there is no such object.")
    return folder.open(version)


class ObjectFolder:
    def __init__(self, url: str) -> None:
        self.url = url
        with self._explained("open", ""):
            self._store = open_store(url)

    def find(self, name: str) -> Version | None:
        with self._explained("read", name), contextlib.suppress(FileNotFoundError):
            found = self._store.get(name).meta
            return Version(name, found["size"], found["e_tag"])
        return None

    def list(self, subfolder: str) -> Sequence[Version]:
        with self._explained("list", subfolder):
            found = self._store.list_with_delimiter(subfolder)["objects"]
        return sorted(Version(each["path"], each["size"], each["e_tag"]) for each in found)

    def read(self, name: str) -> bytes | None:
        with self._explained("read", name), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.get(name).bytes())
        return None

    def read_range(self, version: Version, start: int, end: int) -> bytes:
        options: Any = {"range": (start, end), "if_match": version.etag}
        with self._explained("read", version.name):
            return bytes(self._store.get(version.name, options=options).bytes())

    def open(self, version: Version) -> IO[bytes]:
        return io.BufferedReader(
            RangeReader(partial(self.read_range, version), version.size),
            max(min(version.size, _PIECE_BYTES), 1),
        )

    def write(self, name: str, content: bytes) -> None:
        with self._explained("write", name):
            self._store.put(name, content, use_multipart=False)

    def create(self, name: str, content: bytes) -> bool:
        """False if someone else has. An earlier try of our own may have arrived without its answer."""
        with self._explained("write", name), contextlib.suppress(AlreadyExistsError, PreconditionError):
            self._store.put(name, content, mode="create")
            return True
        return self.read(name) == content

    def upload(self, name: str, pieces: Iterator[bytes], size: int) -> None:
        """The object appears whole, or not at all."""
        if size <= _PIECE_BYTES:
            return self.write(name, b"".join(pieces))

        async def fetched() -> AsyncIterator[bytes]:
            """On another thread, since obstore can't be called from within a call of its own."""
            while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
                yield piece

        async def put() -> None:
            piece_bytes = max(_PIECE_BYTES, size // _MOST_PIECES)
            await self._store.put_async(
                name, fetched(), chunk_size=piece_bytes, max_concurrency=_UPLOADS_AT_ONCE
            )

        with self._explained("write", name):
            asyncio.run(put())
        return None

    def delete(self, name: str) -> None:
        with self._explained("delete", name), contextlib.suppress(FileNotFoundError):
            self._store.delete(name)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except PreconditionError:
            raise SetupError(f"{self.url}/{name} has changed while the batch was running.") from None
        except (BaseError, OSError, ValueError) as error:
            raise SetupError(f"Could not {verb} {self.url}/{name}: {str(error).partition('\n')[0]}") from None


class RangeReader(io.RawIOBase):
    """A request for each piece, since one long download would time out while the batch works."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size = read_range, size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Buffer) -> int:
        room = memoryview(buffer)
        if (count := min(len(room), self._size - self._offset)) <= 0:
            return 0
        room[:count] = self._read_range(self._offset, self._offset + count)
        self._offset += count
        return count
