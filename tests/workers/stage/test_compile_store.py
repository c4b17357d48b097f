"""A stage that starts again takes its programs from disk, unless anything about it has changed."""

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from podline.workers.stage.compile_store import CompileStore
from support.clusters.checks import assert_matches_transformers
from support.stages import Ring


@pytest.fixture(autouse=True)
def as_on_a_stage():
    """There JAX's own cache is off, since a program that comes from it can't be stored again."""
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    reset_cache()


def test_programs_come_back_only_for_the_same_stage_and_a_whole_file(tiny_model, tmp_path):
    store, first = CompileStore(tmp_path), Ring(tiny_model)
    with store.programs(first.stages[0], pages=33):
        assert_matches_transformers(tiny_model, first)

    again = Ring(tiny_model)
    with store.programs(again.stages[0], pages=33):
        again.stages[0].programs.freeze()
        assert_matches_transformers(tiny_model, again)

    def stored_for(pages=33, **options):
        (stage,) = Ring(tiny_model, **options).stages
        with store.programs(stage, pages):
            return set(stage.programs.compiled)

    assert stored_for() == set(first.stages[0].programs.compiled)
    assert stored_for(pages=34) == stored_for(kv_dtype="int8") == stored_for(tp=2) == set()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    assert stored_for() == set()
