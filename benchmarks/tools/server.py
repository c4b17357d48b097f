"""Runs `podline serve` on loopback for as long as a measurement or a test needs it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from podline.workers.host.address import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PODLINE = sys.executable, "-m", "podline.cluster.cli"
_START_SECONDS, _STOP_SECONDS = 900, 90


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    console: Path


def pin(pid: int, core: int) -> None:
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {core})


def podline_serve(model: str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    return run_server([*PODLINE, "serve", model, *flags])


@contextlib.contextmanager
def run_server(command: Sequence[str], sign: str = "\nServing ") -> Iterator[Server]:
    """`sign` is what it prints when it is ready."""
    port = free_port()
    command = [*command, "--port", str(port)]
    with tempfile.NamedTemporaryFile(prefix="podline-console-") as console:
        process = subprocess.Popen(command, stdout=console, stderr=subprocess.STDOUT)
        server = Server(f"http://127.0.0.1:{port}", process, Path(console.name))
        try:
            deadline = time.monotonic() + _START_SECONDS
            while sign not in (said := server.console.read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{said}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
            process.wait(_STOP_SECONDS)
