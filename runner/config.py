"""What is fixed about a stage before it starts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from podline.runner.errors import SetupError
from podline.runner.kv.cache_groups import CacheGroups
from podline.runner.models.config import KVShape, ModelConfig
from podline.runner.spec.config import EagleConfig, NgramConfig
from podline.runner.vision.config import VisionConfig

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
    image_tokens: int = 0  # whose embeddings the first stage keeps; with 0 it takes no images
    whole_image_tokens: int | None = None  # the most of one image, in a model that needs it within one step

    @property
    def largest_image(self) -> int:
        return min(self.image_tokens, self.max_model_len, self.whole_image_tokens or self.image_tokens)

    @property
    def pages_per_slot(self) -> int:
        return -(-self.max_model_len // self.page_size)


# The numbers of pages that are copied at once. Any count is a sum of these, so no padding travels.
PAGE_CHUNKS = (16, 4, 1)


class LayerRun(NamedTuple):
    """Layers whose pages travel together, in parts of `heads` that lie on one device on both sides."""

    layers: tuple[int, ...]
    window: int | None
    shape: KVShape
    heads: int


@dataclass(frozen=True)
class LoraConfig:
    max_loras: int  # adapters on the devices at once, for each rank
    rank: int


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
    kv_dtype: str | None = None  # if it isn't `dtype`
    expert_parallel: bool = False
    lora: LoraConfig | None = None
    layer_runs: tuple[LayerRun, ...] = ()  # of the whole model, and only where pages travel

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.model.layers

    @property
    def vision(self) -> VisionConfig | None:
        """The image encoder that this stage runs."""
        return self.model.vision if self.is_first and self.limits.image_tokens else None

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

    def block_input_sizes(self, first: int) -> list[int]:
        """Of what each block from `first` on gets for itself: an embedding, or an image's features."""
        model = self.model
        if model.vision and self.limits.image_tokens and (deep := model.vision.deep_features):
            return [model.hidden_size] * (min(deep, model.layers) - first)
        return [model.block_input_size] * (model.layers - first) if model.block_input_size else []

    def weight_bytes(self, layers: range, tokens: float = float("inf")) -> float:
        """Like `ModelConfig.parameters`. Some checkpoints have only their experts quantized."""
        model, quantization = self.model, self.model.quantization

        def width(module: str) -> float:
            if quantization and quantization.covers(f"{model.prefix}.layers.{layers[-1]}.{module}"):
                return quantization.bits() / 8
            return 4 if self.dtype == "float32" else 2

        blocks, size = model.blocks[layers.start : layers.stop], model.hidden_size
        attention, mlp = sum(block.attention.parameters(size) for block in blocks), blocks[-1].mlp
        common, down = model.parameters(layers, 0), mlp.projections[-1]
        experts = "experts" if mlp.experts and mlp.experts.apart else f"{mlp.name}.experts"
        return (
            attention * width("self_attn.o_proj")
            + (common - attention) * width(f"{mlp.name}.{down}")
            + (model.parameters(layers, tokens) - common) * width(f"{experts}.0.{down}")
        )

    @cached_property
    def cache_groups(self) -> CacheGroups:
        return CacheGroups.of(self.model, self.tp, self.eagle.model if self.eagle else None)


def cut_into_layer_runs(stages: Sequence[StageConfig]) -> tuple[LayerRun, ...]:
    """For pages that travel between these stages, which are those of several layouts."""
    groups, alike = stages[0].cache_groups, defaultdict(list)
    for layer, (group, shape, _) in groups.layers.items():
        holders = tuple(layer in stage.cache_layers for stage in stages)
        alike[holders, groups.windows[group], shape].append(layer)
    return tuple(
        LayerRun(
            tuple(layers), window, shape, math.gcd(*(len(shape.heads_of(0, stage.tp)) for stage in stages))
        )
        for (_, window, shape), layers in alike.items()
    )


def split_layers(model: ModelConfig, stages: int) -> list[range]:
    """Divide the layers so that the slowest stage is as fast as it can be, counting the output head."""
    if stages > model.layers:
        raise SetupError(f"{stages} pipeline stages are more than the model's {model.layers} layers.")
    sources = [block.attention.kv_source for block in model.blocks if block.attention.kv_source is not None]
    if stages > (latest_start := min(sources, default=model.layers - 1)) + 1:
        raise SetupError(
            f"This model's layers from {latest_start} on share their KV, and so one stage. "
            f"That allows {latest_start + 1} pipeline stages, not {stages}."
        )
    counts = [1] * (stages - 1) + [model.layers - latest_start]
    costs = [float(count) for count in counts]
    costs[-1] += model.head_parameters * model.layers / model.parameters(range(model.layers))
    for _ in range(model.layers - sum(counts)):
        lightest = costs.index(min(costs))
        counts[lightest] += 1
        costs[lightest] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Heads are never cut. With more devices than KV heads, each KV head is held by several."""
    kv_heads = {block.attention.kv_shape.heads for block in model.blocks}
    return [
        size
        for size in range(1, model.heads + 1)
        if math.gcd(model.heads, model.hidden_size, model.block_input_size) % size == 0
        and all(count % size == 0 or size % count == 0 for count in kv_heads)
    ]
