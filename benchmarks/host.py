"""What the cluster itself costs in a step, measured with a model that costs next to nothing."""

import argparse
import functools
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from podline.workers.engine.packing import Packer
from podline.workers.host.environment import VLLM_ENVIRONMENT
from podline.workers.protocol.wires import DRIVER_END, REPLICA_END, STAGE_END

os.environ.update(VLLM_ENVIRONMENT)

import psutil
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.load import Target, at_once
from benchmarks.tools.one_process import LocalEngine, spec_of
from benchmarks.tools.server import Server, podline_serve, run_server
from podline.workers.protocol.link import Link, Wire
from podline.workers.protocol.replica_messages import Outputs, PackedOutputs, Submit

BATCHES = {1: 480, 16: 480, 256: 96}  # running requests, and the tokens that each makes
SLOTS = max(BATCHES)
PARTS = ("scheduler", "plan", "links", "packing", "ingress")


def prompts(count: int) -> list[list[int]]:
    return [random.choices(range(3, 256), k=2) for _ in range(count)]


class Stopwatch:
    """The CPU time of chosen methods, on whichever thread they run."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def time(self, part: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.thread_time()
        result = call(*arguments)
        self.seconds[part] += time.thread_time() - start  # type: ignore[assignment]
        return result

    def watch(self, part: str, owner: Any, *methods: str) -> None:
        for name in methods:
            setattr(owner, name, functools.partial(self.time, part, getattr(owner, name)))


def engine_costs(model: str) -> dict[int, dict[str, float]]:
    """Seconds a step. Plans, results and outputs make a trip over a link here, as they do in a cluster."""
    clock, finished, packer = Stopwatch(), threading.Semaphore(0), Packer()

    def carrying(
        call: Callable[..., Any], wire: Wire[Any, Any], message_of: Callable[..., Any]
    ) -> Callable[..., Any]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sender = Link(socket.create_connection(listener.getsockname(), 10), wire)
            receiver = Link(listener.accept()[0], wire.other_end())

        def carry(*arguments: Any) -> Any:
            clock.time("links", sender.send, message_of(*arguments))
            clock.time("links", receiver.receive)
            return call(*arguments)

        return carry

    def count_finished(packed: PackedOutputs) -> None:
        if ended := sum(output.finished for output in packer.unpack_outputs(packed).outputs):
            finished.release(ended)

    local = LocalEngine(spec_of(model, max_num_seqs=SLOTS), carrying(count_finished, REPLICA_END, Outputs))
    translator = local.engine.model_executor.translator
    clock.watch("scheduler", local.engine.scheduler, "schedule", "update_from_output")
    clock.watch("plan", translator, "plan", "output")
    clock.watch("packing", local.pipeline, "launch")
    local.pipeline.launch = carrying(local.pipeline.launch, DRIVER_END, lambda plan: plan)  # type: ignore[method-assign]
    translator.output = carrying(translator.output, STAGE_END, lambda _, results: results[0])
    costs = {}
    for count, tokens in BATCHES.items():
        clock.seconds.clear()
        for number, prompt in enumerate(prompts(count)):
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            request = EngineCoreRequest(
                f"{count}-{number}", prompt, None, params, None, time.time(), None, None, None
            )
            local.engine.receive(0, Submit(request.request_id, packer.pack_request(request)))
        if not all(finished.acquire(timeout=60) for _ in range(count)):
            raise SystemExit("The engine did not finish its requests.")
        costs[count] = {part: seconds / tokens for part, seconds in clock.seconds.items()}
    return costs


def tokens_per_second(target: Target, count: int) -> float:
    start = time.perf_counter()
    answers = at_once(lambda prompt: target.generate(prompt, BATCHES[count]), prompts(count))
    return sum(answer.count for answer in answers) / (time.perf_counter() - start)


def ingress_cost(server: Server, count: int) -> float:
    """The CPU time of the ingress and of HAProxy, for one token of every request."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    front = [
        each for each in family if any(name in " ".join(each.cmdline()) for name in (":ingress", "haproxy"))
    ]
    before = sum(sum(each.cpu_times()[:2]) for each in front)
    tokens_per_second(Target(server.url), count)
    return (sum(sum(each.cpu_times()[:2]) for each in front) - before) / BATCHES[count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, flags = save_idle_model(Path(folder)), ["--max-num-seqs", str(SLOTS)]
        with (
            podline_serve(model, *flags) as cluster,
            run_server([sys.executable, "-m", "benchmarks.tools.one_process", model, *flags]) as alone,
        ):
            targets = [Target(cluster.url), Target(alone.url)]
            rounds = [[tokens_per_second(each, 16) for each in targets] for _ in range(1 + arguments.rounds)][
                1:
            ]
            ours, theirs = map(median, zip(*rounds, strict=True))
            ratio = median(one / other for one, other in rounds)
            print(
                f"16 requests: {ours:.0f} tokens/s, and {theirs:.0f} in one process; ratio {ratio:.2f}",
                flush=True,
            )
            ingress = {count: ingress_cost(cluster, count) for count in BATCHES}
        engine = engine_costs(model)
        print(f"{'CPU ms a step':14}" + "".join(f"{part:>11}" for part in (*PARTS, "all")))
        for count, costs in engine.items():
            row = [(costs | {"ingress": ingress[count]})[part] for part in PARTS]
            print(f"{count:<14}" + "".join(f"{1000 * seconds:11.2f}" for seconds in (*row, sum(row))))


if __name__ == "__main__":
    main()
