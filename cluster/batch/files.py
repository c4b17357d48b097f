"""A batch's input and output on a disk."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from podline.cluster.batch.rows import is_torn
from podline.runner.errors import SetupError

_SYNC_SECONDS = 5
_LONGEST_ROW = 1 << 31


@contextlib.contextmanager
def open_input(path: str, spool_folder: str | None) -> Iterator[IO[bytes]]:
    """It is read twice, so a pipe is first copied to a file that has no name."""
    with contextlib.ExitStack() as held:
        with explained(f"read {path}"):
            file: IO[bytes] = held.enter_context(open(path, "rb"))
        if not file.seekable():
            with explained(f"keep {path} in {spool_folder or tempfile.gettempdir()}"):
                pipe, file = file, held.enter_context(tempfile.TemporaryFile(dir=spool_folder))
                shutil.copyfileobj(pipe, file)
        yield file


def is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


class FileOutput:
    """Each row is appended at once. The lock is on the file itself, so it holds under any other name."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._synced_at = time.monotonic()
        self._rows_end: int | None = None  # if a torn row follows
        self._lacks_newline = False
        with explained(f"write {path}"):
            if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
                raise SetupError(f"The output must be a file, from which a batch can resume. {path} is not.")
            if any(is_same_file(path, f"/dev/fd/{stream}") for stream in (1, 2)):
                raise SetupError(
                    f"This command's messages go to {path}, so its rows can't. Don't redirect there."
                )
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._descriptor)
                raise SetupError(f"Another run is writing {path}.") from None

    def earlier_rows(self) -> Iterator[bytes]:
        """It changes nothing, since the caller may yet refuse the file."""
        with explained(f"resume {self._path}"), open(self._descriptor, "rb", closefd=False) as file:
            end = 0
            for text in iter(lambda: file.readline(_LONGEST_ROW), b""):
                if is_torn(text):
                    self._rows_end = end
                    break
                end, self._lacks_newline = file.tell(), not text.endswith(b"\n")
                yield text

    def write(self, row: bytes) -> None:
        with explained(f"write {self._path}"):
            self._mend_end()
            while row:
                row = row[os.write(self._descriptor, row) :]
            if time.monotonic() > self._synced_at + _SYNC_SECONDS:
                self._sync()

    def finish(self) -> None:
        with explained(f"write {self._path}"):
            self._mend_end()
            self._sync()

    def close(self) -> None:
        os.close(self._descriptor)

    def _mend_end(self) -> None:
        if self._rows_end is not None:
            os.ftruncate(self._descriptor, self._rows_end)
        if self._lacks_newline:
            os.write(self._descriptor, b"\n")
        self._rows_end, self._lacks_newline = None, False

    def _sync(self) -> None:
        if not is_same_file(self._path, f"/dev/fd/{self._descriptor}"):
            raise SetupError(f"{self._path} was replaced or deleted, and lacks the rows that came since.")
        os.fsync(self._descriptor)
        self._synced_at = time.monotonic()


@contextlib.contextmanager
def explained(task: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Could not {task}: {error.strerror}.") from None
