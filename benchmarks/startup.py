"""The time from `podline serve` to its first answer, with a cold and a warm compile cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.tools.load import Target
from benchmarks.tools.server import MODEL, podline_serve
from podline.workers.host.environment import VLLM_ENVIRONMENT
from podline.workers.sources.source import ModelSource

_VLLM = "import vllm.entrypoints.launchers.app, vllm.v1.engine.async_llm"


def import_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _VLLM], env=os.environ | VLLM_ENVIRONMENT, check=True, timeout=300)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    ModelSource.find(model).checkpoint()
    unit = min(import_seconds() for _ in range(2))
    print(f"Importing vLLM's server: {unit:.1f} s")
    compiling = []
    with tempfile.TemporaryDirectory() as cache:
        for name in ("Cold", "Warm"):
            start = time.perf_counter()
            with podline_serve(model, "--compile-cache", cache) as server:
                target = Target(server.url)
                target.generate("Hello", 1)
                seconds = time.perf_counter() - start
                compiling.append(target.replicas()[0]["stages"][0]["hosts"][0]["compile_seconds"])
            print(
                f"{name}: first answer after {seconds:.1f} s, or {seconds / unit:.1f} imports; "
                f"compiling took {compiling[-1]:.1f} s",
                flush=True,
            )
    print(f"Warm compiling took {compiling[1] / compiling[0]:.0%} of cold")


if __name__ == "__main__":
    main()
