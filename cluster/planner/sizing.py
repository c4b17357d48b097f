"""Works out from stages on absent TPUs what a layout holds, how fast it is, and the ingresses it needs."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cache
from typing import Self

import jax

from podline.cluster.config.autoscaling import INGRESS_TARGET_SHARE
from podline.cluster.config.pools import widest_split
from podline.cluster.config.room import has_room
from podline.cluster.planner.constants import Constants
from podline.cluster.planner.counts import Mix, StageCounts
from podline.cluster.planner.step_time import StepTime, planned_footprint
from podline.cluster.tpu.compiler import absent_mesh, abstract_mesh
from podline.cluster.tpu.slices import Generation, SliceType
from podline.kernels.backend import Backend
from podline.runner.budget import check_kernels, measure_scratch, scratch_allowance, shallow
from podline.runner.config import StageConfig
from podline.runner.errors import SetupError
from podline.runner.kv.cache import PageLayout
from podline.runner.loading.weights import Weights
from podline.runner.models.audit import load_with_mtp
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec, resolve_spec
from podline.workers.stage.devices import choose_backend
from podline.workers.stage.pool import PoolSize

_CONTEXT_TOKENS = 1024
# An ingress's CPU time, as `python -m benchmarks.front` measures it on a Xeon at 2.8 GHz.
TOKEN_SECONDS, REQUEST_SECONDS = 75e-6, 6e-3
ANSWER_TOKENS = 500


@dataclass(frozen=True)
class Layout:
    tpu: str
    pp: int
    tp: int
    dp: int
    hosts_per_stage: int
    slices: int  # for one replica

    @classmethod
    def of(cls, spec: ReplicaSpec) -> Self:
        footprint, config, stages = planned_footprint(spec), spec.last, len(spec.stages)
        tpu = str(footprint.slice_type)
        return cls(tpu, stages, config.tp, config.dp, footprint.hosts, footprint.slices_for(stages))

    @property
    def flags(self) -> str:
        return f"--tpu {self.tpu} -pp {self.pp} -tp {self.tp} -dp {self.dp}"


@dataclass(frozen=True)
class ChipMemory:
    """Bytes on one chip."""

    usable: int
    weights: int
    state: int  # page tables, and what the sampler keeps for each slot
    scratch: int
    kv: int  # in a stage that doesn't fit, the least that it would start with
    shortfall: int
    indexer_keys: int  # a part of `kv`
    recurrent_states: int  # of running requests
    snapshots: int  # the other states, which are the prefix cache's


@dataclass(frozen=True)
class Estimate:
    """Of a stage's devices, over all ranks: for a full step of prompts, and for a full step of decoding."""

    context_tokens: int
    prefill_tokens_per_second: float
    # A model that only pools has none of these.
    decode_requests: int | None = None
    decode_tokens_per_second: float | None = None
    decode_step_seconds: float | None = None

    @classmethod
    def of(cls, time: StepTime, kv_tokens: int, sequences: int) -> Self:
        """`kv_tokens` is what one rank's pool holds, and `sequences` the most that it can run."""
        (stage,), dp, limits = time.stages, time.config.dp, time.config.limits
        context = min(_CONTEXT_TOKENS, limits.max_model_len)
        tokens, rows = limits.step_tokens, min(sequences, kv_tokens // context)
        prefill = time.of_stage(stage, Mix(prompt_tokens=tokens, prompt_length=context)).total()
        if time.config.model.pooling:
            return cls(context, dp * tokens / prefill)
        decode = time.of_stage(stage, Mix(rows, context)).total()
        return cls(context, dp * tokens / prefill, dp * rows, dp * rows / decode, decode)


@dataclass(frozen=True)
class StageSizing:
    layers: tuple[int, int]
    weight_bytes: int  # over all chips, with whatever is replicated counted once
    per_chip: ChipMemory
    kv_tokens: int
    full_length_requests: int
    recurrent_states: int
    snapshots: int
    estimate: Estimate | None


@dataclass(frozen=True)
class ReplicaSizing:
    layout: Layout
    kernels: str
    max_model_len: int
    page_size: int
    stages: list[StageSizing]
    compiled: bool  # If not, scratch space is an allowance, or left out where the rest is too large already.
    pages: int | None  # of each rank, if it fits

    @classmethod
    def of(cls, spec: ReplicaSpec, constants: Constants, compiles: bool) -> Self:
        stages, footprint = _abstract_stages(spec, compiles), planned_footprint(spec)
        free = footprint.slice_type.generation.hbm_bytes
        pools = [PoolSize.assuming(spec, stage, free, scratch=0) for stage in stages]
        if may_fit := not any(pool.shortfall for pool in pools):
            scratch_of = measure_scratch if compiles else lambda stage, _: scratch_allowance(stage.config)
            pools = [PoolSize.measure(spec, stage, free, scratch_of) for stage in stages]
        if (pages := _common_pages(pools)) and not compiles:  # Compiling has checked them already.
            for stage in stages:
                check_kernels(stage, pages)
        sizings = [
            _size_stage(spec, stage, pool, pages, constants)
            for stage, pool in zip(stages, pools, strict=True)
        ]
        _, kernels = choose_backend(spec, "tpu")
        lengths = spec.limits.max_model_len, spec.limits.page_size
        return cls(Layout.of(spec), kernels, *lengths, sizings, may_fit and compiles, pages)

    @property
    def shortfall(self) -> int:
        return max(stage.per_chip.shortfall for stage in self.stages)

    @property
    def tokens_per_second(self) -> float:
        """What a replica that fits makes, if it only decodes."""
        return min(each.estimate.decode_tokens_per_second or 0 for each in self.stages if each.estimate)


@dataclass(frozen=True)
class FrontSizing:
    """How many ingresses the replicas can keep busy. Each is a process that uses up to one core."""

    tokens_per_second: float
    ingress_cores: int

    @classmethod
    def of(cls, tokens_per_second: float) -> Self:
        busy = tokens_per_second * (TOKEN_SECONDS + REQUEST_SECONDS / ANSWER_TOKENS)
        return cls(tokens_per_second, math.ceil(busy / INGRESS_TARGET_SHARE))


def estimate_pages(spec: ReplicaSpec) -> int:
    """What each rank's pool would hold, or 0 if the replica doesn't fit. It looks at only a few layers."""
    generation, (backend, _) = planned_footprint(spec).slice_type.generation, choose_backend(spec, "tpu")
    pools = []
    for config in spec.stages:
        if (blocks := StageCounts(config).block_bytes) > generation.hbm_bytes:
            return 0
        resident = round(blocks + _bytes_beside_blocks(shallow(config), generation, backend))
        layout = PageLayout.of(config, backend)
        pools.append(PoolSize.of(spec, layout, resident, generation.hbm_bytes, scratch_allowance(config)))
    return _common_pages(pools) or 0


def _common_pages(pools: list[PoolSize]) -> int | None:
    """A page has the same id in every stage, so all stages have as many as the one with the fewest."""
    return None if any(pool.shortfall for pool in pools) else min(pool.pages for pool in pools)


@cache
def _bytes_beside_blocks(config: StageConfig, generation: Generation, backend: Backend) -> float:
    stage = Stage(config, abstract_mesh(generation, config.dp, config.tp), backend, None)
    return stage.resident_bytes - StageCounts(config).block_bytes


def smallest_layouts(spec: ReplicaSpec) -> list[Layout]:
    """Those with the fewest chips that fit, and the shortest pipeline of the slices that were asked for."""
    asked = planned_footprint(spec).slice_type
    layouts = []
    for slice_type in asked.generation.slices:
        tp = widest_split(spec.last.model, slice_type.devices)
        if tp < slice_type.devices and slice_type != asked and not spec.last.expert_parallel:
            continue  # Ranks hold a copy of the weights each, so they make nothing fit.
        if fitting := next(filter(has_room, _pipelines(spec, slice_type, tp)), None):
            layouts.append(Layout.of(fitting))
    layouts.sort(key=lambda layout: (layout.slices * SliceType.parse(layout.tpu).chips, layout.pp))
    return [layout for place, layout in enumerate(layouts) if place < 3 or layout.tpu == str(asked)]


def _pipelines(spec: ReplicaSpec, slice_type: SliceType, tp: int) -> Iterator[ReplicaSpec]:
    """From the shortest that could hold the weights."""
    model = spec.last.model
    weights = spec.last.weight_bytes(range(model.layers))
    sharing = slice_type.devices if spec.last.expert_parallel else tp
    room = sharing * slice_type.generation.hbm_bytes * spec.options.gpu_memory_utilization
    layout = {
        "tpu": str(slice_type),
        "tensor_parallel_size": tp,
        "data_parallel_size": slice_type.devices // tp,
        "hosts_per_stage": slice_type.hosts,
    }
    for stages in range(math.ceil(weights / room), model.layers + 1):
        options = spec.options.model_copy(update=layout | {"pipeline_parallel_size": stages})
        try:
            yield resolve_spec(options, spec.source, spec.role)
        except SetupError:  # The experts or the layers can't be divided so.
            return


def _abstract_stages(spec: ReplicaSpec, compiles: bool) -> list[Stage]:
    footprint, shape = planned_footprint(spec), (spec.last.dp, spec.last.tp)
    generation = footprint.slice_type.generation
    mesh = absent_mesh(footprint, *shape) if compiles else abstract_mesh(generation, *shape)
    backend, _ = choose_backend(spec, "tpu")
    return [Stage(config, mesh, backend, None) for config in spec.stages]


def _size_stage(
    spec: ReplicaSpec, stage: Stage, pool: PoolSize, pages: int | None, constants: Constants
) -> StageSizing:
    footprint, config, budget = planned_footprint(spec), stage.config, pool.budget
    distinct, on_device = _weight_bytes(stage)
    count, layout, limits = pages or pool.least, stage.layout, config.limits
    states = config.states_beside(count)
    # A request is admitted only while there are states to spare.
    running = min(limits.slots, states - limits.states_per_sequence) if states else 0
    memory = ChipMemory(
        usable=budget.usable,
        weights=on_device,
        state=budget.resident - on_device,
        scratch=budget.scratch,
        kv=layout.pool_bytes(count) - states * layout.state_bytes,
        shortfall=pool.shortfall,
        indexer_keys=count * layout.index_bytes,
        recurrent_states=running * layout.state_bytes,
        snapshots=(states - running) * layout.state_bytes,
    )
    time = StepTime([config], footprint, constants)
    usable_pages = pages - 1 if pages else 0  # Page 0 takes what padding writes.
    rank_tokens = spec.tokens_in(usable_pages)
    full_length = min(usable_pages // spec.pages_per_sequence, running or usable_pages)
    return StageSizing(
        layers=(config.layers.start, config.layers.stop),
        weight_bytes=distinct,
        per_chip=ChipMemory(*(size * stage.mesh.size // footprint.chips for size in astuple(memory))),
        kv_tokens=config.dp * rank_tokens,
        full_length_requests=config.dp * full_length,
        recurrent_states=config.dp * running,
        snapshots=config.dp * max(states - running - 1, 0),
        estimate=Estimate.of(time, rank_tokens, running or limits.slots) if pages else None,
    )


def _weight_bytes(stage: Stage) -> tuple[int, int]:
    """Of the tensors that the stage loads, and of the shards that one device gets."""
    config = stage.config
    weights = Weights.of(config, stage.mesh, stage.backend)
    arrays = {id(array): array for array in jax.tree.leaves(load_with_mtp(weights, config))}
    shards = (math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays.values())
    return weights.distinct_bytes, sum(shards)
