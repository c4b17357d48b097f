"""The time from `podline serve` to its first answer, and from the kill of a stage to its replica's next."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.tools.load import Target
from benchmarks.tools.server import MODEL, run_server
from podline.workers.sources.source import ModelSource

_COMMAND = "from importlib.metadata import entry_points as e; e(name='podline')['podline'].load()()"


def time_server(python: str, model: str, cache: Path) -> tuple[float, float]:
    """The seconds of its start, and of its recovery."""
    start = time.perf_counter()
    with run_server([python, "-P", "-c", _COMMAND, "serve", model, "--compile-cache", str(cache)]) as server:
        target = Target(server.url)
        assert target.generate("Hello", 1).count
        started = time.perf_counter()
        os.kill(target.replicas()[0]["stages"][0]["hosts"][0]["pid"], signal.SIGKILL)
        assert target.generate("Hello", 1).count  # It waits in the ingress until the replica is back.
        return started - start, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--against", metavar="PYTHON", help="That of another install, which takes turns.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ModelSource.find(arguments.model).checkpoint()
    installs = {"ours": sys.executable} | ({"other": arguments.against} if arguments.against else {})
    with tempfile.TemporaryDirectory() as caches:
        seconds = np.array(
            [
                [
                    time_server(python, arguments.model, Path(caches, name))
                    for name, python in installs.items()
                ]
                for _ in range(1 + arguments.rounds)
            ]
        )
    rows = {
        "a cold start": seconds[:1, :, 0],
        "a warm start": seconds[1:, :, 0],
        "a recovery": seconds[1:, :, 1],
    }
    for title, rounds in rows.items():
        medians = ", ".join(
            f"{name} {each:.1f} s" for name, each in zip(installs, np.median(rounds, 0), strict=True)
        )
        ratio = f"; ratio {np.median(rounds[:, 0] / rounds[:, 1]):.2f}" if arguments.against else ""
        print(f"{title}: {medians}{ratio}")


if __name__ == "__main__":
    main()
