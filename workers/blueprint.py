"""A replica's options with every default worked out and checked against the model."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum

from podline.runner.config import Limits, PageCuts, StageConfig, split_layers, tensor_parallel_sizes
from podline.runner.errors import SetupError
from podline.runner.models.config import ModelConfig, parse_model_config
from podline.workers.hub import ModelSource
from podline.workers.messages import HostId
from podline.workers.options import EngineOptions
from podline.workers.speculation import Speculation


class Role(StrEnum):
    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class Blueprint:
    options: EngineOptions
    source: ModelSource
    weights: ModelSource  # `source`, until they are updated
    stages: tuple[StageConfig, ...]
    hosts_per_stage: int = 1
    role: Role = Role.BOTH
    draft_source: ModelSource | None = None
    weights_version: int = 0  # rises with each update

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
        """The same for two replicas only if they run the same model."""
        return f"{self.source.commit or self.source.known_folder} {self.last.model}"

    @property
    def transfer_window(self) -> int:
        """How many pages may be on their way between replicas at once: those of the longest prompt."""
        return 0 if self.role == Role.BOTH else self.limits.pages_per_slot


def read_model(options: EngineOptions, source: ModelSource) -> ModelConfig:
    return parse_model_config(source.read_config() | (options.hf_overrides or {}))


def draw_blueprint(options: EngineOptions, source: ModelSource, role: Role = Role.BOTH) -> Blueprint:
    model = read_model(options, source)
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
    limits = _limits(options, model)
    drafts, drafter, draft_source = 0, None, None
    if options.speculative_config is not None:
        speculation = Speculation.parse(options.speculative_config)
        drafts, (drafter, draft_source) = speculation.num_speculative_tokens, speculation.drafter(model, tp)
        if limits.step_tokens <= drafts:
            raise SetupError(f"--max-num-batched-tokens must be more than the {drafts} speculative tokens.")
    stages = tuple(
        StageConfig(model, layers, limits, dtype, tp, dp, drafts, drafter, options.logprobs_mode)
        for layers in split_layers(model, options.pipeline_parallel_size)
    )
    return Blueprint(options, source, source, stages, hosts, role, draft_source)


def pair_up(*pools: Blueprint) -> list[Blueprint]:
    """Give a prefill and a decode pool the same size of page, and cuts that suit both."""
    boundaries = {0, *(stage.cache_layers.stop for pool in pools for stage in pool.stages)}
    cuts = PageCuts(tuple(sorted(boundaries)), math.gcd(*(pool.last.kv_heads_per_device for pool in pools)))
    page_size = max(pool.limits.page_size for pool in pools)

    def adapt(stage: StageConfig) -> StageConfig:
        return replace(stage, cuts=cuts, limits=replace(stage.limits, page_size=page_size))

    return [replace(pool, stages=tuple(map(adapt, pool.stages))) for pool in pools]


def _limits(options: EngineOptions, model: ModelConfig) -> Limits:
    length = _max_model_len(options.max_model_len, model)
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
    page_size = options.block_size or (tpu_page_size(slots, length) if options.tpu else 16)
    limits = Limits(slots, tokens, length, page_size, options.bucket_gap, options.max_logprobs)
    if (pages := options.num_gpu_blocks_override) and pages <= limits.pages_per_slot:
        raise SetupError(
            f"--num-gpu-blocks-override {pages} is too few pages for one sequence of {length} tokens, "
            f"which needs {limits.pages_per_slot + 1}. Raise it, or lower --max-model-len."
        )
    return limits


def tpu_page_size(slots: int, max_model_len: int) -> int:
    from podline.kernels.attention_pallas import smallest_page_size  # Slow to import.

    return smallest_page_size(slots, max_model_len)


def _max_model_len(wanted: int | None, model: ModelConfig) -> int:
    window = model.sliding_window or model.context_length
    if wanted is None:
        return min(model.context_length, window)
    if wanted > model.context_length:
        raise SetupError(
            f"--max-model-len {wanted} is more than the model's {model.context_length} positions."
        )
    if wanted > window:
        raise SetupError(
            f"--max-model-len {wanted} is more than the model's sliding window of {window} tokens, "
            "and sliding windows are not supported."
        )
    return wanted
