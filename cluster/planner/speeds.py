"""Words, tables, a plot and JSON for predicted speeds."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from podline.cluster.planner.constants import Ratios
from podline.cluster.planner.search import Deployment, Filling
from podline.cluster.planner.step_time import Cost, Seconds
from podline.cluster.planner.workload import Lengths, Prediction, Question, ReplicaModel
from podline.workers.config.replica_spec import Role

_WIDTH, _HEIGHT, _POINTS = 72, 14, 48


@dataclass(frozen=True)
class Expected:
    """Of one replica. The times are those that a request sees, and so the same for both of two pools."""

    lengths: Lengths
    own: Prediction
    first_token: Seconds
    next_token: Seconds
    dollars: float | None  # for the chips of all replicas
    limit: str  # on the requests that run

    @property
    def tokens_per_second(self) -> float:
        return self.own.requests_per_second * self.lengths.output_len

    def as_json(self, ratios: Ratios) -> dict[str, Any]:
        return {
            "output_tokens_per_second": self.tokens_per_second,
            "ttft_seconds": self.first_token.total(),
            "tpot_seconds": self.next_token.total(),
            "output_tokens_per_second_range": ratios.around_rate(self.tokens_per_second),
            "ttft_seconds_range": ratios.around_time(self.first_token.total()),
            "tpot_seconds_range": ratios.around_time(self.next_token.total()),
            **self.lengths._asdict(),
            "concurrency": self.own.concurrency,
            "running": self.own.running,
            "dollars_per_million_output_tokens": self.dollars,
            "ttft_parts": self.first_token,
            "tpot_parts": self.next_token,
        }

    def describe(self, role: Role, ratios: Ratios) -> Iterator[str]:
        own = self.own
        load = "with full steps" if role == Role.PREFILL else f"with {own.concurrency:,.0f} requests at once"
        yield f"Expected of one replica {load}, each of {self.lengths}"
        if own.running < own.concurrency:
            yield f"  Only {own.running:,.0f} can run, for {self.limit}. The others wait."
        for name, figure, seconds in (
            ("output tokens/s", rate_in_range(self.tokens_per_second, ratios), own.busy),
            ("first token", time_in_range(self.first_token.total(), ratios), self.first_token),
            ("each next token", time_in_range(self.next_token.total(), ratios), self.next_token),
        ):
            largest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:3]
            shares = ", ".join(f"{cost} {seconds[cost] / seconds.total():.0%}" for cost in largest)
            yield f"  {name:<19}{figure:<27} bound by {shares}"
        if self.dollars and role != Role.PREFILL:
            least, most = ratios.around_time(self.dollars)
            cost = f"${self.dollars:,.2f} ({least:,.2f} to {most:,.2f})"
            yield f"  {'cost':<19}{cost} for a million output tokens"


def expect(
    models: Mapping[Role, ReplicaModel], replicas: Mapping[Role, int], question: Question
) -> dict[Role, Expected]:
    model = models.get(Role.DECODE) or models[Role.BOTH]
    role, lengths = model.spec.role, question.lengths(model.spec.limits.max_model_len)
    found = model.predict(lengths, question.concurrency or model.capacity(lengths))
    predictions, limit = {}, "the KV pool or --max-num-seqs"
    if prefill := models.get(Role.PREFILL):
        alone, peak = prefill.prompt_speeds(lengths)
        predictions[Role.PREFILL] = peak
        supply = peak.requests_per_second * replicas[Role.PREFILL] / replicas[role]
        if supply < found.requests_per_second:
            found, limit = _starved(model, lengths, found, supply, peak.busy), "want of prefill replicas"
        found = replace(found, first_token=found.first_token + alone.first_token)
    predictions[role] = found
    chips = sum(
        replicas[name] * each.time.footprint.chips * len(each.spec.stages) for name, each in models.items()
    )
    tokens_per_second = replicas[role] * found.requests_per_second * lengths.output_len
    dollars = question.dollars_per_million(chips, tokens_per_second)
    return {
        name: Expected(lengths, own, found.first_token, found.next_token, dollars, limit)
        for name, own in predictions.items()
    }


def _starved(
    model: ReplicaModel, lengths: Lengths, full: Prediction, rate: float, prefill: Seconds
) -> Prediction:
    """Of a decode replica that gets only `rate` requests a second. The others wait for their prefill."""
    counts = range(1, math.ceil(full.running) + 1)
    running = max(
        bisect_right(counts, rate, key=lambda count: model.predict(lengths, count).requests_per_second), 1
    )
    found = model.predict(lengths, running)
    wait = prefill * (max(full.concurrency - running, 0) / rate / prefill.total())
    return replace(
        found, concurrency=full.concurrency, requests_per_second=rate, first_token=found.first_token + wait
    )


def fillings_as_json(fillings: Sequence[Filling]) -> list[dict[str, Any]]:
    return [
        {
            "layout": asdict(each.layout),
            "fits": bool(each.prediction),
            "output_tokens_per_second": each.tokens_per_second,
            "seconds_per_output_token": _per_token(each),
        }
        for each in fillings
    ]


def describe_fillings(fillings: Sequence[Filling], ratios: Ratios) -> Iterator[str]:
    """The slice's time for each token that it makes, by what it goes to. The least of it wins."""
    fitting = [(each, each.prediction, _per_token(each)) for each in fillings if each.prediction]
    yield f"Ways to fill the slice, for requests of {fillings[0].lengths}"
    rows = [
        ("", [f"-tp {each.layout.tp} -dp {each.layout.dp}" for each, _, _ in fitting]),
        ("requests running", [f"{found.running:,.0f}" for _, found, _ in fitting]),
        ("each next token", [_duration(found.next_token.total()) for _, found, _ in fitting]),
        ("output tokens/s", [f"{each.tokens_per_second:,.0f}" for each, _, _ in fitting]),
        *(
            (name, [f"{ratios.around_rate(each.tokens_per_second)[end]:,.0f}" for each, _, _ in fitting])
            for end, name in enumerate(("  from", "  to"))
        ),
        ("µs of the slice for each", [f"{costs.total() * 1e6:,.1f}" for *_, costs in fitting]),
        *(
            (f"  {cost}", [f"{costs[cost] * 1e6:,.1f}" for *_, costs in fitting])
            for cost in Cost
            if any(costs[cost] for *_, costs in fitting)
        ),
    ]
    yield from (f"  {name:<28}{''.join(f'{cell:>15}' for cell in cells)}" for name, cells in rows)
    if others := [f"-tp {each.layout.tp}" for each in fillings if not each.prediction]:
        yield f"  Too large for a chip: {', '.join(others)}"


