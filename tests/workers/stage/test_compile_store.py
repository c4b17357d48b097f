"""A stage that starts again takes its programs from disk, unless anything about it has changed."""

import os

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from podline.workers.host.caches import cache_key
from podline.workers.stage.compile_store import CompileStore, StoredPrograms
from podline.workers.stage.compiler import Compiler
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


def warmed_up(model, store, pages=33, **options):
    """A ring of one stage, and the programs that it took from the store before it traced any."""
    ring = Ring(model, **options)
    (stage,) = ring.stages
    stage.programs.compiled.clear()
    compiler = Compiler(stage.programs, StoredPrograms(store, stage, pages), cpus=2)
    compiler.load_stored()
    loaded = set(stage.programs.compiled)

    def rehearse():
        stage.allocate(pages)
        for bucket in stage.buckets.all():
            stage.rehearse(bucket)

    compiler.compile_all(rehearse, report=lambda *_: None)
    rehearse()
    stage.programs.freeze()
    return ring, loaded


@pytest.fixture
def compiles(monkeypatch):
    counted, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: counted.append(1) or compile_(self))
    return counted


def test_each_program_is_compiled_once_and_comes_back_only_for_the_same_stage(tiny_model, tmp_path, compiles):
    store = CompileStore(tmp_path, "key")
    (first, _), (second, _) = together(2 * [lambda: warmed_up(tiny_model, store)])
    everything = set(first.stages[0].programs.compiled)
    assert len(compiles) == len(everything) + 2  # Each `Ring` makes a pool of its own first.
    assert_matches_transformers(tiny_model, second)

    cut_short = StoredPrograms(store, first.stages[0], 33).path(("layers", 16))
    cut_short.write_bytes(cut_short.read_bytes()[:1000])
    again, loaded = warmed_up(tiny_model, store)
    assert everything - loaded == {("layers", 16)}
    assert_matches_transformers(tiny_model, again)

    def stored_for(pages=33, **options):
        return set(StoredPrograms(store, Ring(tiny_model, **options).stages[0], pages).present())

    assert stored_for() == everything
    assert stored_for(pages=34) == stored_for(kv_dtype="int8") == stored_for(tp=2) == set()


def test_pruning_keeps_what_was_used_last_and_what_is_not_ours(tmp_path):
    store = CompileStore(tmp_path, "key")
    paths = [tmp_path / f"programs-{64 * digit}-layers-16" for digit in "0123"]
    locks = [path.with_suffix(".lock") for path in paths[:2]]
    for age, path in enumerate([tmp_path / "notes.txt", locks[0], *paths]):
        store.write(path, lambda: bytes(1000))
        os.utime(path, (age, age))
    locks[1].touch()
    assert store.read(paths[0], len) == 1000
    store.prune(2500)
    assert set(tmp_path.iterdir()) == {paths[0], paths[3], locks[1], tmp_path / "notes.txt"}


def test_nothing_is_unpickled_from_a_file_that_this_key_has_not_signed(tiny_model, tmp_path):
    folder, trap, (stage,) = tmp_path / "shared", Trap(tmp_path), Ring(tiny_model).stages
    ours, theirs = CompileStore(folder, "ours"), CompileStore(folder, "theirs")
    stored = StoredPrograms(ours, stage, 33)
    path = stored.path(("layers", 16))
    theirs.write(path, lambda: trap)
    ours.write(folder / "another name", lambda: trap)
    forgeries = [
        path.read_bytes(),
        (folder / "another name").read_bytes(),
        trap.pickled,
        bytes(32) + trap.pickled,
    ]
    for content in [*forgeries, *damaged(forgeries[1], seed=0, count=50)]:
        path.write_bytes(content)
        assert stored.load(("layers", 16)) is None
    assert not trap.has_run
    ours.read(folder / "another name", repr)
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
