"""A server with both tiers beside one without: conversations, a long hit, and no hits at all."""

import argparse
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.tools.load import Target, at_once, random_prompt
from benchmarks.tools.server import MODEL, podline_serve

POOL_TOKENS, LONG_TOKENS = 2560, 2048
FLAGS = f"--num-gpu-blocks-override={POOL_TOKENS // 16 + 1}", "--max-model-len=2304", "--max-num-seqs=16"
CONVERSATIONS, AT_ONCE, TURNS, QUESTION_TOKENS, ANSWER_TOKENS = 16, 3, 8, 24, 16
OPENING_TOKENS = 5 * POOL_TOKENS // CONVERSATIONS - TURNS * (QUESTION_TOKENS + ANSWER_TOKENS) // 2


def turns_per_second(target: Target) -> float:
    """Over its turns, a context is on average as long as makes all of them five times the pool."""
    dice = [random.Random(seed) for seed in range(CONVERSATIONS)]
    histories, start = [random_prompt(OPENING_TOKENS, each) for each in dice], time.perf_counter()

    def take_turn(number: int) -> None:
        histories[number] += random_prompt(QUESTION_TOKENS, dice[number])
        histories[number] += target.generate(histories[number], ANSWER_TOKENS).tokens[0]

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(take_turn, [*range(CONVERSATIONS)] * TURNS))
    return CONVERSATIONS * TURNS / (time.perf_counter() - start)


def first_tokens(target: Target, dice: random.Random) -> tuple[float, float]:
    """Of a prompt that is computed, and of the same one after another has pushed it off the devices."""
    prompt, other = (random_prompt(length, dice) for length in (LONG_TOKENS + 1, 2300))
    computed = target.generate(prompt, 1).first_token_seconds
    target.generate(other, 1)
    target.generate(random_prompt(POOL_TOKENS - 2200, dice), 1)
    time.sleep(0.5)
    before = target.metric("podline:kv_tier_hit_tokens_total")
    hit = target.generate(prompt, 1).first_token_seconds
    time.sleep(0.6)
    assert target.metric("podline:kv_tier_hit_tokens_total") - before == LONG_TOKENS
    return computed, hit


def cost_without_hits(without: Target, with_tiers: Target, seed: int) -> float:
    """In the order A, B, B, A, which cancels a drift in the machine's speed."""
    dice = random.Random(100 + seed)

    def seconds(target: Target) -> float:
        prompts, start = [random_prompt(256, dice) for _ in range(4)], time.perf_counter()
        at_once(lambda prompt: target.generate(prompt, 24), prompts)
        return time.perf_counter() - start

    first, second, third, fourth = map(seconds, (without, with_tiers, with_tiers, without))
    return (second + third) / (first + fourth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=15)
    model, rounds = (arguments := parser.parse_args()).model, arguments.rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        podline_serve(model, *FLAGS) as bare,
        podline_serve(model, *FLAGS, "--kv-offloading-size=2", f"--kv-offloading-dir={folder}") as tiered,
    ):
        without, with_tiers = Target(bare.url), Target(tiered.url)
        ratios = sorted([cost_without_hits(without, with_tiers, seed) for seed in range(1 + rounds)][1:])
        print(f"no hits: {statistics.median(ratios):.3f} times as long, {ratios[0]:.2f} to {ratios[-1]:.2f}")
        for seed in range(3):
            computed, hit = first_tokens(with_tiers, random.Random(50 + seed))
            print(
                f"first token: {computed:.3f} s computed, {hit:.3f} s hit, {hit / computed:.3f}", flush=True
            )
        slow, fast = turns_per_second(without), turns_per_second(with_tiers)
        print(f"conversations: {slow:.2f} turns/s without tiers, {fast:.2f} with, {fast / slow:.2f}")


if __name__ == "__main__":
    main()
