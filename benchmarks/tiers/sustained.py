"""Long prefixes churn through all tiers, each of which is too small for them. Memory must stay flat."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.tools.idle_model import VOCABULARY, save_idle_model
from benchmarks.tools.load import Target, at_once
from benchmarks.tools.server import podline_serve

PREFIXES, CLIENTS, ROUNDS = 24, 4, 8
# A page of the idle model is 2 KiB, and the prefixes have 16,000 of them.
FLAGS = "--num-gpu-blocks-override=2400", "--kv-offloading-size=0.01", "--kv-offloading-dir-size=0.025"


def tokens(count: int, dice: random.Random) -> list[int]:
    return dice.choices(range(3, VOCABULARY), k=count)


def load(target: Target, prefixes: list[list[int]], seconds: float) -> int:
    end = time.monotonic() + seconds

    def keep_asking(_: int) -> int:
        dice, count = random.Random(), 0
        while time.monotonic() < end:
            answer = target.generate(dice.choice(prefixes) + tokens(100, dice), 8)
            assert answer.count == 8, answer.error
            count += 1
        return count

    return sum(at_once(keep_asking, range(CLIENTS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=160)
    seconds, dice = parser.parse_args().seconds, random.Random(0)
    prefixes = [tokens(dice.randint(8192, 13_000), dice) for _ in range(PREFIXES)]
    with tempfile.TemporaryDirectory() as folder:
        model, pages = save_idle_model(Path(folder, "model"), context=16384), Path(folder, "pages")
        with podline_serve(model, *FLAGS, f"--kv-offloading-dir={pages}") as server:
            target, root = Target(server.url), psutil.Process(server.process.pid)
            for _ in range(ROUNDS):
                count = load(target, prefixes, seconds / ROUNDS)
                time.sleep(1)
                memory = sum(each.memory_full_info().pss for each in root.children(recursive=True))
                stored = sum(file.stat().st_size for file in pages.glob("*/?/?/*/[0-9]*"))
                hits = target.metric("podline:kv_tier_hit_tokens_total")
                print(
                    f"{count} requests; memory {memory >> 20} MiB; "
                    f"folder {stored / 2**20:.1f} MiB; {hits:,.0f} tokens hit so far",
                    flush=True,
                )


if __name__ == "__main__":
    main()
