"""Gets a stage its programs: several at a time, and each from whichever host has compiled it first."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from filelock import FileLock, Timeout
from jax.stages import Compiled, Lowered

from podline.runner.programs import Key, Programs
from podline.workers.stage.compile_store import StoredPrograms

_MOST_AT_ONCE = 16  # The compiler takes gigabytes for a large program.
_MOST_WAITING = 256
_POLL_SECONDS = 1
_PATIENCE = 600  # seconds, for a host that has begun a program and may have frozen


class Compiler:
    def __init__(self, programs: Programs, stored: StoredPrograms, cpus: int) -> None:
        self._programs = programs
        self._stored = stored
        self._at_once = min(cpus, _MOST_AT_ONCE)
        self._turns = threading.Semaphore(self._at_once)

    def load_stored(self) -> None:
        keys = self._stored.present()
        with ThreadPoolExecutor(self._at_once, "load") as threads:
            loaded = dict(zip(keys, threads.map(self._stored.load, keys), strict=True))
        self._programs.compiled |= {key: program for key, program in loaded.items() if program}

    def compile_all(self, call_each: Callable[[], None], report: Callable[[str, float], None]) -> None:
        """`call_each` is only traced. Compiling, which frees Python's lock, goes on beside that."""
        coming: dict[Future[Compiled], Key] = {}
        threads = ThreadPoolExecutor(_MOST_WAITING, "compile")

        def submit(key: Key, lowered: Lowered) -> None:
            coming[threads.submit(self._obtain, key, lowered)] = key
            report(f"{sum(future.done() for future in coming)} programs so far", 0)

        try:
            with self._programs.dry_run(submit):
                call_each()
            for number, future in enumerate(as_completed(coming), 1):
                self._programs.compiled[coming[future]] = future.result()
                report(f"{number} of {len(coming)}", number / len(coming))
        finally:
            threads.shutdown(wait=False)

    def _obtain(self, key: Key, lowered: Lowered) -> Compiled:
        """Hosts that start together thus divide the programs among themselves."""
        give_up = time.monotonic() + _PATIENCE
        while True:
            with self._turns:
                if program := self._stored.load(key):
                    return program
                with self._claim(key) as is_ours:
                    if is_ours or time.monotonic() > give_up:
                        if (program := self._stored.load(key)) is None:  # It may have come just now.
                            self._stored.keep(key, program := lowered.compile())
                        return program
            time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def _claim(self, key: Key) -> Iterator[bool]:
        """False while another host holds the claim, which ends with its process."""
        with contextlib.ExitStack() as held:
            is_ours = True
            try:
                if path := self._stored.path(key):
                    held.enter_context(FileLock(f"{path}.lock", timeout=0))
            except Timeout:
                is_ours = False
            except OSError:  # In a read-only folder, each host compiles for itself.
                pass
            yield is_ours
