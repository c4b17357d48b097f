"""Decode, prefill and 16-client throughput of a running server, beside a second one if given."""

import argparse
import random
import time
from statistics import median
from typing import NamedTuple

from benchmarks.tools.load import Target, at_once, random_prompt


class Workload(NamedTuple):
    clients: int
    prompt_tokens: int
    output_tokens: int

    @property
    def counted_tokens(self) -> int:
        """Prefill counts the prompt's tokens, and the others the generated ones."""
        return self.clients * (self.prompt_tokens if self.output_tokens == 1 else self.output_tokens)


class Round(NamedTuple):
    tokens_per_second: float
    first_token_ms: float
    per_token_ms: float


WORKLOADS = {
    "one stream": Workload(1, 16, 128),
    "prefill": Workload(1, 512, 1),
    "16 clients": Workload(16, 128, 64),
}


def run_round(target: Target, workload: Workload, prompts: list[list[int]]) -> Round:
    start = time.perf_counter()
    answers = at_once(lambda prompt: target.generate(prompt, workload.output_tokens), prompts)
    seconds = time.perf_counter() - start
    for answer in answers:
        if answer.count != workload.output_tokens:
            raise SystemExit(
                f"{target.url} made {answer.count} of {workload.output_tokens} tokens: {answer.error}"
            )
    return Round(
        workload.counted_tokens / seconds,
        1000 * median(answer.first_token_seconds for answer in answers),
        1000 * median(sum(answer.gaps) / max(answer.count - 1, 1) for answer in answers),
    )


def take_turns(targets: list[Target], workload: Workload, rounds: int) -> list[list[Round]]:
    """Each round's results by target, on the same prompts. One more round first warms the servers up."""
    dice, results = random.Random(), []
    for _ in range(1 + rounds):
        prompts = [random_prompt(workload.prompt_tokens, dice) for _ in range(workload.clients)]
        results.append([run_round(target, workload, prompts) for target in targets])
    return results[1:]


def median_ratio(rounds: list[list[Round]]) -> float:
    return median(ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("peer", nargs="?")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    try:
        targets = [Target(url) for url in (arguments.url, arguments.peer) if url]
    except OSError as error:
        raise SystemExit(f"No server answers. Start one with `make serve`. ({error})") from None
    print(f"{'':12}{'':26}{'tokens/s':>10}{'first token':>14}{'per token':>12}")
    for name, workload in WORKLOADS.items():
        rounds = take_turns(targets, workload, arguments.rounds)
        for target, own in zip(targets, zip(*rounds, strict=True), strict=True):
            speed, first, gap = map(median, zip(*own, strict=True))
            per_token = f"{gap:9.1f} ms" if workload.output_tokens > 1 else ""
            print(f"{name:12}{target.url:26}{speed:10.1f}{first:11.0f} ms{per_token}", flush=True)
        if len(targets) == 2:
            print(f"{name:12}{'ratio':26}{median_ratio(rounds):10.2f}")


if __name__ == "__main__":
    main()
