"""What further models cost an ingress, with stand-in replicas behind the real links."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT, VLLM_ENVIRONMENT

os.environ |= EMBEDDED_RAY_ENVIRONMENT | VLLM_ENVIRONMENT

import psutil
import uvloop
from ray import serve

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.load import Target
from benchmarks.tools.server import MODEL
from benchmarks.tools.stand_ins import StandIns
from benchmarks.tools.streams import Streams
from podline.cluster.application import bind_ingress
from podline.cluster.cli.console import start_serve
from podline.cluster.cli.embedded import embedded_ray
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.revision import Recipe
from podline.cluster.control.launch import pools_of
from podline.cluster.state.registry import Registry
from podline.workers.host.address import free_port

_LINK_SECONDS, _IDLE_SECONDS = 60, 10


class Side:
    """An ingress of its own for `count` models, each with one replica."""

    def __init__(self, model: str, count: int, port: int) -> None:
        self.names, self._application = [f"model-{number}" for number in range(count)], f"of-{count}"
        self._config = parse_config(
            {"model": model, "models": [{"served_model_name": n} for n in self.names]}
        )
        self._url = f"http://127.0.0.1:{port}/{self._application}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        config, registry = self._config, Registry(self._application)
        recipes = [each.numbered(1) for each in map(Recipe.of, config.each_model, pools_of(config))]
        registry.list_fixed(recipes)
        with StandIns(recipes, registry):
            start = time.perf_counter()
            serve.run(bind_ingress(config), name=self._application, route_prefix=f"/{self._application}")
            self.start_seconds, deadline = time.perf_counter() - start, time.monotonic() + _LINK_SECONDS
            while sum(each["state"] == "ready" for each in Target(self._url).replicas()) < len(recipes):
                if time.monotonic() > deadline:
                    raise SystemExit("The ingress did not link to every replica.")
                time.sleep(0.2)
            (pid,) = (record.pid for record in registry.read(""))
            self.process = psutil.Process(pid)
            yield

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def cost_of_a_request(self, port: int, requests: int, among: int | None = None) -> float:
        """They take turns among that many models. All that the ingress does in that time counts."""
        before = self.cpu_seconds()
        uvloop.run(Streams(port, self.names[:among], f"/{self._application}").ask_for_one_token(requests))
        return (self.cpu_seconds() - before) / requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=50, choices=range(2, 65), metavar="2..64")
    parser.add_argument("--tokenizer", default=MODEL, help="Whose tokenizer each model has.")
    parser.add_argument("--requests", type=int, default=2000, help="in each round")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, embedded_ray(), contextlib.ExitStack() as running:
        model, port = save_idle_model(Path(folder), arguments.tokenizer), free_port()
        start_serve(parse_config({"model": model, "port": port}))
        sides = one, many = [Side(model, count, port) for count in (1, arguments.models)]
        for side in sides:
            running.enter_context(side.running())
            side.cost_of_a_request(port, 10 * arguments.models)
        before = [side.cpu_seconds() for side in sides]
        time.sleep(_IDLE_SECONDS)
        idle = [
            (side.cpu_seconds() - earlier) / _IDLE_SECONDS
            for side, earlier in zip(sides, before, strict=True)
        ]
        loads = {"one model": (one, 1), "one of many": (many, 1), "all in turn": (many, None)}
        costs: dict[str, list[float]] = {name: [] for name in loads}
        for _ in range(arguments.rounds):
            for name, (side, among) in loads.items():
                costs[name].append(side.cost_of_a_request(port, arguments.requests, among))
        print(f"{'requests to':12}{'µs each':>9}{'ratio':>7}")
        for name, found in costs.items():
            ratios = sorted(theirs / ours for ours, theirs in zip(costs["one model"], found, strict=True))
            cost, ratio = 1e6 * statistics.median(found), statistics.median(ratios)
            print(f"{name:12}{cost:9.0f}{ratio:7.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        print(f"{'models':>6}{'idle, of a core':>17}{'MiB':>7}{'start, s':>10}")
        for side, share in zip(sides, idle, strict=True):
            memory = side.process.memory_info().rss / 2**20
            print(f"{len(side.names):6}{share:17.1%}{memory:7.0f}{side.start_seconds:10.1f}")
        each = (many.process.memory_info().rss - one.process.memory_info().rss) / (arguments.models - 1)
        print(f"Each further model takes {each / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
