"""A load test of the front alone: HAProxy and one ingress, with stand-in replicas behind the real links."""

import argparse
import asyncio
import itertools
import os
import resource
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT, VLLM_ENVIRONMENT

os.environ |= EMBEDDED_RAY_ENVIRONMENT | VLLM_ENVIRONMENT

import numpy as np
import psutil
import uvloop
from ray import serve

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.load import Target
from benchmarks.tools.stand_ins import StandIn, StandIns
from benchmarks.tools.streams import Streams
from podline.cluster.application import bind_ingress
from podline.cluster.cli.console import APPLICATION, start_serve
from podline.cluster.cli.embedded import embedded_ray
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Recipe
from podline.cluster.state.registry import Registry
from podline.workers.host.address import free_port

STREAM_TOKENS = 2000
_LINK_SECONDS = 60
_FILES_PER_PROXIED_STREAM = 3


class Meter:
    """The CPU time of the ingress and of HAProxy."""

    def __init__(self) -> None:
        family = [each for each in psutil.Process().children(recursive=True) if each.status() != "zombie"]
        [self.ingress] = [each for each in family if ":ingress" in " ".join(each.cmdline())]
        self._proxies = [each for each in family if each.name() == "haproxy"]

    def own_port(self) -> int:
        ports = (each.laddr.port for each in self.ingress.net_connections() if each.status == "LISTEN")
        return min(ports)  # Its others are the system's choice, and so higher.

    async def cost(self, work: Awaitable[object]) -> np.ndarray:
        """It lasts until the ingress has caught up."""
        before = self._seconds()
        await work
        while True:
            busy = self._seconds()
            await asyncio.sleep(0.2)
            if (self._seconds() - busy)[0] < 0.1:
                return self._seconds() - before

    def _seconds(self) -> np.ndarray:
        groups = [self.ingress], filter(psutil.Process.is_running, self._proxies)
        return np.array([sum(sum(each.cpu_times()[:2]) for each in group) for group in groups])


async def generate(engines: list[StandIn], tokens: int, rate: float) -> None:
    """The replicas take turns, each with a step for all of its streams."""
    start, made = time.monotonic(), 0
    for engine in itertools.cycle(engines):
        if (made := made + engine.step()) >= tokens:
            return
        await asyncio.sleep(start + made / rate - time.monotonic())


async def measure(port: int, engines: list[StandIn], count: int, arguments: argparse.Namespace) -> None:
    meter, tokens = Meter(), arguments.tokens
    if count > resource.getrlimit(resource.RLIMIT_NOFILE)[1] / _FILES_PER_PROXIED_STREAM:
        print(
            "\nThe limit on open files is too low for HAProxy, so these streams go to the ingress's own port."
        )
        port = meter.own_port()
    streams = Streams(port)
    await streams.ask_for_one_token(100)
    memory = meter.ingress.memory_info().rss
    await streams.hold(count, STREAM_TOKENS)
    memory = meter.ingress.memory_info().rss - memory
    print(f"\n{len(engines)} replicas, {count} streams: {memory / count / 1024:.0f} KiB for a stream")
    print(f"{'CPU µs':34}{'ingress':>9}{'HAProxy':>9}{'in a chunk':>12}")
    for rate in arguments.rates:
        events = streams.events
        ingress, proxy = 1e6 * await meter.cost(generate(engines, tokens, rate)) / tokens
        merged = tokens / (streams.events - events)
        print(f"{f'a token, at {rate:,} a second':34}{ingress:9.1f}{proxy:9.1f}{merged:12.1f}", flush=True)
    ingress, proxy = (
        1e6 * await meter.cost(streams.ask_for_one_token(arguments.requests)) / arguments.requests
    )
    print(f"{'a one-token request':34}{ingress:9.0f}{proxy:9.0f}", flush=True)
    streams.close()


def run(model: str, port: int, replicas: int, streams: int, arguments: argparse.Namespace) -> None:
    config = parse_config({"model": model, "port": port, "replicas": replicas})
    recipe, registry = Recipe.of(config, Pools.of(config)).numbered(1), Registry(APPLICATION)
    start_serve(config)
    registry.list_fixed([recipe])
    with StandIns([recipe] * replicas, registry) as stand_ins:
        serve.run(bind_ingress(config), name=APPLICATION)
        target, deadline = Target(f"http://127.0.0.1:{port}"), time.monotonic() + _LINK_SECONDS
        while not target.get("/health").ok:
            if time.monotonic() > deadline:
                raise SystemExit("The ingress did not link to every replica.")
            time.sleep(0.2)
        uvloop.run(measure(port, stand_ins.engines, streams, arguments))
        serve.delete(APPLICATION)
    registry.clear()


def _size(text: str) -> tuple[int, int]:
    replicas, streams = map(int, text.split("x"))
    if not (1 <= replicas <= 64 and 1 <= streams <= 10_000):
        raise argparse.ArgumentTypeError("expected 1 to 64 replicas and 1 to 10000 streams")
    return replicas, streams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", type=_size, default=[(2, 256), (64, 10_000)], metavar="REPLICASxSTREAMS"
    )
    parser.add_argument(
        "--rates", type=int, nargs="+", default=[8_000, 20_000, 60_000], help="tokens a second"
    )
    parser.add_argument("--tokens", type=int, default=150_000, help="at each rate")
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    most = min(streams for _, streams in arguments.sizes) * (STREAM_TOKENS - 10) // len(arguments.rates)
    arguments.tokens = min(arguments.tokens, most)
    _, open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    with tempfile.TemporaryDirectory() as folder, embedded_ray():
        model, port = save_idle_model(Path(folder)), free_port()
        for replicas, streams in arguments.sizes:
            run(model, port, replicas, streams, arguments)


if __name__ == "__main__":
    main()
