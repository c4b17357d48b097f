"""How speed follows the number of stages, the longest allowed sequence and the real context."""

import argparse
import json
import os
import random
from statistics import median

from benchmarks.throughput import WORKLOADS, Workload, run_round
from benchmarks.tools.load import Target, random_prompt
from benchmarks.tools.server import MODEL, pin, podline_serve

SHORT_LIMIT, LONG_LIMIT = 8192, 81920
SHORT_CONTEXT, LONG_CONTEXT = 400, 4000


def compare(name: str, targets: list[Target], workload: Workload, rounds: int) -> None:
    """The first target's speed against the second's, which take turns."""
    dice, speeds = random.Random(), []
    for _ in range(rounds):
        prompts = [random_prompt(workload.prompt_tokens, dice) for _ in range(workload.clients)]
        speeds.append([run_round(target, workload, prompts).tokens_per_second for target in targets])
    first, second = map(median, zip(*speeds, strict=True))
    ratio = median(one / other for one, other in speeds)
    print(f"{name}: {first:.1f} against {second:.1f} tokens/s, ratio {ratio:.2f}", flush=True)


def compare_contexts(target: Target) -> None:
    dice = random.Random()
    short, long = (
        median(target.generate(random_prompt(length, dice), 64).gaps)
        for length in (SHORT_CONTEXT, LONG_CONTEXT)
    )
    print(
        f"A token after {LONG_CONTEXT} others: {1000 * long:.1f} ms, and after {SHORT_CONTEXT} "
        f"{1000 * short:.1f} ms, ratio {long / short:.2f}",
        flush=True,
    )


def pin_stages(target: Target) -> None:
    (replica,) = target.replicas()
    for core, stage in zip(sorted(os.sched_getaffinity(0)), replica["stages"], strict=False):
        pin(stage["hosts"][0]["pid"], core)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, rounds = arguments.model, arguments.rounds
    with podline_serve(model, "--max-model-len", str(SHORT_LIMIT)) as plain:
        one = Target(plain.url)
        compare_contexts(one)
        positions = json.dumps({"max_position_embeddings": LONG_LIMIT})
        with podline_serve(model, "--max-model-len", str(LONG_LIMIT), "--hf-overrides", positions) as roomy:
            name = f"One stream with --max-model-len {LONG_LIMIT} against {SHORT_LIMIT}"
            compare(name, [Target(roomy.url), one], WORKLOADS["decode"], 3 * rounds)
        with podline_serve(model, "--pipeline-parallel-size", "2") as staged:
            targets = [Target(staged.url), one]
            for target in targets:
                pin_stages(target)
            compare(
                "16 clients on two stages against one, a core each", targets, WORKLOADS["16 clients"], rounds
            )


if __name__ == "__main__":
    main()
