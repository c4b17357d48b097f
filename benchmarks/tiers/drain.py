"""How long 16 streams pause when their replica drains, and when it is killed so that they are recomputed."""

import argparse
import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT, VLLM_ENVIRONMENT

os.environ |= EMBEDDED_RAY_ENVIRONMENT | VLLM_ENVIRONMENT  # Ray and vLLM read it on import.

from benchmarks.resilience.crash import wait_for
from benchmarks.tools.in_process import InProcessCluster
from benchmarks.tools.load import Answer, Target, random_prompt
from benchmarks.tools.server import MODEL
from podline.cluster.cli.embedded import embedded_ray
from podline.workers.config.replica_spec import Role

STREAMS, CONTEXT_TOKENS, ANSWER_TOKENS = 16, 1000, 64
SETTINGS = {"replicas": "1:2", "max_num_seqs": STREAMS, "max_model_len": 1152}
PROMPTS = [random_prompt(CONTEXT_TOKENS, random.Random(seed)) for seed in range(STREAMS)]


def stream(target: Target, holder: str, disturb: Callable[[], object] | None = None) -> list[Answer]:
    """Once the holder has the prompts cached, all go there."""
    with ThreadPoolExecutor(STREAMS) as pool:
        answers = [pool.submit(target.generate, prompt, ANSWER_TOKENS) for prompt in PROMPTS]
        if disturb:
            wait_for(lambda: [r for r in target.replicas() if (r["id"], r["running"]) == (holder, STREAMS)])
            time.sleep(1)
            disturb()
    return [answer.result() for answer in answers]


def report(name: str, answers: list[Answer], expected: list[Answer]) -> float:
    pauses = [max(answer.gaps) for answer in answers]
    same = sum(ours.tokens == theirs.tokens for ours, theirs in zip(answers, expected, strict=True))
    median = statistics.median(pauses)
    print(
        f"{name}: pauses of {median:.2f} s, at most {max(pauses):.2f} s; {same} of {STREAMS} texts unchanged",
        flush=True,
    )
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    settings = SETTINGS | {"model": parser.parse_args().model}
    with embedded_ray(), InProcessCluster(settings).running() as cluster:
        target, (first,) = Target(cluster.url), cluster.supervisors

        def add_replica() -> str:
            name = cluster.add_replica(Role.BOTH)
            wait_for(lambda: [each["state"] for each in target.replicas()] == ["ready"] * 2)
            return name

        def kill_second() -> None:
            (replica,) = (each for each in target.replicas() if each["id"] == second)
            os.kill(replica["stages"][0]["hosts"][0]["pid"], signal.SIGKILL)
            cluster.supervisors[second].drain(0)  # Or its rebuilding would take the cores.

        stream(target, first)
        expected, second = stream(target, first), add_replica()
        report("undisturbed", expected, expected)
        moved = report(
            "drained", stream(target, first, lambda: cluster.supervisors[first].drain(0)), expected
        )
        add_replica()
        count = target.metric("podline:requests_moved_with_pages_total")
        recomputed = report("killed", stream(target, second, kill_second), expected)
        print(f"ratio {moved / recomputed:.3f}; {count:.0f} moved with their pages")


if __name__ == "__main__":
    main()
