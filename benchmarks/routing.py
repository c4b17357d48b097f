"""The prefix hit rate on multi-turn conversations: one replica, and two under each kind of routing."""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

from benchmarks.tools.load import Target, random_prompt
from benchmarks.tools.server import MODEL, podline_serve

CONVERSATIONS, AT_ONCE, TURNS = 12, 5, 4
SYSTEM_TOKENS, OPENING_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 48, 64, 24, 12
SETUPS = {
    "one replica": ["--replicas", "1"],
    "two, by prefix": ["--replicas", "2"],
    "two, round-robin": ["--replicas", "2", "--routing", "round-robin"],
}


def hit_rate(target: Target) -> float:
    system = random_prompt(SYSTEM_TOKENS, random.Random(0))

    def converse(seed: int) -> None:
        dice = random.Random(1 + seed)
        history = system + random_prompt(OPENING_TOKENS, dice)
        for _ in range(TURNS):
            history += random_prompt(QUESTION_TOKENS, dice)
            history += target.generate(history, ANSWER_TOKENS).tokens[0]

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(converse, range(CONVERSATIONS)))
    return target.metric("vllm:prefix_cache_hits_total") / target.metric("vllm:prefix_cache_queries_total")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    for name, flags in SETUPS.items():
        with podline_serve(model, *flags) as server:
            print(f"{name:18}{hit_rate(Target(server.url)):.1%} of prompt tokens were cached", flush=True)


if __name__ == "__main__":
    main()
