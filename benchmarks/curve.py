"""Plots latency against throughput for a running server and its peer, as the number of clients rises."""

import argparse
import random

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.throughput import Workload, run_round
from benchmarks.tools.load import Target, random_prompt

CLIENTS = (1, 2, 4, 8, 16)
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("peer")
    parser.add_argument("--output", default="docs/latency.svg")
    arguments = parser.parse_args()
    targets, dice = {"Podline": Target(arguments.url), "llama.cpp": Target(arguments.peer)}, random.Random()
    points: dict[str, list[tuple[float, float]]] = {name: [] for name in targets}
    for clients in CLIENTS:
        prompts = [random_prompt(PROMPT_TOKENS, dice) for _ in range(clients)]
        for name, target in targets.items():
            found = run_round(target, Workload(clients, PROMPT_TOKENS, OUTPUT_TOKENS), prompts)
            seconds = (found.first_token_ms + (OUTPUT_TOKENS - 1) * found.per_token_ms) / 1000
            points[name].append((found.tokens_per_second, seconds))
            print(
                f"{name:10}{clients:3} clients{found.tokens_per_second:8.1f} tokens/s{seconds:7.2f} s",
                flush=True,
            )

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, line in points.items():
        axes.plot(*zip(*line, strict=True), marker="o", label=name)
        for clients, point in zip(CLIENTS, line, strict=True):
            axes.annotate(str(clients), point, xytext=(-10, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel="Generated tokens a second, over all clients", ylabel="Median seconds for an answer")
    axes.set(xlim=0, ylim=0, title=f"{PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out, by number of clients")
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(arguments.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
