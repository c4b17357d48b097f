"""One prefill and one decode replica: how fast pages move, and what long prompts do to running streams."""

import argparse
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.tools.bare_transfer import bare_transfer
from benchmarks.tools.load import Target, percentile, random_prompt
from benchmarks.tools.server import MODEL, pin, podline_serve

STREAMS, STREAM_TOKENS = 4, 300
LONG_PROMPT, PROMPT_EVERY_SECONDS = 768, 4.0


def compare_with_bare_transfer(target: Target, rounds: int) -> None:
    """Ours is timed from the decode replica's asking until it has the pages, so it includes the gather."""
    dice, series = random.Random(0), ("podline:kv_transfer_bytes_total", "podline:kv_transfer_seconds_total")
    pairs = []
    with bare_transfer() as move:
        for _ in range(1 + rounds):
            before = [target.metric(name) for name in series]
            target.generate(random_prompt(1024, dice), 1)
            time.sleep(0.6)  # For the replica's next status.
            size, seconds = (target.metric(name) - start for name, start in zip(series, before, strict=True))
            pairs.append((size / seconds, size / move(int(size))))
    ours, bare = map(median, zip(*pairs[1:], strict=True))
    ratio = median(ours / bare for ours, bare in pairs[1:])
    print(
        f"{size / 1e6:.0f} MB of pages: {ours / 1e9:.2f} GB/s, bare {bare / 1e9:.2f} GB/s, ratio {ratio:.2f}"
    )


def pin_replicas(target: Target) -> None:
    for core, replica in zip(sorted(os.sched_getaffinity(0)), target.replicas(), strict=False):
        for pid in [replica["pid"], *(host["pid"] for stage in replica["stages"] for host in stage["hosts"])]:
            pin(pid, core)


def measure_gaps(name: str, target: Target) -> None:
    pin_replicas(target)
    dice = random.Random(1)
    with ThreadPoolExecutor(64) as pool:
        streams = [
            pool.submit(target.generate, random_prompt(16, dice), STREAM_TOKENS) for _ in range(STREAMS)
        ]
        prompts = []
        time.sleep(1)
        while not all(stream.done() for stream in streams):
            prompts.append(pool.submit(target.generate, random_prompt(LONG_PROMPT, dice), 1))
            time.sleep(PROMPT_EVERY_SECONDS)
    gaps = [1000 * gap for stream in streams for gap in stream.result().gaps]
    first_token = median(prompt.result().first_token_seconds for prompt in prompts)
    print(
        f"{name:18} gap p50 {percentile(gaps, 0.5):.0f} ms, p99 {percentile(gaps, 0.99):.0f} ms, "
        f"longest {max(gaps):.0f} ms; a long prompt's first token {first_token:.1f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only-transfer", action="store_true")
    arguments = parser.parse_args()
    with podline_serve(arguments.model, "--prefill", "replicas=1", "--decode", "replicas=1") as server:
        compare_with_bare_transfer(Target(server.url), arguments.rounds)
        if arguments.only_transfer:
            return
        measure_gaps("prefill + decode", Target(server.url))
    with podline_serve(arguments.model, "--replicas", "2") as server:
        measure_gaps("two plain", Target(server.url))


if __name__ == "__main__":
    main()
