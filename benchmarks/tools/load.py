"""A client for any OpenAI-compatible server, which notes when each token arrives."""

import json
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

TIMEOUT = 600


@dataclass
class Answer:
    status: int
    sent: float
    arrivals: list[float] = field(default_factory=list)
    tokens: dict[int, list[int]] = field(default_factory=dict)  # by choice
    count: int = 0
    error: str | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class Target:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.model = self.get("/v1/models").json()["data"][0]["id"]

    def get(self, path: str) -> requests.Response:
        return requests.get(self.url + path, headers=self._headers, timeout=TIMEOUT)

    def generate(self, prompt: list[int] | str, max_tokens: int, **options: Any) -> Answer:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        with requests.post(
            f"{self.url}/v1/completions",
            json=body | options,
            headers=self._headers,
            stream=True,
            timeout=TIMEOUT,
        ) as reply:
            answer = Answer(reply.status_code, sent, error=None if reply.ok else reply.text)
            for line in reply.iter_lines(chunk_size=1 << 16) if reply.ok else ():
                if line.startswith(b"data: {"):
                    _note(answer, json.loads(line[6:]))
        return answer

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def loop_lags(self) -> dict[float, float]:
        """How often the ingress's event loop has lagged by no more than each bound."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (
            s for each in families for s in each.samples if s.name == "podline:event_loop_lag_seconds_bucket"
        )
        return {float(sample.labels["le"]): sample.value for sample in samples}

    def worst_lag_since(self, earlier: dict[float, float]) -> float:
        counts = {bound: count - earlier[bound] for bound, count in self.loop_lags().items()}
        return min(bound for bound, count in counts.items() if count == max(counts.values()))

    def replicas(self) -> list[dict[str, Any]]:
        return self.get("/cluster").json()["replicas"]


def _note(answer: Answer, event: dict[str, Any]) -> None:
    if "error" in event:
        answer.error = json.dumps(event["error"])
    for choice in event.get("choices") or ():
        answer.arrivals.append(time.perf_counter())
        answer.tokens.setdefault(choice["index"], []).extend(choice.get("token_ids") or ())
    if usage := event.get("usage"):
        answer.count = usage["completion_tokens"]


def random_prompt(length: int, dice: random.Random) -> list[int]:
    """No two share a prefix, so no cache helps."""
    return dice.choices(range(300, 20_000), k=length)


def at_once[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    listed = list(items)
    with ThreadPoolExecutor(len(listed)) as pool:
        return list(pool.map(work, listed))


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(int(share * len(ordered)), len(ordered) - 1)]
