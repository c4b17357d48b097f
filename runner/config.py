"""What is fixed about a stage before it starts."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from podline.runner.errors import SetupError
from podline.runner.models.config import ModelConfig
from podline.runner.spec.config import EagleConfig, NgramConfig

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


@dataclass(frozen=True)
class Limits:
    """Slots and tokens are counted for one data-parallel rank."""

    slots: int
    step_tokens: int
    max_model_len: int
    page_size: int = 16
    bucket_gap: int = 256
    max_logprobs: int = 20

    @property
    def pages_per_slot(self) -> int:
        return -(-self.max_model_len // self.page_size)


# The numbers of pages that are copied at once. Any count is a sum of these, so no padding travels.
PAGE_CHUNKS = (16, 4, 1)


@dataclass(frozen=True)
class PageCuts:
    """Where pages are cut for travel, so that each part lies on one device in both layouts."""

    layers: tuple[int, ...]  # every stage boundary of either side
    heads: int  # KV heads in a part

    def within(self, layers: range) -> list[range]:
        return [range(first, end) for first, end in pairwise(self.layers) if first in layers]


@dataclass(frozen=True)
class StageConfig:
    model: ModelConfig
    layers: range
    limits: Limits
    dtype: str = "bfloat16"
    tp: int = 1
    dp: int = 1
    drafts: int = 0
    drafter: NgramConfig | EagleConfig | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    cuts: PageCuts | None = None  # only where pages travel

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.model.layers

    @property
    def window(self) -> int:
        """How many positions of a row one step can sample."""
        return self.drafts + 1

    @property
    def eagle(self) -> EagleConfig | None:
        return self.drafter if isinstance(self.drafter, EagleConfig) else None

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.eagle.aux_layers if self.eagle else ()

    @property
    def cache_layers(self) -> range:
        """The layers that have pages here. A draft model's comes after the target's last."""
        return range(self.layers.start, self.layers.stop + bool(self.eagle and self.is_last))

    @property
    def kv_heads_per_device(self) -> int:
        return max(self.model.kv_heads // self.tp, 1)

    def kv_heads_of(self, shard: int) -> range:
        first = shard * self.model.kv_heads // self.tp
        return range(first, first + self.kv_heads_per_device)


def split_layers(model: ModelConfig, stages: int) -> list[range]:
    """Divide the layers so that the slowest stage is as fast as it can be, counting the output head."""
    if stages > model.layers:
        raise SetupError(f"{stages} pipeline stages are more than the model's {model.layers} layers.")
    costs = [1.0] * stages
    costs[-1] += model.head_parameters / model.layer_parameters
    counts = [1] * stages
    for _ in range(model.layers - stages):
        lightest = costs.index(min(costs))
        counts[lightest] += 1
        costs[lightest] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Heads are never cut. With more devices than KV heads, each KV head is held by several."""
    return [
        size
        for size in range(1, model.heads + 1)
        if model.heads % size == 0
        and model.hidden_size % size == 0
        and (model.kv_heads % size == 0 or size % model.kv_heads == 0)
    ]
