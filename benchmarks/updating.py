"""How long a JAX trainer's update takes, as arrays and through a folder, and what it costs in memory."""

import argparse
import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.flax import load_file
from transformers.utils import cached_file

from benchmarks.tools.server import podline_serve
from podline.cluster.training import update_weights

_KEY = "for-admins"
_LAYOUT = "--replicas 2 --pipeline-parallel-size 2 --tensor-parallel-size 2"
_SMALL = "--max-model-len 256 --max-num-seqs 2 --max-num-batched-tokens 16 --num-gpu-blocks-override 32"


@contextlib.contextmanager
def growth_of(processes: Sequence[psutil.Process]) -> Iterator[list[int]]:
    """The most that each one's resident memory has grown, in bytes."""
    before, most, done = (
        [each.memory_info().rss for each in processes],
        [0] * len(processes),
        threading.Event(),
    )

    def watch() -> None:
        while not done.wait(0.02):
            now = (each.memory_info().rss - first for each, first in zip(processes, before, strict=True))
            most[:] = map(max, most, now)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield most
    finally:
        done.set()
        watcher.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    quarters = NamedSharding(jax.make_mesh((4,), ("fsdp",)), P("fsdp"))
    arrays = jax.device_put(load_file(str(cached_file(given.model, "model.safetensors"))), quarters)
    sizes = [each.nbytes for each in arrays.values()]
    print(
        f"{len(sizes)} tensors, {sum(sizes) / 1e6:.0f} MB in all and {max(sizes) / 1e6:.0f} MB in the largest"
    )
    flags = *f"{_LAYOUT} {_SMALL} --enforce-eager".split(), "--admin-key", _KEY
    with podline_serve(given.model, *flags) as server, tempfile.TemporaryDirectory() as scratch:
        family = psutil.Process(server.process.pid).children(recursive=True)
        living = (each for each in family if each.status() != psutil.STATUS_ZOMBIE)
        ingress = next(each for each in living if ":podline:ingress" in " ".join(each.cmdline()))
        seconds: dict[str, list[float]] = {"arrays": [], "folder": []}
        for turn in range(given.rounds):
            for way, times in seconds.items():
                options: Any = {"folder": Path(scratch, str(turn))} if way == "folder" else {}
                arrays = jax.block_until_ready({name: each * 1.01 for name, each in arrays.items()})
                os.sync()
                time.sleep(3)  # Each version is probed.
                with growth_of([psutil.Process(), ingress]) as growth:
                    start = time.monotonic()
                    update_weights(server.url, arrays, admin_key=_KEY, **options)
                    times.append(time.monotonic() - start)
                grown = "the trainer grew by {:.0f} MB, the ingress by {:.0f} MB".format(
                    *(x / 1e6 for x in growth)
                )
                print(f"{way}: {times[-1]:.2f} s, and {grown}", flush=True)
        as_arrays, by_folder = map(statistics.median, seconds.values())
        print(
            f"Medians: {as_arrays:.2f} s and {by_folder:.2f} s, which is {as_arrays / by_folder:.2f} times."
        )


if __name__ == "__main__":
    main()
