"""A replica's options with every default worked out and checked against the model."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from enum import StrEnum

from podline.runner.config import (
    Limits,
    LoraConfig,
    StageConfig,
    common_rate,
    cut_into_layer_runs,
    split_layers,
    tensor_parallel_sizes,
)
from podline.runner.errors import SetupError
from podline.runner.kv.spec import Paged, Recurrent
from podline.runner.loading.quantization import FP8, WHILE_LOADING, quantized_matrices
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families import family_of, parse_model_config
from podline.runner.models.hf_config import with_overrides
from podline.workers.config.generation import GenerationDefaults, read_generation_defaults
from podline.workers.config.image_options import image_cache_tokens, whole_image_tokens
from podline.workers.config.options import LORA_RANKS, EngineOptions
from podline.workers.config.pooling import adapt_options, saved_config_changes, with_pooling
from podline.workers.config.speculation import Speculation
from podline.workers.host.chips import uses_local_chips
from podline.workers.protocol.stage_messages import HostId
from podline.workers.sources.kv_folder import check_folder_name
from podline.workers.sources.source import ModelSource

_KV_DTYPES = {"auto": None, "fp8": FP8, "fp8_e4m3": FP8, "fp8_e5m2": "float8_e5m2", "int8": "int8"}
_TPU_PAGE = 128  # A smaller page is a copy too short to reach the bandwidth of HBM.
_AROUND_AN_IMAGE = 2  # tokens that mark its ends
STATES_IN_FLIGHT, STATES_IN_A_STORE = 8, 2
_SEGMENT_TOKENS = 2048


class Role(StrEnum):
    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class ReplicaSpec:
    options: EngineOptions
    source: ModelSource
    weights: ModelSource  # `source`, until they are updated
    stages: tuple[StageConfig, ...]
    hosts_per_stage: int = 1
    role: Role = Role.BOTH
    draft_source: ModelSource | None = None
    tokenizer: ModelSource | None = None  # if it is not the model's
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    weights_version: int = 0  # rises with each update
    weights_label: str = ""
    cache_key: str | None = field(default=None, repr=False)  # Without one, each host uses its own.
    has_peers: bool = False  # in its pool, with which it may exchange pages

    @property
    def has_dummy_weights(self) -> bool:
        return self.options.load_format == "dummy" and not self.weights_version

    @property
    def last(self) -> StageConfig:
        """All stages agree in everything but their layers."""
        return self.stages[-1]

    @property
    def limits(self) -> Limits:
        return self.last.limits

    @property
    def devices_per_host(self) -> int:
        return self.last.tp * self.last.dp // self.hosts_per_stage

    @property
    def hosts(self) -> list[HostId]:
        return [
            HostId(stage, host) for stage in range(len(self.stages)) for host in range(self.hosts_per_stage)
        ]

    @property
    def model_id(self) -> str:
        """The same for two replicas only if they run the same model, and take the same images."""
        digest = hashlib.sha256(repr((self.last.model, self.limits.largest_image)).encode()).hexdigest()[:16]
        dummy = " dummy" * (self.options.load_format == "dummy")
        return f"{self.source.identity} {digest}{dummy}"

    @property
    def pages_per_sequence(self) -> int:
        """The most that one holds in any one pool."""
        in_flight = self.last.tokens_in_flight(len(self.stages) + self.options.async_scheduling)
        pools = self.last.cache_groups.pools.values()
        return max(sum(self.limits.pages_held(reach, in_flight) for reach in groups) for groups in pools)

    @property
    def least_microbatch(self) -> int:
        """Prompts are cut into steps this small, so that one can fill several stages."""
        limits = self.limits
        if not self.options.enable_chunked_prefill:
            return limits.step_tokens
        image = limits.whole_image_tokens
        with_image = image + _AROUND_AN_IMAGE + limits.slots * self.last.window if image else 0
        return max(limits.step_tokens // 4, 32, with_image)

    def tokens_in(self, pages: int) -> int:
        """How many tokens this many pages hold, in sequences of the greatest length."""
        return pages * self.limits.page_size * self.limits.pages_per_slot // self.pages_per_sequence

    @property
    def sends_pages(self) -> bool:
        return self.role == Role.PREFILL or self.has_peers or bool(self.options.tiers)

    @property
    def receives_pages(self) -> bool:
        return self.role == Role.DECODE or self.has_peers or bool(self.options.tiers)

    @property
    def segment(self) -> int:
        """How many of a sequence's pages are copied at once, in each cache group."""
        limits = self.limits
        return min(-(-max(limits.step_tokens, _SEGMENT_TOKENS) // limits.page_size), limits.pages_per_slot)

    @property
    def segment_window(self) -> int:
        """The same over all cache groups."""
        return self.segment * sum(not reach.recurrent for reach in self.last.cache_groups.reaches)

    @property
    def transfer_window(self) -> int:
        """How many pages may be on their way between replicas. A prefilled prompt travels in one piece."""
        return self.segment_window if self.role == Role.BOTH else self.pages_per_sequence

    @property
    def stores_in_flight(self) -> int:
        """For each tier and reach. Each waits behind the steps that are in the pipeline."""
        return len(self.stages) + 2

    @property
    def in_flight(self) -> tuple[int, int]:
        """The pages and the states for whose copies the pool leaves room."""
        hands_off, tiers, stores = self.role != Role.BOTH, self.options.tiers, self.stores_in_flight
        return (
            hands_off * self.transfer_window + tiers * (1 + stores) * self.segment_window,
            hands_off * STATES_IN_FLIGHT + tiers * (STATES_IN_FLIGHT + stores * STATES_IN_A_STORE),
        )


def read_hf_config(options: EngineOptions, source: ModelSource) -> Json:
    """The one config.json, with --hf-overrides, that both vLLM and the stages go by."""
    raw = source.read_config()
    overrides = {**saved_config_changes(options, source), **(options.hf_overrides or {})}
    # vLLM's users choose another family by its architecture.
    if "architectures" in overrides and "text_config" not in raw:
        raw["model_type"] = None
    model_type = family_of(raw | overrides).model_type
    return with_overrides(raw | {"model_type": model_type}, overrides, model_type)


def read_model(options: EngineOptions, source: ModelSource) -> ModelConfig:
    raw = read_hf_config(options, source)
    model = with_pooling(parse_model_config(raw), raw, options, source)
    wanted, stored = WHILE_LOADING.get(options.quantization), model.quantization
    if wanted and stored and stored.dtype != wanted.dtype:
        raise SetupError(
            f"--quantization {options.quantization} needs a checkpoint that isn't quantized yet. "
            f"Without the flag, this one is served as it is, in {stored.dtype}."
        )
    if stored and (names := source.tensor_names()):
        stored = replace(stored, skipped=())
        model = replace(model, quantized=quantized_matrices(stored, model.naming, names))
    quantization = stored or wanted
    if options.quantize_activations:
        if not quantization or quantization.nibbles:
            narrowest = quantization and quantization.nibbles
            raise SetupError(
                "--quantize-activations needs 8-bit weights: an FP8 checkpoint, or --quantization int8 or "
                f"fp8. These are in {narrowest.dtype if narrowest else '16 bits or more'}."
            )
        quantization = replace(quantization, activations=True)
    return replace(model, quantization=quantization)


def resolve_spec(
    options: EngineOptions,
    source: ModelSource,
    role: Role = Role.BOTH,
    draft_source: ModelSource | None = None,
    generation: GenerationDefaults | None = None,
) -> ReplicaSpec:
    """The last two are looked up, unless an earlier look has pinned them."""
    _check_tiers(options)
    model = read_model(options, source)
    options = adapt_options(options, model, has_two_pools=role != Role.BOTH)
    tp, dp = options.tensor_parallel_size or 1, options.data_parallel_size
    hosts = options.hosts_per_stage or 1
    if tp not in (sizes := tensor_parallel_sizes(model)):
        raise SetupError(
            f"A tensor-parallel size of {tp} can't divide this model's {model.heads} heads and "
            f"{model.kv_heads} KV heads. These sizes can: {', '.join(map(str, sizes))}."
        )
    if tp * dp % hosts:
        raise SetupError(f"A stage's {tp * dp} devices (tp x dp) can't be divided among {hosts} hosts.")
    dtype = "bfloat16" if options.dtype == "auto" else options.dtype
    speculation = (
        None if options.speculative_config is None else Speculation.parse(options.speculative_config)
    )
    drafts = speculation.num_speculative_tokens if speculation else 0
    limits = _with_room_for_images(_limits(options, model), options, model, drafts)
    limits = _with_states(limits, options, model)
    model = model.limited_to(limits.max_model_len)
    if options.enable_expert_parallel:
        _check_expert_parallelism(model, tp * dp)
    if options.enable_return_routed_experts and (
        model.pooling or not any(block.mlp.experts for block in model.blocks)
    ):
        raise SetupError("--enable-return-routed-experts needs a model that has experts and generates.")
    drafter, draft_source = (
        speculation.drafter(model, tp, options, draft_source) if speculation else (None, None)
    )
    if limits.step_tokens <= drafts:
        raise SetupError(f"--max-num-batched-tokens must be more than the {drafts} speculative tokens.")
    shared = StageConfig(
        model,
        range(model.layers),
        limits,
        dtype,
        tp,
        dp,
        drafts,
        drafter,
        options.logprobs_mode,
        _KV_DTYPES[options.kv_cache_dtype],
        options.enable_expert_parallel,
        _lora(options, limits),
        hands_over=role == Role.PREFILL,
        batch_invariant=options.batch_invariant,
        returns_experts=options.enable_return_routed_experts,
    )
    stages = tuple(
        replace(shared, layers=layers) for layers in split_layers(model, options.pipeline_parallel_size)
    )
    generation = generation or read_generation_defaults(options, source, model)
    spec = ReplicaSpec(options, source, source, stages, hosts, role, draft_source, generation=generation)
    if (pages := options.num_gpu_blocks_override) and pages <= spec.pages_per_sequence:
        raise SetupError(
            f"--num-gpu-blocks-override {pages} is too few pages for one sequence of {limits.max_model_len} "
            f"tokens, which needs {spec.pages_per_sequence + 1}. Raise it, or lower --max-model-len."
        )
    return spec


def line_up(*pools: ReplicaSpec) -> list[ReplicaSpec]:
    """Give pools whose pages travel the same sizes of page and image, and layer runs that suit all."""
    if not any(pool.sends_pages for pool in pools):
        return list(pools)
    layer_runs = cut_into_layer_runs([stage for pool in pools for stage in pool.stages])
    page_size = max(pool.limits.page_size for pool in pools)
    image_tokens = min(pool.limits.image_tokens for pool in pools)
    whole = min(filter(None, (pool.limits.whole_image_tokens for pool in pools)), default=None)

    def adapt(stage: StageConfig) -> StageConfig:
        limits = replace(
            stage.limits, page_size=page_size, image_tokens=image_tokens, whole_image_tokens=whole
        )
        return replace(stage, layer_runs=layer_runs, limits=limits)

    return [replace(pool, stages=tuple(map(adapt, pool.stages))) for pool in pools]


def _check_tiers(options: EngineOptions) -> None:
    if options.tiers and not options.enable_prefix_caching:
        raise SetupError(
            "KV offloading extends the prefix cache, so it can't go with --no-enable-prefix-caching."
        )
    if options.kv_offloading_dir:
        check_folder_name(options.kv_offloading_dir)
    elif options.kv_offloading_dir_size != EngineOptions.model_fields["kv_offloading_dir_size"].default:
        raise SetupError("--kv-offloading-dir-size needs --kv-offloading-dir.")


def _check_expert_parallelism(model: ModelConfig, devices: int) -> None:
    if not (counts := [block.mlp.experts.count for block in model.blocks if block.mlp.experts]):
        raise SetupError("--enable-expert-parallel needs a model with experts.")
    if counts[0] % devices:
        raise SetupError(
            f"--enable-expert-parallel can't divide {counts[0]} experts among {devices} devices (tp x dp)."
        )


def _lora(options: EngineOptions, limits: Limits) -> LoraConfig | None:
    if not options.enable_lora:
        for name in ("max_loras", "max_lora_rank"):
            if getattr(options, name) != EngineOptions.model_fields[name].default:
                raise SetupError(f"--{name.replace('_', '-')} needs --enable-lora.")
        return None
    if options.max_lora_rank not in LORA_RANKS:
        raise SetupError(f"--max-lora-rank must be one of {LORA_RANKS}, not {options.max_lora_rank}.")
    return LoraConfig(min(options.max_loras, limits.slots), options.max_lora_rank)


def _limits(options: EngineOptions, model: ModelConfig) -> Limits:
    length = options.max_model_len
    if length is None or length == "auto":
        length = model.context_length
    elif length > model.longest_context:
        raise SetupError(
            f"--max-model-len {length} is more than the model's {model.longest_context} positions."
        )
    default_slots, default_tokens = (256, 2048) if options.tpu else (64, 512)
    if not options.enable_chunked_prefill:
        default_tokens = max(default_tokens, length)
    tokens = options.max_num_batched_tokens or max(default_tokens, options.max_num_seqs or 0)
    slots = options.max_num_seqs or min(default_slots, tokens)
    if tokens < slots:
        raise SetupError(f"--max-num-batched-tokens ({tokens}) must be at least --max-num-seqs ({slots}).")
    if tokens < length and not options.enable_chunked_prefill:
        raise SetupError(
            f"Without chunked prefill, --max-num-batched-tokens ({tokens}) must be at least "
            f"--max-model-len ({length})."
        )
    kv_dtype = _KV_DTYPES[options.kv_cache_dtype]
    page_size = options.block_size or math.lcm(
        _tpu_default_page(model, slots, length, kv_dtype) if options.tpu or uses_local_chips() else 16,
        common_rate(model),
    )
    images = image_cache_tokens(options, model.vision, length)
    limits = Limits(slots, tokens, length, page_size, options.bucket_gap, options.max_logprobs, images)
    return replace(limits, steps_in_flight=options.pipeline_parallel_size + 1)


def _with_room_for_images(limits: Limits, options: EngineOptions, model: ModelConfig, drafts: int) -> Limits:
    """An image that must lie within one step would starve, unless it fits beside all other rows."""
    if not (image := whole_image_tokens(options, model)):
        return limits
    others = limits.slots * (1 + drafts)
    needed = image + _AROUND_AN_IMAGE + others
    tokens = options.max_num_batched_tokens or max(limits.step_tokens, needed + -needed % 16)
    room = min(tokens - others, options.long_prefill_token_threshold or tokens) - _AROUND_AN_IMAGE
    if room < image and "max_soft_tokens" in (options.mm_processor_kwargs or {}):
        raise SetupError(
            f"A step must hold an image of {image} tokens. That takes --max-num-batched-tokens {needed}, "
            f"and no --long-prefill-token-threshold below {image + _AROUND_AN_IMAGE}."
        )
    return replace(limits, step_tokens=tokens, whole_image_tokens=max(min(image, room), 1))


def _with_states(limits: Limits, options: EngineOptions, model: ModelConfig) -> Limits:
    """A sequence holds a state for each chunk in flight, beside snapshots and the pages of its drafts."""
    states, each = options.num_gpu_states_override, options.pipeline_parallel_size + 8
    if states and not any(isinstance(spec, Recurrent) for spec in model.cache_specs):
        raise SetupError("--num-gpu-states-override needs a model with recurrent layers.")
    if states and states <= each:
        raise SetupError(
            f"--num-gpu-states-override {states} is too few for one sequence, which needs {each + 1}."
        )
    return replace(limits, states=states, states_per_sequence=each)


def _tpu_default_page(model: ModelConfig, slots: int, max_model_len: int, kv_dtype: str | None) -> int:
    """The indexer's kernel takes a page of compressed keys only if it is as large as any other must be."""
    rates = (spec.rate for spec in model.cache_specs if isinstance(spec, Paged) and spec.index_width)
    least = max(rates, default=1) * tpu_page_size(1, 1, kv_dtype)
    return math.lcm(tpu_page_size(slots, max_model_len, kv_dtype), least, _TPU_PAGE)


def tpu_page_size(slots: int, max_model_len: int, kv_dtype: str | None) -> int:
    from podline.kernels.attention.pallas import smallest_page_size  # Slow to import.

    return smallest_page_size(slots, max_model_len, kv_dtype or "bfloat16")
