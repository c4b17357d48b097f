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
from benchmarks.tools.load import Answer, Target, at_once, random_prompt
from benchmarks.tools.server import MODEL
from podline.cluster.cli.embedded import embedded_ray
from podline.workers.config.replica_spec import Role

STREAMS, CONTEXT_TOKENS, ANSWER_TOKENS = 16, 1000, 64
SETTINGS = {"replicas": "1:2", "max_num_seqs": STREAMS, "max_model_len": 1152}
PROMPTS = [random_prompt(CONTEXT_TOKENS, random.Random(seed)) for seed in range(STREAMS)]


def stream(cluster: InProcessCluster, holder: str, disturb: Callable[[], object]) -> list[Answer]:
    """The ingress takes the other replica for full until all streams run on the holder."""
    assert cluster.ingress
    target, replicas = Target(cluster.url), cluster.model.replicas

    def reserve(places: int) -> None:
        for other in (each for name, each in replicas.connected.items() if name != holder):
            other.reserved += places
            replicas.review(other)

    with ThreadPoolExecutor(STREAMS) as pool:
        reserve(2 * STREAMS)
        answers = [pool.submit(target.generate, prompt, ANSWER_TOKENS) for prompt in PROMPTS]
        wait_for(lambda: replicas.connected[holder].status.running == STREAMS)
        reserve(-2 * STREAMS)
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

        at_once(lambda prompt: target.generate(prompt, 1), PROMPTS)  # From here on they are cached.
        expected, second = stream(cluster, first, lambda: None), add_replica()
        report("undisturbed", expected, expected)
        moved = report(
            "drained", stream(cluster, first, lambda: cluster.supervisors[first].drain(0)), expected
        )
        add_replica()
        count = target.metric("podline:requests_moved_with_pages_total")
        recomputed = report("killed", stream(cluster, second, kill_second), expected)
        print(f"ratio {moved / recomputed:.3f}; {count:.0f} moved with their pages")


if __name__ == "__main__":
    main()
