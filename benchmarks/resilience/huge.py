"""Sends one huge request after another, beside a steady stream and small requests, and times those."""

import argparse
import contextlib
import json
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.load import Target, random_prompt
from benchmarks.tools.server import MODEL, Server, podline_serve

CONTEXT = 131_072
_MOST_SECONDS, _MOST_GROWTH = 180, 1 << 30
_PROSE = "The quick brown fox, having nothing better to do, counts 12 lazy dogs. "


def loads(dice: random.Random) -> dict[str, tuple[int, Callable[[], dict[str, Any]]]]:
    """Each with the status that it must get."""
    one_token = {"max_tokens": 1}
    return {
        "ten million token ids": (400, lambda: {"prompt": [7] * 10_000_000}),
        "200,000 chat turns": (400, lambda: {"messages": [{"role": "user", "content": "Hi"}] * 200_000}),
        "7 MB of text": (400, lambda: {"prompt": _PROSE * 100_000}),
        "prompt_logprobs 20 on 8,000 tokens": (
            200,
            lambda: one_token | {"prompt": random_prompt(8000, dice), "prompt_logprobs": 20},
        ),
        "echo for 16 prompts of 2,000": (
            200,
            lambda: (
                one_token
                | {"prompt": [random_prompt(2000, dice) for _ in range(16)], "echo": True, "logprobs": 3}
            ),
        ),
        "1,024 prompts with n 4": (
            200,
            lambda: one_token | {"prompt": ["Hi"] * 1024, "n": 4, "temperature": 1},
        ),
        "256 prompts, 20,000 biases": (
            200,
            lambda: one_token | {"prompt": ["Hi"] * 256, "logit_bias": dict.fromkeys(range(20_000), 1)},
        ),
    }


class Bystanders:
    def __init__(self, server: Server) -> None:
        self.target = Target(server.url)
        family = psutil.Process(server.process.pid).children(recursive=True)
        [self._ingress] = [each for each in family if ":ingress" in " ".join(each.cmdline())]

    @contextlib.contextmanager
    def beside(self, name: str) -> Iterator[list[str]]:
        done, lags, memory = threading.Event(), self.target.loop_lags(), self._ingress.memory_info().rss

        def repeat(measure: Callable[[], float]) -> float:
            most = measure()
            while not done.wait(0.1):
                most = max(most, measure())
            return most

        def growth() -> float:
            if (grown := self._ingress.memory_info().rss - memory) > _MOST_GROWTH:
                self._ingress.kill()
            return grown

        def gap() -> float:
            return max(self.target.generate([5], 200).gaps, default=0)

        def small() -> float:
            return self.target.generate("Hello", 1).first_token_seconds

        with ThreadPoolExecutor(3) as pool:
            worst = [pool.submit(repeat, each) for each in (gap, small, growth)]
            notes: list[str] = []
            try:
                yield notes
            finally:
                done.set()
        gaps, wait, grown = (each.result() for each in worst)
        lag = self.target.worst_lag_since(lags)
        print(f"{name:36}{notes[0]:>26}{gaps:8.2f}{wait:8.2f}{lag:8g}{grown / 2**20:8.0f}", flush=True)


def never_read(url: str, clients: int, seconds: float) -> None:
    body: dict[str, Any] = {"prompt": [5], "max_tokens": 20_000, "logprobs": 20}
    body |= {"ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as connections:
        for _ in range(clients):
            reply = requests.post(f"{url}/v1/completions", json=body, stream=True, timeout=_MOST_SECONDS)
            connections.enter_context(reply)
        time.sleep(seconds)


def try_loads(server: Server) -> None:
    bystanders = Bystanders(server)
    print(f"{'':36}{'its answer':>26}{'gap, s':>8}{'small':>8}{'lag <':>8}{'MiB':>8}")
    with bystanders.beside("nothing") as notes:
        time.sleep(3)
        notes.append("")
    for name, (status, make) in loads(random.Random(0)).items():
        url = f"{server.url}/v1/{'chat/' * ('messages' in (body := make()))}completions"
        content, headers = json.dumps(body), {"Content-Type": "application/json"}
        del body
        with bystanders.beside(name) as notes:
            start = time.perf_counter()
            reply = requests.post(url, content, headers=headers, timeout=_MOST_SECONDS)
            seconds = time.perf_counter() - start
            notes.append(f"{reply.status_code}, {len(reply.content) / 2**20:.1f} MiB, {seconds:.2f} s")
        if reply.status_code != status:
            raise SystemExit(f"Expected {status}: {reply.text[:300]}")
    with bystanders.beside("16 clients that never read") as notes:
        never_read(server.url, 16, 20)
        notes.append("for 20 s")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    flags = f"--max-model-len={CONTEXT}", "--max-num-batched-tokens=128"
    with (
        tempfile.TemporaryDirectory() as folder,
        podline_serve(save_idle_model(Path(folder), MODEL, CONTEXT), *flags) as server,
    ):
        try_loads(server)


if __name__ == "__main__":
    main()
