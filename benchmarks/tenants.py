"""What two keys get of one real server: their shares when both are busy, and a light one's wait in a flood.

The flood's requests come at ten times the rate at which the busy server has answered them.
"""

import argparse
import hashlib
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from benchmarks.tools.load import Answer, Target, at_once, percentile, random_prompt
from benchmarks.tools.server import MODEL, PODLINE, run_server

WEIGHTS, SLOTS, QUEUE, PROMPT, TOKENS = {"one": 1, "three": 3}, 8, 32, 32, 32
LIGHT_PROMPTS = 32, 512
_WARM_UP = 10  # seconds, in which the queue fills


def ask(target: Target, tokens: int = TOKENS, prompt: int = PROMPT) -> Answer:
    return target.generate(random_prompt(prompt, random.Random()), tokens)


def tokens_when_busy(targets: dict[str, Target], seconds: float) -> dict[str, int]:
    start = time.perf_counter() + _WARM_UP

    def keep_asking(name: str) -> tuple[str, int]:
        tokens = 0
        while time.perf_counter() < start + seconds:
            tokens += sum(start < each < start + seconds for each in ask(targets[name]).arrivals)
        return name, tokens

    counts = at_once(keep_asking, [*targets] * 2 * SLOTS)
    return {name: sum(tokens for each, tokens in counts if each == name) for name in targets}


def light_answers(
    light: Target, flooder: Target, rate: float, count: int, prompt: int
) -> tuple[list[Answer], list[Answer]]:
    """With those of the flood."""
    calm, flood = threading.Event(), []
    with ThreadPoolExecutor(2 * (SLOTS + QUEUE)) as pool:

        def pour() -> None:
            while rate and not calm.wait(random.expovariate(rate)):
                flood.append(pool.submit(ask, flooder))

        pouring, answers = pool.submit(pour), []
        time.sleep(3)
        for _ in range(count):
            time.sleep(random.uniform(0.2, 0.6))
            answers.append(ask(light, 4, prompt))
        calm.set()
        pouring.result()
    return answers, [each.result() for each in flood]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--seconds", type=float, default=60, help="For which both are busy.")
    parser.add_argument("--requests", type=int, default=100, help="Of the light tenant, in each run.")
    arguments = parser.parse_args()
    tenants = [
        {"name": name, "key-sha256": hashlib.sha256(name.encode()).hexdigest(), "weight": weight}
        for name, weight in WEIGHTS.items()
    ]
    config = {
        "model": arguments.model,
        "max-num-seqs": SLOTS,
        "max-queued-requests": QUEUE,
        "tenants": tenants,
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.yaml")).write_text(yaml.safe_dump(config))
        with run_server([*PODLINE, "serve", "--config", str(file)]) as server:
            targets = {name: Target(server.url, key=name) for name in WEIGHTS}
            tokens = tokens_when_busy(targets, arguments.seconds)
            capacity = sum(tokens.values()) / TOKENS / arguments.seconds
            runs = {
                f"{prompt} tokens, {title}": light_answers(
                    targets["one"], targets["three"], times * capacity, arguments.requests, prompt
                )
                for prompt in LIGHT_PROMPTS
                for title, times in (("on an idle server", 0), ("in a flood", 10))
            }
    for name, weight in WEIGHTS.items():
        share = tokens[name] / sum(tokens.values()) * sum(WEIGHTS.values()) / weight
        print(f"Weight {weight}: {tokens[name]} tokens, or {share:.1%} of its due")
    for title, (answers, flood) in runs.items():
        waits = [each.first_token_seconds for each in answers if not each.error]
        print(
            f"{title}: first token in {percentile(waits, 0.5):.3f} s, or {percentile(waits, 0.99):.3f} s "
            f"at p99. {len(answers) - len(waits)} of {len(answers)} failed, and "
            f"{sum(each.status == 429 for each in flood)} of the flood's {len(flood)} got a 429."
        )


if __name__ == "__main__":
    main()
