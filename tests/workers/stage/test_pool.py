"""The size of the KV pool on the CPU, and the flags that set it."""

import os

import jax
import pytest

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.kernels.backend import Backend
from podline.runner.errors import SetupError
from podline.runner.sharding import make_mesh
from podline.runner.stage import Stage
from podline.workers.host import chips
from podline.workers.stage.pool import CPU_POOL_BYTES, PoolSize
from support.tpu import LLAMA_8B, pools_of, save_config

PAGE = 32 * 8 * 16 * 256 * 2  # layers, KV heads, tokens, a key and a value, bytes
SEQUENCE = 1024 // 16 + 1


@pytest.fixture
def size_pool(tmp_path):
    def size(free, **settings):
        spec = pools_of(save_config(tmp_path, LLAMA_8B), max_model_len=1024, **settings).generating
        stage = Stage(spec.last, make_mesh(jax.devices()[:1], 1, 1), Backend.PLAIN, None)
        return PoolSize.assuming(spec, stage, free, scratch=0)

    return size


@pytest.mark.parametrize(
    "settings, pages",
    [
        ({}, CPU_POOL_BYTES // PAGE),
        ({"max_num_seqs": 1}, 2 * SEQUENCE),
        ({"kv_cache_memory_bytes": 1000 * PAGE + 1}, 1000),
        ({"num_gpu_blocks_override": 70, "kv_cache_memory_bytes": 1}, 70),
    ],
)
def test_with_memory_to_spare_the_flags_decide(size_pool, settings, pages):
    assert size_pool(64 << 30, **settings).pages == pages


def test_a_pool_too_small_for_one_sequence_is_refused(size_pool):
    with pytest.raises(SetupError, match=f"which needs {SEQUENCE * PAGE}"):
        size_pool(64 << 30, kv_cache_memory_bytes=SEQUENCE * PAGE - 1)


def test_a_model_too_large_for_its_devices_is_told_to_use_more_stages(size_pool):
    pool = size_pool(8 << 30)
    assert pool.shortfall > 0
    with pytest.raises(SetupError, match=r"Too little memory.*--pipeline-parallel-size"):
        pool.budget.require(pool.least)


def test_a_machine_with_chips_gets_the_pages_of_a_tpu(tiny_model, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for count, page_size in (0, 16), (4, 128):
        monkeypatch.setattr(chips, "count_tpu_chips", lambda count=count: count)
        chips.note_local_chips()
        assert Pools.planned(ServeConfig(model=str(tiny_model))).generating.limits.page_size == page_size
