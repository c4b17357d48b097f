"""A stage that starts again takes its programs from disk, unless anything about it has changed."""

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from podline.workers.host.cache_key import cache_key
from podline.workers.stage.compile_store import CompileStore
from support.clusters.checks import assert_matches_transformers
from support.clusters.client import together
from support.damage import Trap, damaged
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
    store, first = CompileStore(tmp_path, "key"), Ring(tiny_model)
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


def test_nothing_is_unpickled_from_a_file_that_this_key_has_not_signed(tiny_model, tmp_path):
    folder, trap, (stage,) = tmp_path / "shared", Trap(tmp_path), Ring(tiny_model).stages
    ours, theirs = CompileStore(folder, "ours"), CompileStore(folder, "theirs")
    path = ours._path("programs", stage, 33)
    theirs._write(path, trap)
    ours._write(folder / "another name", trap)
    forgeries = [
        path.read_bytes(),
        (folder / "another name").read_bytes(),
        trap.pickled,
        bytes(32) + trap.pickled,
    ]
    for content in [*forgeries, *damaged(forgeries[1], seed=0, count=50)]:
        path.write_bytes(content)
        with ours.programs(stage, 33):
            assert not stage.programs.compiled
    assert not trap.has_run
    ours._read(folder / "another name", repr)
    assert trap.has_run


def test_the_key_lasts_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("PODLINE_CACHE_KEY", raising=False)
    (key,) = set(together(4 * [cache_key]))
    assert len(key) == 64 and (tmp_path / "podline/key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "podline/key").chmod(0o644)
    assert cache_key() != key
    monkeypatch.setenv("PODLINE_CACHE_KEY", "chosen")
    assert cache_key() == "chosen"
