"""The workload that `podline plan` is asked about, and what a replica makes of it.

It is steady: a request arrives whenever one has ended.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from podline.cluster.planner.constants import Constants
from podline.cluster.planner.counts import Mix
from podline.cluster.planner.step_time import Cost, Seconds, StepTime, planned_footprint
from podline.runner.errors import SetupError
from podline.runner.kv.spec import numbers_on_device
from podline.workers.config.replica_spec import ReplicaSpec, Role

_USUAL_LENGTH = 1024


class Lengths(NamedTuple):
    input_len: int
    output_len: int

    def __str__(self) -> str:
        return f"{self.input_len:,} tokens in and {self.output_len:,} out"

    @property
    def mean_context(self) -> float:
        return self.input_len + self.output_len / 2


@dataclass(frozen=True)
class Question:
    """What is asked, besides whether a model fits: a workload, targets and a price. Each field is a flag."""

    input_len: int | None = None
    output_len: int | None = None
    concurrency: int | None = None
    request_rate: float | None = None
    ttft: float | None = None
    tpot: float | None = None
    price: float | None = None
    selftest: Path | None = None

    def __post_init__(self) -> None:
        if not self.request_rate and (self.ttft or self.tpot):
            raise SetupError("--ttft and --tpot are the targets of a search, which needs --request-rate.")
        if self.request_rate and self.concurrency:
            raise SetupError("Give --concurrency or --request-rate, not both: each follows from the other.")

    @property
    def has_workload(self) -> bool:
        return any((self.input_len, self.output_len, self.concurrency, self.request_rate, self.price))

    def lengths(self, max_model_len: int) -> Lengths:
        given = (self.input_len or 0) + (self.output_len or 0)
        room = max_model_len - given if given else max_model_len // 2
        lengths = Lengths(
            *(each or max(min(_USUAL_LENGTH, room), 1) for each in (self.input_len, self.output_len))
        )
        if self.has_workload and sum(lengths) > max_model_len:
            raise SetupError(
                f"{lengths} are more than the longest sequence, of {max_model_len:,}. "
                "Lower them, or raise --max-model-len."
            )
        return lengths

    def lengths_for(self, spec: ReplicaSpec) -> Lengths:
        """A model that only pools answers in the step that ends its prompt, which it may cut."""
        longest = spec.limits.max_model_len
        if spec.last.model.pooling:
            return Lengths(min(self.input_len or _USUAL_LENGTH, longest), 1)
        return self.lengths(longest)

    def dollars_per_million(self, chips: int, tokens_per_second: float) -> float | None:
        return self.price and self.price * chips / 3600 / tokens_per_second * 1e6


@dataclass(frozen=True)
class Prediction:
    """For one replica. Each time is a mean."""

    concurrency: float
    running: float
    requests_per_second: float
    first_token: Seconds
    next_token: Seconds
    busy: Seconds  # the time of a running request, from its first step to its last
    queue_seconds: float  # that a prompt would wait for others, if requests arrived at random


def queue_seconds(service: float, load: float) -> float:
    """The mean wait for jobs of one length that arrive at random (M/D/1), at this share of busy time."""
    return service * load / (2 * (1 - load)) if load < 1 else math.inf


def predict(time: StepTime, lengths: Lengths, concurrency: float, prefills: bool = True) -> Prediction:
    """For requests that all run. Each rank and each microbatch of a pipeline is a *lane* with its share."""
    config, stages = time.config, len(time.stages)
    microbatches = min(max(concurrency / config.dp, 1), stages)
    ranks = min(max(concurrency, 1), config.dp)
    in_lane, budget = max(concurrency / ranks / microbatches, 1), config.limits.step_tokens
    prompt, decodes = (lengths.input_len if prefills else 1), lengths.output_len - 1

    # A request's life, in steps of its lane. It is longer where the lane's tokens need more steps than that.
    steps = max(decodes + 1, in_lane * (prompt + decodes) / budget)
    chunks = math.ceil(prompt / max(budget - in_lane * decodes / steps, 1))
    steps = max(steps, decodes + chunks)
    decode = Mix(in_lane * decodes / steps, lengths.mean_context)
    own_share = min(in_lane * chunks / steps, 1)
    with_prompt = decode._replace(prompt_tokens=in_lane * prompt / steps / own_share, prompt_length=prompt)
    mixed, plain = time.of_round(with_prompt, microbatches), time.of_round(decode, microbatches)

    def mean_step(prompts_in_lane: float) -> Seconds:
        """Ranks take their steps together, so a prompt in any of them holds up all."""
        calm = (1 - min(prompts_in_lane * chunks / steps, 1)) * (1 - own_share) ** (ranks - 1)
        return mixed * (1 - calm) + plain * calm

    step = mean_step(in_lane - 1)  # A request that decodes has its own prompt behind it.

    # A prompt's chunks follow each other through the stages, once the step before them has left.
    first = mixed * (steps - decodes - (chunks - 1) * (1 - 1 / stages)) + step * 0.5 * (decodes > 0)
    load = in_lane * prompt / steps / max(budget - decode.rows, 1)
    service = mixed.total() * prompt / with_prompt.prompt_tokens / microbatches
    busy = mean_step(in_lane) * steps
    return Prediction(
        concurrency, concurrency, concurrency / busy.total(), first, step, busy, queue_seconds(service, load)
    )


@dataclass(frozen=True)
class ReplicaModel:
    spec: ReplicaSpec
    time: StepTime
    pages: int  # of each rank

    @classmethod
    def of(cls, spec: ReplicaSpec, pages: int, constants: Constants) -> Self:
        time = StepTime(spec.stages, planned_footprint(spec), constants, spec.options.async_scheduling)
        return cls(spec, time, pages)

    def capacity(self, lengths: Lengths) -> int:
        """How many requests can run at once, each halfway through its answer."""
        config, limits = self.spec.last, self.spec.limits
        context = lengths.input_len if self.spec.role == Role.PREFILL else lengths.mean_context
        most = [
            (config.pool_size(kind, self.pages) - 1)
            // sum(math.ceil(min(context, reach.window or context) / limits.page_size) for reach in groups)
            for kind, groups in config.cache_groups.pools.items()
        ]
        if states := config.states_beside(self.pages):
            most.append(states - limits.states_per_sequence)
        return config.dp * max(min(limits.slots, *most), 1)

    def predict(self, lengths: Lengths, concurrency: float) -> Prediction:
        """A prefill replica's requests end with their prompts, and a decode replica's begin there."""
        role, running = self.spec.role, min(concurrency, self.capacity(lengths))
        own = lengths._replace(output_len=1) if role == Role.PREFILL else lengths
        found = predict(self.time, own, running, prefills=role != Role.DECODE)
        first, busy = found.first_token, found.busy
        if role != Role.BOTH:  # Its hosts move one prompt's pages after another.
            moving = self.time.of_transfer(self._moved_bytes(lengths.input_len))
            stalled = max(running * (moving - self.time.of_transfer(0)) - busy.total(), 0)
            busy += Seconds({Cost.TRANSFERS: stalled})
            first += Seconds({Cost.TRANSFERS: max(moving, stalled) * (role == Role.DECODE)})
        first += busy * (concurrency / running - 1)
        rate = running / busy.total()
        return replace(found, concurrency=concurrency, requests_per_second=rate, first_token=first, busy=busy)

    def prompt_speeds(self, lengths: Lengths) -> tuple[Prediction, Prediction]:
        """Of a prefill replica: with one prompt, and with full steps."""
        return self.predict(lengths, 1), self.predict(lengths, self.capacity(lengths))

    def _moved_bytes(self, length: int) -> float:
        """Of a prompt's pages and states, to one stage."""
        config = self.spec.last
        specs = (layer.spec for layer in config.cache_groups.layers.values())
        on_device = sum(
            numbers_on_device(spec, config.tp)
            * (4 if spec.reach.recurrent else config.kv_itemsize * min(length, spec.reach.window or length))
            for spec in specs
        )
        return on_device * config.tp / len(self.spec.stages)
