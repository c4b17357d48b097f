"""A model is known by the content of the files that are read, wherever they lie."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import answers_of
from podline.runner.errors import SetupError
from podline.runner.loading.files import is_finite
from podline.workers.sources import local
from podline.workers.sources.source import ModelSource
from support.cloud.hub import REPOSITORY, running_hub
from support.stages import Ring

MATRIX, WEIGHTS = "model.layers.0.mlp.down_proj.weight", "model.safetensors"


@pytest.fixture
def model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def hub(tiny_model):
    with running_hub() as hub:
        hub.commit({path.name: path.read_bytes() for path in tiny_model.iterdir()})
        yield hub


def find(folder):
    return ModelSource.find(str(folder))


def overwrite(path, offset, content):
    """As `rsync --inplace --times` would."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_changed_byte_is_refused_by_name_until_it_is_put_back(model):
    source, good = find(model), (model / WEIGHTS).read_bytes()
    loading = source.checkpoint()
    overwrite(model / WEIGHTS, middle := len(good) // 2, bytes([good[middle] ^ 1]))
    for read in (source.checkpoint, lambda: loading.read(MATRIX)):
        with pytest.raises(SetupError, match=f"{model / WEIGHTS} has changed since"):
            read()
    assert find(model).weights_identity != source.weights_identity
    assert find(model).cache_stamp != source.cache_stamp
    (model / WEIGHTS).unlink()
    (model / WEIGHTS).write_bytes(good)
    np.testing.assert_array_equal(source.checkpoint().read(MATRIX), load_file(model / WEIGHTS)[MATRIX])


def test_a_copy_with_other_times_and_strays_is_the_same_model(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copy)
    for name in ("trainer_state.json", "notes.txt", "consolidated.safetensors", "pytorch_model.bin"):
        (copy / name).write_text("{}")
    (copy / "checkpoint-5").mkdir()
    (copy / "checkpoint-5/config.json").write_text("{}")
    one, other = (Pools.of(parse_config({"model": str(each)})) for each in (model, copy))
    assert answers_of(one.generating) == answers_of(other.generating)
    assert one.generating.source.cache_stamp == other.generating.source.cache_stamp


def test_a_later_process_gets_the_first_small_files_or_a_refusal(model, tmp_path):
    (template := tmp_path / "mine.jinja").write_text("\ufeff{{ messages }}\r\n")
    tokenizer = shutil.copytree(model, tmp_path / "tokenizer")
    settings = {"model": str(model), "chat_template": str(template), "tokenizer": str(tokenizer)}
    before, first = Pools.of(parse_config(settings)), (model / "tokenizer.json").read_bytes()
    for path in template, model / "tokenizer.json", tokenizer / "tokenizer.json":
        path.write_text("{}")
    spec, after = before.generating, Pools.of(parse_config(settings))
    assert spec.options.chat_template == "{{ messages }}\n"
    for source in spec.source, spec.tokenizer:
        assert (source.folder() / "tokenizer.json").read_bytes() == first
    # Adapters and updates outlast that, but an old request mustn't move to the new replicas.
    assert after.generating.source.weights_identity == spec.source.weights_identity
    assert answers_of(after.generating) != answers_of(spec)
    shutil.rmtree(spec.source.folder())  # as on a new host
    with pytest.raises(SetupError, match=f"{model}/tokenizer.json has changed since"):
        spec.source.folder()


def test_a_700_gb_checkpoint_is_known_by_a_sample_of_every_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_HASHED_BYTES", 16 << 20)
    sizes = [7_000_000_000, 64, 14_000_000] * 100
    ends = np.cumsum(sizes).tolist()
    spans = {f"t{n}": {"data_offsets": [end - sizes[n], end]} for n, end in enumerate(ends)}
    header = json.dumps(spans).encode()
    with (path := tmp_path / WEIGHTS).open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(start + ends[-1])
    before = psutil.Process().io_counters().read_chars
    seen = [find(tmp_path)]
    assert psutil.Process().io_counters().read_chars - before < 20 << 20
    for tensor in (0, 1, 2, 151, 299):
        overwrite(path, start + ends[tensor] - 1, b"\1")
        seen.append(find(tmp_path))
    assert len({each.identity for each in seen}) == 6
    os.utime(path, (1, 1))  # An edit that the sample misses still can't get the old pages.
    assert find(tmp_path).cache_stamp != seen[-1].cache_stamp


@pytest.mark.parametrize("settings", [{}, {"stages": 2, "tp": 2}])
def test_a_first_load_refuses_numbers_that_an_update_would(model, settings):
    tensors = load_file(model / WEIGHTS)
    tensors[MATRIX][-1, -1] = np.nan
    save_file(tensors, model / WEIGHTS)
    with pytest.raises(SetupError, match=f"{MATRIX} holds numbers that aren't finite"):
        Ring(model, **settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_the_quick_check_for_finite_numbers_agrees_with_numpys(dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    for others in ([1, 2], [-1, -2], [limit, -limit], [0.0, -0.0]):
        for value in (3, -3, np.inf, -np.inf, np.nan, -np.nan):
            array = np.array([[*others, value]] * 2, np.float32).astype(dtype).T
            assert is_finite(array) == np.isfinite(array).all()


def test_a_commit_that_changes_no_file_that_is_read_changes_nothing(hub, tmp_path):
    def pools():
        return Pools.of(parse_config({"model": REPOSITORY, "download_dir": str(tmp_path)}))

    first = pools()
    hub.commit({"README.md": b"Better words", "eval_results.json": b"{}", "onnx/model.onnx": b""})
    second = pools()
    old, new = first.generating.source, second.generating.source
    assert old.commit != new.commit
    assert answers_of(first.generating) == answers_of(second.generating)
    assert old.cache_stamp == new.cache_stamp
    weights = hub.commits[old.commit][WEIGHTS]
    hub.commit({WEIGHTS: weights[:-4] + bytes(4)})
    assert pools().generating.source.weights_identity != old.weights_identity
    assert MATRIX in old.checkpoint() and (old.folder() / WEIGHTS).read_bytes() == weights


def test_a_hub_that_asks_for_patience_gets_it(hub, tmp_path):
    hub.refusals = 1
    assert ModelSource.find(REPOSITORY, download_dir=str(tmp_path)).read_config()["model_type"] == "llama"
    assert not hub.refusals
    with pytest.raises(SetupError, match="neither a folder nor a model"):
        ModelSource.find("lab/other", download_dir=str(tmp_path))
