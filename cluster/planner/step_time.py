"""How long a replica's step takes, and on what the time is spent."""

from collections.abc import Sequence
from enum import StrEnum

import jax.numpy as jnp

from podline.cluster.config.pools import footprint_of
from podline.cluster.planner.constants import Constants
from podline.cluster.planner.counts import Counts, Effort, Mix, StageCounts
from podline.cluster.tpu.slices import Footprint, SliceType
from podline.runner.batching.buckets import Buckets
from podline.runner.config import StageConfig
from podline.workers.config.replica_spec import ReplicaSpec

# From one stage's result to the next one's launch. It is an assumption: two hosts' Python, and a round trip.
TRANSFER_SECONDS = 0.5e-3


class Cost(StrEnum):
    MATRIX_UNIT = "matrix unit"
    WEIGHTS = "reading weights"
    ATTENTION = "attention"
    LINKS = "links between chips"
    LATENCY = "latency of links"
    LAUNCHES = "starting kernels"
    PADDING = "padding"
    TRANSFERS = "transfers"
    WAITING = "waiting for a slower stage"
    HOST = "host"


class Seconds(dict[Cost, float]):
    """By what they are spent on."""

    def __missing__(self, cost: Cost) -> float:
        return 0

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds({cost: self[cost] + other[cost] for cost in Cost if self[cost] or other[cost]})

    def __mul__(self, factor: float) -> "Seconds":
        return Seconds({cost: factor * seconds for cost, seconds in self.items()})

    def total(self) -> float:
        return sum(self.values())


def planned_footprint(spec: ReplicaSpec) -> Footprint:
    return footprint_of(spec, SliceType.parse(str(spec.options.tpu)))


class StepTime:
    def __init__(
        self,
        stages: Sequence[StageConfig],
        footprint: Footprint,
        constants: Constants,
        overlaps_host: bool = True,
    ) -> None:
        self.stages = list(map(StageCounts, stages))
        self.config, self.constants = stages[-1], constants
        self.footprint, self._generation = footprint, footprint.slice_type.generation
        self._buckets, self._overlaps_host = Buckets(self.config), overlaps_host
        narrow = self.config.model.quantization
        is_fast = narrow and narrow.activations and narrow.dtype == self._generation.fast_dtype
        self._speed_up = 2 if is_fast else 1

    def of_round(self, mix: Mix, microbatches: float) -> Seconds:
        """From one token of a request to its next, while this many such steps take turns in the stages."""
        config, stages = self.config, [self.of_stage(stage, mix) for stage in self.stages]
        seconds = sum(stages, Seconds())
        if len(stages) > 1:
            hidden = config.model.hidden_size * jnp.dtype(config.dtype).itemsize
            sizes = (
                hidden * config.model.streams_into(first) + 4 * config.model.picks_into(first)
                for first in (each.config.layers.start for each in self.stages[1:])
            )
            transfers = sum(self.of_transfer(config.dp * mix.tokens * size) for size in sizes)
            seconds[Cost.TRANSFERS] = transfers + TRANSFER_SECONDS
            slowest = max(each.total() for each in stages)
            seconds[Cost.WAITING] = max(microbatches * slowest - seconds.total(), 0)
        rows = config.dp * (mix.rows + mix.prompts)
        host = microbatches * (self.constants.host_seconds + rows * self.constants.host_row_seconds)
        seconds[Cost.HOST] = max(host - self._overlaps_host * seconds.total(), 0)
        return seconds

    def of_stage(self, stage: StageCounts, mix: Mix) -> Seconds:
        limits = self.config.limits
        bucket = self._buckets.fit(
            min(mix.tokens, limits.step_tokens), min(mix.rows + mix.prompts, limits.slots)
        )
        seconds, padded = (self._spend(stage.of(mix, *sizes)) for sizes in ((), bucket[:2]))
        seconds[Cost.PADDING] = max(padded.total() - seconds.total(), 0)
        seconds[Cost.LAUNCHES] = (
            len(stage.config.layers) * self.constants.layer_seconds
            + stage.routed_layers * self.constants.routing_seconds
        )
        return seconds

    def of_transfer(self, size: float) -> float:
        """Each host of a stage moves its share of the bytes."""
        return TRANSFER_SECONDS + size / self.footprint.hosts / self.constants.transfer_bytes_per_second

    def _spend(self, counts: Counts) -> Seconds:
        chip, fitted, seconds = self._generation, self.constants, Seconds()

        def either(effort: Effort, matrix_share: float, hbm_share: float) -> tuple[float, float]:
            multiplying = effort.flops / (chip.flops_per_second * matrix_share)
            return multiplying, effort.bytes / (chip.bytes_per_second * hbm_share)

        for effort, speed_up in (*((effort, self._speed_up) for effort in counts.matmuls), (counts.head, 1)):
            multiplying, reading = either(effort, speed_up * fitted.matrix_share, fitted.hbm_share)
            seconds[Cost.MATRIX_UNIT if multiplying > reading else Cost.WEIGHTS] += max(multiplying, reading)
        seconds[Cost.ATTENTION] = counts.row_visits * fitted.row_seconds + sum(
            max(either(effort, fitted.attention_matrix_share, fitted.attention_hbm_share))
            for effort in counts.attention
        )
        for collective, times in counts.collectives.items():
            sending, hops = collective.on_links(chip)
            seconds[Cost.LINKS] += times * sending / fitted.link_share
            seconds[Cost.LATENCY] += times * hops * fitted.hop_seconds
        return seconds
