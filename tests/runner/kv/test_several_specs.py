"""A made-up model whose layers keep what DeepSeek-V4's do: raw, compressed and unfinished entries."""

from collections import Counter
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from simulation.alone import Alone
from simulation.layouts import Model

from podline.cluster.planner.workload import Lengths, ReplicaModel
from podline.kernels.backend import Backend
from podline.runner.config import Limits, StageConfig, cut_into_layer_runs, split_layers
from podline.runner.errors import SetupError
from podline.runner.kv.cache import PageLayout
from podline.runner.kv.page_port import PagePort
from podline.runner.kv.spec import Paged, Reach
from podline.runner.models.mixer_config import AttentionConfig
from podline.runner.programs import Programs
from podline.runner.sharding import make_mesh
from podline.workers.protocol.work import Work
from podline.workers.stage.pool import PoolSize

PAGE = 128
RAW, FINE, COARSE = Reach(), Reach(rate=4), Reach(rate=128)
WINDOW = Paged(1, 256, window=128)
# The tokens that a compressor has yet to make an entry of are a window. At rate 4, entries overlap by half.
SPARSE = (WINDOW, Paged(1, 256, rate=4), Paged(1, 64, rate=4), Paged(1, 512, window=8))
HEAVY = (WINDOW, Paged(1, 256, rate=128), Paged(1, 512, window=128))
LAYERS = [(WINDOW,), SPARSE, HEAVY, SPARSE]


@dataclass(frozen=True)
class Compressing(AttentionConfig):
    cache_specs: tuple = ()


def compressing(model):
    blocks = (
        replace(block, attention=Compressing(**vars(block.attention), cache_specs=specs))
        for block, specs in zip(model.blocks, LAYERS, strict=True)
    )
    return replace(model, blocks=tuple(blocks))


def spec_with(**flags):
    sizes = {"block_size": PAGE, "max_model_len": 8192, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    spec = Model().spec(**sizes | flags)
    model = compressing(spec.last.model)
    return replace(spec, stages=tuple(replace(stage, model=model) for stage in spec.stages))


def test_each_rate_has_groups_and_a_pool_of_its_own():
    groups = spec_with().last.cache_groups
    assert groups.pools == {RAW: [Reach(128), Reach(128), Reach(8)], FINE: [FINE], COARSE: [COARSE]}
    specs = [spec for layer in LAYERS for spec in layer]
    assert [groups.kind_of(number) for number in groups.layers] == [(spec.reach, spec) for spec in specs]


def test_a_compressed_page_has_fewer_entries():
    config = spec_with().last
    layout, sizes = PageLayout.of(config, Backend.PALLAS), Counter()
    for entry, kind in zip(layout.entries, layout.kinds, strict=True):
        assert entry.shape[1] == PAGE // kind.rate
        sizes[kind] += entry.size * 2
    assert (sizes[FINE], sizes[COARSE]) == (2 * 32 * (512 + 128) * 2, 512 * 2)
    assert len(set(layout.places.values())) == 12 and layout.bytes == sizes.total()
    arrays = layout.describe(make_mesh(jax.devices()[:1], 1, 1), 1000)
    assert [len(each) for each in arrays] == [config.pool_size(kind, 1000) for kind in layout.kinds]
    assert sum(each.size * 2 for each in arrays) == layout.pool_bytes(1000)


def test_windows_take_no_more_than_the_slots_can_use_and_the_budget_is_filled():
    spec = spec_with()
    config, layout = spec.last, PageLayout.of(spec.last, Backend.PALLAS)
    assert spec.pages_per_sequence == 8192 // PAGE
    sizes = [[config.pool_size(kind, pages) for kind in (RAW, FINE, COARSE)] for pages in (65, 500, 10**6)]
    even = 500 * (2 * (512 + 128) // 4 + 512 // 128) // 2048
    # One sequence holds 6 pages in each group of windows with two steps in flight, and 2 with none.
    assert sizes == [[1 + 18, 65, 65], [1 + even, 500, 500], [1 + 18 + 3 * 4 * 6, 10**6, 10**6]]
    budget = PoolSize.of(spec, layout, resident=0, free=1 << 30, scratch=0).budget
    assert layout.pool_bytes(budget.pages) <= budget.usable < layout.pool_bytes(budget.pages + 1)


def test_the_planner_counts_every_pool():
    replica = ReplicaModel(spec_with(), None, pages=65)
    assert [replica.capacity(Lengths(length, 1)) for length in (100, 4000, 8000)] == [4, 2, 1]
    assert replica._moved_bytes(1024) == 2 * (
        128 * (4 * 512 + 1024) + 8 * 2 * 1024 + 256 * 2 * (512 + 128) + 8 * 512
    )


def test_a_page_holds_whole_entries():
    with pytest.raises(SetupError, match=r"--block-size 64 .* multiple of 128"):
        spec_with(block_size=64)


def test_pages_travel_between_two_layouts_with_every_spec():
    model, limits = spec_with().last.model, Limits(4, 256, 1024, PAGE)
    stages = [StageConfig(model, layers, limits) for layers in (range(4), *split_layers(model, 2))]
    runs, mesh = cut_into_layer_runs(stages), make_mesh(jax.devices()[:1], 1, 1)
    assert sorted(layer for run in runs for layer in run.layers) == list(range(12))
    parts = []
    for stage in (replace(each, layer_runs=runs) for each in stages):
        layout = PageLayout.of(stage, Backend.PALLAS)
        ports = PagePort.by_reach(stage, layout, Programs(mesh)).values()
        parts.append({key: part.shape for port in ports for key, part in port.describe(1).items()})
    assert parts[0] == parts[1] | parts[2] and not parts[1].keys() & parts[2].keys()
    assert all(parts[0][run.layers[0], 0][3] == PAGE // run.reach.rate for run in runs)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_scheduler_hands_out_and_hits_pages_of_every_kind(stages):
    """The stand-in stages check each page that a step reads, and that its id lies within its pool."""
    spec = spec_with(pipeline_parallel_size=stages, max_model_len=4096)
    replica, dice = Alone(spec, pages=1 + spec.pages_per_sequence), np.random.default_rng(0)
    prompt = dice.integers(100, size=3 * PAGE + 5, dtype=np.int32)
    for cached in 0, 3 * PAGE:
        ask = replica.ask(Work(prompt, max_tokens=3))
        replica.settle()
        assert (ask.start.cached_tokens, len(ask.tokens)) == (cached, 3)
    groups = {each.group for plan in replica.plans for each in plan.new_pages}
    assert groups == set(range(len(spec.last.cache_groups.reaches)))
    asks = [
        replica.ask(Work(dice.integers(100, size=size, dtype=np.int32), 20)) for size in (4070, 2040, 2040)
    ]
    replica.settle()
    assert [len(ask.tokens) for ask in asks] == [20] * 3
