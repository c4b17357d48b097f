"""One stream with `--quantization int4` and in bfloat16.

The servers are started in turns, since even an idle one takes a share of two cores that would show.
"""

import argparse
import random
from statistics import median

from benchmarks.throughput import WORKLOADS, run_round
from benchmarks.tools.load import Target, random_prompt
from benchmarks.tools.server import podline_serve

_ANSWERS = 5


def tokens_per_second(model: str, quantization: str) -> float:
    workload, rng = WORKLOADS["decode"], random.Random(0)
    with podline_serve(model, "--quantization", quantization) as server:
        target = Target(server.url)
        prompts = [random_prompt(workload.prompt_tokens, rng) for _ in range(_ANSWERS)]
        return median(run_round(target, workload, [prompt]).tokens_per_second for prompt in prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, ratios = parser.parse_args(), []
    for _ in range(arguments.rounds):
        narrow, wide = (tokens_per_second(arguments.model, each) for each in ("int4", "auto"))
        print(f"int4: {narrow:.1f} tokens/s, bfloat16: {wide:.1f}", flush=True)
        ratios.append(narrow / wide)
    print(f"ratio: {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
