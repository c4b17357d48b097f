"""The time from `podline serve` to its first answer, with a cold and a warm compile cache."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.tools.load import Target
from benchmarks.tools.server import MODEL, run_server
from podline.workers.sources.source import ModelSource

_COMMAND = "from importlib.metadata import entry_points as e; e(name='podline')['podline'].load()()"


def first_answer(python: str, model: str, cache: Path) -> tuple[float, float]:
    """With the seconds of it in which the stage was getting its programs."""
    start = time.perf_counter()
    with run_server([python, "-P", "-c", _COMMAND, "serve", model, "--compile-cache", str(cache)]) as server:
        (target := Target(server.url)).generate("Hello", 1)
        return time.perf_counter() - start, target.replicas()[0]["stages"][0]["hosts"][0]["compile_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--against", metavar="PYTHON", help="That of another install, which takes turns.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ModelSource.find(arguments.model).checkpoint()
    installs = {"ours": sys.executable} | ({"other": arguments.against} if arguments.against else {})
    ratios = defaultdict(list)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as caches:
            for state in ("cold", "warm"):
                seconds = {}
                for name, python in installs.items():
                    seconds[name], compiling = first_answer(python, arguments.model, Path(caches, name))
                    print(f"{state}, {name}: {seconds[name]:.1f} s, compiling {compiling:.1f} s", flush=True)
                if arguments.against:
                    ratios[state].append(seconds["ours"] / seconds["other"])
    for state, each in ratios.items():
        print(
            f"{state}, ours / other: {statistics.median(each):.2f}, from {min(each):.2f} to {max(each):.2f}"
        )


if __name__ == "__main__":
    main()
