import functools
import json

import ml_dtypes
import numpy as np
import pytest
import torch

from podline.cluster import training
from podline.cluster.updating import tensors
from podline.runner.loading.checkpoint import Checkpoint
from podline.workers.host.address import free_port


def test_arrays_become_a_checkpoint_of_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_FILE_BYTES", 1)
    matrix = torch.arange(6.0).reshape(2, 3).bfloat16().requires_grad_()
    arrays = {"layer": {"kernel": matrix, "bias": np.ones(3, np.float32)}}
    update = functools.partial(training.update_weights, f"http://127.0.0.1:{free_port()}", admin_key="key")
    with pytest.raises(ValueError, match="no array named kernel"):
        update(arrays, folder=tmp_path, transpose=["kernel"])
    with pytest.raises(training.UpdateFailed, match="gave no answer"):
        update(arrays, folder=tmp_path, names={"layer.kernel": "w"}, transpose=["layer.kernel"])
    with pytest.raises(ValueError, match="not empty"):
        update(arrays, folder=tmp_path)
    homes = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert homes.keys() == {"w", "layer.bias"} and len(set(homes.values())) == 2
    written = Checkpoint(tmp_path).read("w", (slice(None),))
    assert written.dtype == ml_dtypes.bfloat16 and written.tolist() == matrix.T.tolist()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"weights": ""}, "weights is empty"),
        ({"weights": {}}, "weights has no arrays"),
        ({"folder": ""}, "folder is empty"),
        ({"admin_key": ""}, "admin_key is empty"),
        ({"revision": ""}, "revision is empty"),
        ({"revision": "main"}, "revision goes with a checkpoint"),
    ],
)
def test_an_empty_argument_is_not_taken_for_none(tmp_path, monkeypatch, changes, named):
    monkeypatch.setenv("PODLINE_ADMIN_KEY", "key")
    monkeypatch.chdir(tmp_path)
    arguments = {"weights": {"bias": np.ones(3)}, "folder": tmp_path} | changes
    with pytest.raises(ValueError, match=named):
        training.update_weights(f"http://127.0.0.1:{free_port()}", **arguments)
    assert not any(tmp_path.iterdir())
