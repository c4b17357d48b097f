"""Offers a server ten times the load that it can serve. Every request must get its right answer or a 429."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.tools.load import Answer, Target, at_once, percentile, random_prompt
from benchmarks.tools.server import MODEL, podline_serve

SLOTS, QUEUE, TOKENS = 16, 16, 24


def offer_too_much(target: Target, seconds: float) -> bool:
    prompts = [random_prompt(24, random.Random(seed)) for seed in range(SLOTS)]
    for _ in range(2):  # The second round finds the prompts cached, as the load will.
        start = time.perf_counter()
        expected = at_once(lambda prompt: target.generate(prompt, TOKENS).tokens, prompts)
    capacity = SLOTS / (time.perf_counter() - start)

    def check_health() -> Answer:
        sent = time.perf_counter()
        return Answer(target.get("/health").status_code, sent, [time.perf_counter()])

    def ask(number: int) -> tuple[Answer, float, bool]:
        answer = target.generate(prompts[number % SLOTS], TOKENS)
        return answer, time.perf_counter() - answer.sent, answer.tokens == expected[number % SLOTS]

    lags = target.loop_lags()
    asked, checks, start = [], [], time.perf_counter()
    with ThreadPoolExecutor(512) as pool:
        for number in range(int(10 * capacity * seconds)):
            time.sleep(max(start + number / (10 * capacity) - time.perf_counter(), 0))
            asked.append(pool.submit(ask, number))
            if number % 20 == 0:
                checks.append(pool.submit(check_health))
        rate = len(asked) / (time.perf_counter() - start)
    results, health = [each.result() for each in asked], [each.result() for each in checks]
    right = sum(is_right for _, _, is_right in results)
    refusals = [took for answer, took, _ in results if answer.status == 429]
    healthy = sum(check.status == 200 for check in health)
    print(f"capacity {capacity:.1f} requests/s, offered {rate:.1f}")
    print(f"{len(results)} requests: {right} right, {len(refusals)} refused with 429")
    usual, worst = (1000 * percentile(refusals, share) for share in (0.5, 0.99))
    print(f"a 429 took {usual:.0f} ms (p99 {worst:.0f} ms)")
    slowest = max(check.first_token_seconds for check in health)
    print(
        f"/health answered 200 to {healthy} of {len(health)} checks, the slowest in {1000 * slowest:.0f} ms"
    )
    print(f"the ingress's loop never lagged by more than {1000 * target.worst_lag_since(lags):g} ms")
    return right + len(refusals) == len(results) and healthy == len(health)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    limits = "--max-num-seqs", str(SLOTS), "--max-queued-requests", str(QUEUE)
    with podline_serve(arguments.model, "--dtype", "float32", *limits) as server:
        if not offer_too_much(Target(server.url), arguments.seconds):
            raise SystemExit("Some requests got neither their right answer nor a 429, or /health failed.")


if __name__ == "__main__":
    main()
