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
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.tools.server import MODEL, podline_serve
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


def save_model(folder: Path, layers: int) -> None:
    """With random weights, and the layers of a model of 0.5B."""
    sizes: Any = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": layers,
        "vocab_size": 49152,
    }
    config = LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def measure(scratch: Path, layers: int, rounds: int) -> None:
    save_model(model := scratch / "model", layers)
    quarters = NamedSharding(jax.make_mesh((4,), ("fsdp",)), P("fsdp"))
    arrays = jax.device_put(load_file(model / "model.safetensors"), quarters)
    sizes = [each.nbytes for each in arrays.values()]
    print(
        f"{len(sizes)} tensors, {sum(sizes) / 1e6:.0f} MB in all and {max(sizes) / 1e6:.0f} MB in the largest"
    )
    flags = *f"{_LAYOUT} {_SMALL} --enforce-eager".split(), "--admin-key", _KEY
    with podline_serve(str(model), *flags) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        living = (each for each in family if each.status() != psutil.STATUS_ZOMBIE)
        ingress = next(each for each in living if ":podline:ingress" in " ".join(each.cmdline()))
        seconds: dict[str, list[float]] = {"arrays": [], "folder": []}
        for way, times in seconds.items():  # Each is a loop, as a trainer's would be.
            for turn in range(rounds):
                options: Any = {"folder": scratch / str(turn)} if way == "folder" else {}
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    jax.config.update("jax_num_cpu_devices", 4)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), **vars(parser.parse_args()))
