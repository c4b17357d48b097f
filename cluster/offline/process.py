"""The caller's hold on a private server. Ray, JAX and vLLM stay in that other process."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from podline.cluster.offline.messages import (
    Availability,
    Description,
    Event,
    Invocation,
    LaunchFailed,
    Note,
    Ready,
)
from podline.runner.errors import SetupError

STOP_SECONDS = 30
_COMMAND = sys.executable, "-P", "-m", "podline.cluster.offline.server"


class ServerProcess:
    """It ends with `close`, with this object, or with this process."""

    def __init__(self, invocation: Invocation, say: Callable[[str], None]) -> None:
        message = msgspec.json.encode(invocation) + b"\n"
        reading, writing = os.pipe()
        try:
            process = subprocess.Popen(
                [*_COMMAND, str(writing), str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[writing],
                start_new_session=True,  # A Ctrl-C is the caller's to handle.
            )
        finally:
            os.close(writing)
        self.news = News(reading, process, say)
        self._stop = weakref.finalize(self, _stop, process, os.getpid())
        with contextlib.suppress(BrokenPipeError):  # Its end is reported to whoever waits for it.
            process.stdin.write(message)  # type: ignore[union-attr]
            process.stdin.flush()  # type: ignore[union-attr]

    @property
    def made_with(self) -> dict[str, str]:
        """Waits until the model's files are known."""
        return self._await(self.news.description).made_with

    @property
    def ready(self) -> Ready:
        """Waits until it serves."""
        return self._await(self.news.ready)

    def _await[Result](self, event: Future[Result]) -> Result:
        try:
            return event.result()  # The server has deadlines of its own, and waits out a shortage of slices.
        except BaseException:
            self.close()
            raise

    @property
    def is_closed(self) -> bool:
        return not self._stop.alive

    def close(self) -> None:
        self._stop()


class News:
    """What the server has last said, which a thread keeps up to date."""

    def __init__(self, pipe: int, process: subprocess.Popen[bytes], say: Callable[[str], None]) -> None:
        self.description: Future[Description] = Future()
        self.ready: Future[Ready] = Future()
        self.availability = Availability([], 0)
        self.changed_at = time.monotonic()  # when it last began or ceased to answer
        self.end: str | None = None  # why it has ended
        threading.Thread(target=self._listen, args=(pipe, process, say), name="podline", daemon=True).start()

    def _listen(self, pipe: int, process: subprocess.Popen[bytes], say: Callable[[str], None]) -> None:
        decoder, cause = msgspec.json.Decoder(Event), None
        with open(pipe, "rb") as lines, contextlib.suppress(msgspec.DecodeError):  # Killed within a line.
            for line in lines:
                match event := decoder.decode(line):
                    case Note():
                        with contextlib.suppress(OSError, ValueError):  # Nobody reads stderr any more.
                            say(event.text)
                    case Availability():
                        if bool(event.sockets) != bool(self.availability.sockets):
                            self.changed_at = time.monotonic()
                        self.availability = event
                    case Description():
                        self.description.set_result(event)
                    case Ready():
                        self.ready.set_result(event)
                    case LaunchFailed():
                        cause = event.cause
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        self.end = cause or f"The model's server has ended, with exit code {process.returncode}."
        for awaited in (self.description, self.ready):
            if not awaited.done():
                awaited.set_exception(SetupError(self.end))


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the caller is exiting.
        return
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # Its reapers see to the rest.
    finally:
        with contextlib.suppress(OSError):
            process.stdin.close()  # type: ignore[union-attr]


def allow_open_files(count: int) -> int:
    """Raises this process's soft limit if that is needed, and returns how many it may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(count, hard), hard))
    return min(soft, count)
