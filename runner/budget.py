"""Divides a device's memory among weights, the programs' scratch space and KV pages."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import jax

from podline.kernels.backend import Backend
from podline.runner.batching.plan import StepPlan
from podline.runner.config import StageConfig
from podline.runner.errors import SetupError
from podline.runner.models.config import NO_MLP, BlockConfig
from podline.runner.sharding import AnyMesh
from podline.runner.stage import Stage
from podline.runner.vision.config import Qwen3Vision


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**29 else f"{count / 2**20:.1f} MiB"


def pages_within(room: int, pool: Callable[[int], int]) -> int:
    return bisect_right(range(2**31), room, key=pool) - 1


@dataclass(frozen=True)
class Budget:
    """Bytes on one device."""

    usable: int
    resident: int
    scratch: int
    pool: Callable[[int], int]  # for this many pages, with the recurrent states beside them

    @property
    def pages(self) -> int:
        return pages_within(self.usable - self.resident - self.scratch, self.pool)

    def needed(self, pages: int) -> int:
        return self.resident + self.scratch + self.pool(pages)

    def require(self, pages: int) -> None:
        if (needed := self.needed(pages)) > self.usable:
            raise SetupError(
                f"Too little memory: each device needs {format_bytes(needed)} "
                f"({format_bytes(self.resident)} of weights, {format_bytes(self.scratch)} of scratch space "
                f"and {format_bytes(self.pool(pages))} of KV pages), and has {format_bytes(self.usable)}. "
                "Use more stages (--pipeline-parallel-size), a lower --max-model-len or a smaller KV pool."
            )


def scratch_allowance(config: StageConfig) -> int:
    """More than a stage's programs are seen to need. It is for where compiling them wouldn't pay."""
    model, limits = config.model, config.limits
    mlps = [block.mlp for block in model.blocks]
    chosen = max(mlp.experts.chosen if mlp.experts else 1 for mlp in mlps)
    copies = chosen * (config.dp if config.expert_parallel else 1)
    inner = max(mlp.size for mlp in mlps) // config.tp
    activations = limits.step_tokens * ((copies + _most_streams(config) - 1) * model.hidden_size + inner)
    samples = config.is_last and not model.pooling
    logits = limits.slots * config.window * model.vocab_size // config.tp if samples else 0
    is_sparse = any(attention.indexer or attention.block_indexer for attention in model.attentions)
    scores = limits.step_tokens * limits.max_model_len if is_sparse else 0
    return 4 * (4 * activations + 20 * logits + 2 * scores) + (64 << 20)


def measure_scratch(stage: Stage, pages: int) -> int:
    """Compiles the largest programs of a stage like this one, with a pool of this size.

    A layer reuses the scratch space of the one before it, so a few stand for all.
    """
    config, few = stage.config, shallow(stage.config)
    unseen = max(_most_streams(config) - _most_streams(few), 0) * config.model.hidden_size
    return _scratch(few, stage.mesh, stage.backend, pages) + 4 * unseen * config.limits.step_tokens


def check_kernels(stage: Stage, pages: int) -> None:
    """Traces the largest step on an abstract mesh, which refuses a kernel that the chip can't hold."""
    _trace_layers(shallow(stage.config), stage.mesh, stage.backend, pages)


@cache
def _trace_layers(config: StageConfig, mesh: AnyMesh, backend: Backend, pages: int) -> None:
    stage = Stage(config, mesh, backend, None)
    stage.allocate(pages)
    bucket = stage.buckets.all()[0]
    stage.forward(StepPlan(), bucket, stage.describe_inflow(bucket))


def _most_streams(config: StageConfig) -> int:
    return max(map(config.model.streams_into, range(config.layers.start, config.layers.stop + 1)))


def shallow(config: StageConfig) -> StageConfig:
    """One block of each kind, and at least two."""
    unshared = config.model.with_attentions(lambda attention: replace(attention, kv_source=None))
    own = unshared.blocks[config.layers.start : config.layers.stop]
    kinds = tuple(dict.fromkeys(own))
    kinds *= 2 if len(kinds) == 1 < len(own) else 1
    # Blocks around it stand for the other stages. The stage itself may have only recurrent ones.
    other = (BlockConfig(unshared.attentions[0], NO_MLP),)
    before, after = other[: not config.is_first], other[: not config.is_last]
    if draft := config.draft_model:
        config = replace(config, drafter=replace(draft, aux_layers=(0,) * len(draft.aux_layers)))
    vision = config.vision and replace(
        config.vision, layers=min(config.vision.layers, max(config.vision.deep_features, 2))
    )
    if isinstance(vision, Qwen3Vision):
        vision = replace(vision, deep_layers=tuple(range(vision.deep_features)))
    model = replace(config.model, blocks=before + kinds + after, vision=vision)
    return replace(config, model=model, layers=range(len(before), len(before) + len(kinds)), layer_runs=())


@cache
def _scratch(config: StageConfig, mesh: AnyMesh, backend: Backend, pages: int) -> int:
    stage = Stage(config, mesh, backend, None)
    stage.allocate(pages)
    try:
        stage.rehearse(stage.buckets.all()[0])
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise SetupError(
            "The largest step is too large for a device. Lower --max-num-batched-tokens or --max-num-seqs. "
            f"The compiler says: {str(error).splitlines()[0]}"
        ) from None
    return stage.programs.scratch_bytes()
