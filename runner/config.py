"""What is fixed about a stage before it starts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from podline.runner.errors import SetupError
from podline.runner.kv.cache_groups import CacheGroups
from podline.runner.kv.spec import Paged, Reach, Shared, heads_on
from podline.runner.models.config import ModelConfig, MtpConfig
from podline.runner.models.mixer_config import AttentionConfig, CompressedAttentionConfig
from podline.runner.spec.config import DFlashConfig, DraftModelConfig, NgramConfig
from podline.runner.vision.config import VisionConfig

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
TOKEN_TILE = 16  # The TPU lays 16-bit rows out in tiles of this many.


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
    states: int | None = None  # recurrent ones in the pool, if a flag has set them
    steps_in_flight: int = 2  # at most
    states_per_sequence: int = 9  # the most that one holds, with its steps in flight

    @property
    def largest_image(self) -> int:
        return min(self.image_tokens, self.max_model_len, self.whole_image_tokens or self.image_tokens)

    @property
    def pages_per_slot(self) -> int:
        return -(-self.max_model_len // self.page_size)

    def pages_held(self, reach: Reach, in_flight: int) -> int:
        """The most of one sequence in one group. A window's stay while a step may still go back to them."""
        if not reach.window:
            return self.pages_per_slot
        return -(-min(reach.window + in_flight, self.max_model_len) // self.page_size) + 1


class LayerRun(NamedTuple):
    """Layers whose pages travel together, in parts of `heads` that lie on one device on both sides."""

    layers: tuple[int, ...]
    reach: Reach
    all_heads: int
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
    drafter: NgramConfig | DraftModelConfig | MtpConfig | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    kv_dtype: str | None = None  # if it isn't `dtype`
    expert_parallel: bool = False
    lora: LoraConfig | None = None
    layer_runs: tuple[LayerRun, ...] = ()  # of the whole model, and only where pages travel
    hands_over: bool = False  # its prompts to another replica, which runs their last token again
    batch_invariant: bool = False
    returns_experts: bool = False

    def __post_init__(self) -> None:
        if self.limits.page_size % (rate := common_rate(self.model)):
            raise SetupError(
                f"--block-size {self.limits.page_size} would cut through this model's compressed entries. "
                f"It must be a multiple of {rate}."
            )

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
    def kv_itemsize(self) -> int:
        return 1 if self.kv_dtype else 4 if self.dtype == "float32" else 2

    @property
    def draft_model(self) -> DraftModelConfig | None:
        return self.drafter if isinstance(self.drafter, DraftModelConfig) else None

    @property
    def mtp(self) -> MtpConfig | None:
        return self.drafter if isinstance(self.drafter, MtpConfig) else None

    @property
    def draft_attentions(self) -> list[AttentionConfig]:
        """Of a drafter that has layers, and so pages."""
        return (
            self.draft_model.model.attentions
            if self.draft_model
            else [self.mtp.attention]
            if self.mtp
            else []
        )

    @property
    def drafted_positions(self) -> int:
        """How many the drafter may write to, past the last token that a step has run."""
        if isinstance(self.drafter, DFlashConfig):
            return self.drafter.block_size(self.drafts)
        return self.drafts * bool(self.draft_attentions)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.draft_model.aux_layers if self.draft_model else ()

    @cached_property
    def expert_choices(self) -> tuple[int, str]:
        """How many a token makes in a layer, and the type that vLLM gives them."""
        experts = [block.mlp.experts for block in self.model.blocks if block.mlp.experts]
        dtype = "uint8" if max(each.count for each in experts) <= 256 else "uint16"
        return max(each.chosen for each in experts), dtype

    @cached_property
    def cache_layers(self) -> range:
        """Those of `cache_groups` that have pages here. A draft model's come after the target's last."""
        first, end = map(self.model.first_spec, (self.layers.start, self.layers.stop))
        return range(first, end + (self.returns_experts + len(self.draft_attentions)) * self.is_last)

    def tokens_in_flight(self, steps: int) -> int:
        """The most of one sequence, in this many steps."""
        return steps * max(self.limits.step_tokens, 3 * self.window)

    def splits_tokens(self, tokens: int) -> bool:
        """Whether each shard holds only some tokens of a step this large: see `TokenSplit`.

        A step that may be a decode step doesn't, since it would wait for two collectives in the place of one,
        unless it then sends fewer bytes.
        """
        decodes = -(-self.limits.slots * self.window // TOKEN_TILE) * TOKEN_TILE
        return 1 < self.tp <= tokens and (tokens > decodes or self._split_saves_bytes)

    @cached_property
    def _split_saves_bytes(self) -> bool:
        return any(attention.compresses_input for attention in self.model.attentions) or any(
            self.expert_parallel and experts.are_sent_tokens(self.tp, self.dp)
            for experts in {block.mlp.experts for block in self.model.blocks}
            if experts
        )

    def block_input_sizes(self, first: int) -> list[int]:
        """Of what each block from `first` on gets for itself: an embedding, or an image's features."""
        model = self.model
        if model.vision and self.limits.image_tokens and (deep := model.vision.deep_features):
            return [model.hidden_size] * (min(deep, model.layers) - first)
        return [model.block_input_size] * (model.layers - first) if model.block_input_size else []

    def weight_bytes(self, layers: range, tokens: float = float("inf")) -> float:
        """Like `ModelConfig.parameters`. Some checkpoints have only their experts quantized."""
        model = self.model

        def width(module: str) -> float:
            if quantization := model.format_of(f"{model.block_prefix}.{layers[-1]}.{module}"):
                return quantization.bits() / 8
            return 4 if self.dtype == "float32" else 2

        blocks, size = model.blocks[layers.start : layers.stop], model.hidden_size
        attention, mlp = sum(block.attention.parameters(size) for block in blocks), blocks[-1].mlp
        common, shared = model.parameters(layers, 0), mlp.shared
        experts = "experts" if mlp.experts and mlp.experts.apart else f"{mlp.name}.experts"
        return (
            attention * width(f"{blocks[-1].attention.name}.{blocks[-1].attention.output}")
            + (common - attention) * width(f"{shared.name}.{shared.projections[-1]}")
            + (model.parameters(layers, tokens) - common) * width(f"{experts}.0.{mlp.projections[-1]}")
        )

    @cached_property
    def cache_groups(self) -> CacheGroups:
        drafts = [replace(each.pages, window=self.model.widest_window) for each in self.draft_attentions]
        choices = self.model.layers * self.expert_choices[0] if self.returns_experts else 0
        return CacheGroups.of(self.model.cache_specs, self.tp, drafts, choices)

    def pool_size(self, reach: Reach, pages: int) -> int:
        """Of the pool for this kind of cache, in a stage that has room for `pages`.

        A pool of nothing but windows doesn't grow with the context. It takes the memory that the others do,
        up to what every slot needs to run and to leave two windows in the prefix cache.
        """
        if reach.recurrent:
            return self.states_beside(pages)
        groups, limits = self.cache_groups, self.limits
        growing = {each.kind for each in groups.reaches if each.keeps_all}
        if reach.kind in growing or not growing:
            return pages
        least, each = (
            sum(limits.pages_held(group, in_flight) for group in groups.pools[reach.kind])
            for in_flight in (self.tokens_in_flight(limits.steps_in_flight), 0)
        )
        others = sum(groups.numbers_in(kind, self.tp) for kind in growing)
        even = pages * others // groups.numbers_in(reach.kind, self.tp)
        return 1 + min(max(even, least), least + 3 * limits.slots * each)

    def states_beside(self, pages: int) -> int:
        """As many as take the memory that the pages do, up to one and two snapshots for each slot."""
        groups, limits = self.cache_groups, self.limits
        if not groups.has_states:
            return 0
        page = limits.page_size * groups.numbers(self.tp, recurrent=False) * self.kv_itemsize
        even = pages * page // (4 * groups.numbers(self.tp, recurrent=True))
        spare = 1 + limits.states_per_sequence  # the null state, and what admission leaves free
        return limits.states or min(max(even, 2 * spare), spare + 3 * limits.slots)


def common_rate(model: ModelConfig) -> int:
    """The fewest tokens that make whole entries in every cache."""
    return math.lcm(*(spec.rate for spec in model.cache_specs if isinstance(spec, Paged)))


def cut_into_layer_runs(stages: Sequence[StageConfig]) -> tuple[LayerRun, ...]:
    """For pages that travel between these stages, which are those of several layouts."""
    groups, alike = stages[0].cache_groups, defaultdict(list)
    for layer in groups.layers:
        holders = tuple(layer in stage.cache_layers for stage in stages)
        alike[holders, *groups.kind_of(layer)].append(layer)

    def common_heads(heads: int) -> int:
        return math.gcd(*(len(heads_on(0, stage.tp, heads)) for stage in stages))

    return tuple(
        LayerRun(tuple(layers), reach, spec.heads, common_heads(spec.heads))
        for (_, reach, spec), layers in alike.items()
    )


def split_layers(model: ModelConfig, stages: int) -> list[range]:
    """Divide the layers so that the slowest stage is as fast as it can be, counting the output head."""
    if stages > model.layers:
        raise SetupError(f"{stages} pipeline stages are more than the model's {model.layers} layers.")
    sources = [spec.source for spec in model.cache_specs if isinstance(spec, Shared)]
    if stages > (latest_start := min(sources, default=model.layers - 1)) + 1:
        raise SetupError(
            f"This model's layers from {latest_start} on share their KV, and so one stage. "
            f"That allows {latest_start + 1} pipeline stages, not {stages}."
        )
    if stages > (most := max(latest_start + 2 - model.hashed_layers, 1)):
        raise SetupError(
            f"This model's first {model.hashed_layers} layers choose experts by tokens' ids, and so share "
            f"one stage. That allows {most} pipeline stages, not {stages}."
        )
    counts = [1] * (stages - 1) + [model.layers - latest_start]
    counts[0] = max(counts[0], model.hashed_layers)
    costs = [float(count) for count in counts]
    costs[-1] += model.head_parameters * model.layers / model.parameters(range(model.layers))
    for _ in range(model.layers - sum(counts)):
        lightest = costs.index(min(costs))
        counts[lightest] += 1
        costs[lightest] += 1
    ranges = [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]
    if any(model.first_spec(own.start) == model.first_spec(own.stop) for own in ranges):
        raise SetupError(f"Of {stages} pipeline stages, one would have nothing but MLPs. Use fewer.")
    return ranges


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Heads are never cut. With more devices than KV heads, each KV head is held by several."""
    specs = {spec for spec in model.cache_specs if not isinstance(spec, Shared)}
    common = math.gcd(
        model.heads,
        model.hidden_size,
        model.block_input_size,
        *(block.mlp.width(model.hidden_size) for block in model.blocks),
        *(each.groups for each in model.attentions if isinstance(each, CompressedAttentionConfig)),
    )
    sizes = (size for size in range(1, common + 1) if common % size == 0)
    return [size for size in sizes if all(spec.splits_over(size) for spec in specs)]