def _per_token(filling: Filling) -> Seconds:
    if not (found := filling.prediction):
        return Seconds()
    return found.busy * (1 / found.running / filling.lengths.output_len)


class Shortlist:
    """The result of a search."""

    def __init__(self, deployments: Sequence[Deployment], lengths: Lengths, question: Question) -> None:
        self._deployments, self._lengths, self._question = deployments, lengths, question
        self._rate = question.request_rate or 0

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "flags": each.flags,
                "chips": each.chips,
                "ttft_seconds": each.ttft_seconds,
                "tpot_seconds": each.tpot_seconds,
                "dollars_per_million_output_tokens": self._dollars(each),
                "pools": [
                    {"role": pool.model.spec.role, "replicas": pool.replicas, "layout": asdict(pool.layout)}
                    for pool in each.pools
                ],
            }
            for each in self._deployments
        ]

    def describe(self, ratios: Ratios) -> Iterator[str]:
        requests = f"{self._rate:,g} requests/s that arrive at random, each of {self._lengths}"
        yield f"The fewest chips for {requests}"
        yield f"     {'chips':>6}{'first token':>28}{'next token':>25}{'$/M tokens':>12}  flags"
        for number, each in enumerate(self._deployments, 1):
            dollars = f"{self._dollars(each):,.2f}" if self._question.price else ""
            first, next_ = (
                time_in_range(seconds, ratios) for seconds in (each.ttft_seconds, each.tpot_seconds)
            )
            times = f"{first:>28}{next_:>25}"
            yield f"  {number}. {each.chips:>6,}{times}{dollars:>12}  {each.flags}"
        yield "\nEach next token, against output tokens/s for each chip, as the load rises"
        yield from _plot([self._curve(each) for each in self._deployments], self._question.tpot)

    def _dollars(self, deployment: Deployment) -> float | None:
        return self._question.dollars_per_million(deployment.chips, self._rate * self._lengths.output_len)

    def _curve(self, deployment: Deployment) -> list[tuple[float, float]]:
        """As far as a prefill pool keeps up."""
        *prefill, (model, replicas, _) = deployment.pools
        limit = min(
            (pool.replicas * pool.prediction.requests_per_second for pool in prefill), default=math.inf
        )
        room = model.capacity(self._lengths)
        curve = []
        for step in range(_POINTS + 1):
            point = model.predict(self._lengths, max(room * (step / _POINTS) ** 2, 1))
            rate = min(replicas * point.requests_per_second, limit)
            curve.append((rate * self._lengths.output_len / deployment.chips, point.next_token.total()))
            if rate == limit:
                break
        return curve


def _plot(curves: Sequence[Sequence[tuple[float, float]]], target: float | None) -> Iterator[str]:
    """Each curve is drawn with its number, and the first on top."""
    right, top = (max(point[axis] for curve in curves for point in curve) for axis in range(2))
    top = min(top, 2 * target) if target else top
    lines = [[" "] * (_WIDTH + 1) for _ in range(_HEIGHT + 1)]
    if target and target <= top:
        lines[round(target / top * _HEIGHT)] = ["-"] * (_WIDTH + 1)
    for number, curve in reversed(list(enumerate(curves, 1))):
        for rate, seconds in curve:
            if seconds <= top:
                lines[round(seconds / top * _HEIGHT)][round(rate / right * _WIDTH)] = str(number)
    for height, line in reversed(list(enumerate(lines))):
        label = "" if height % (_HEIGHT // 2) else _duration(top * height / _HEIGHT)
        yield f"  {label:>9} |{''.join(line)}".rstrip()
    yield f"  {'':>9} +{'-' * (_WIDTH + 1)}"
    yield f"  {'':>10}0{right / 2:>{_WIDTH // 2 + 2},.0f}{right:>{_WIDTH // 2 - 1},.0f}"


def rate_in_range(rate: float, ratios: Ratios) -> str:
    least, most = ratios.around_rate(rate)
    return f"{rate:,.0f} ({least:,.0f} to {most:,.0f})"


def time_in_range(seconds: float, ratios: Ratios) -> str:
    least, most = ratios.around_time(seconds * 1e3 if seconds < 1 else seconds)
    return f"{_duration(seconds)} ({least:,.1f} to {most:,.1f})"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"
