"""Weights go straight into their shards, so loading needs little more memory than they do."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from podline.runner.config import Limits, StageConfig
from podline.runner.models.audit import tensors_of
from support.models import TINY, config_of

SIZES = {"num_hidden_layers": 12, "hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
LOAD = """
import json, sys, threading
from pathlib import Path
import jax
jax.config.update("jax_num_cpu_devices", 2)
from podline.kernels.backend import Backend
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.config import Limits, StageConfig, split_layers
from podline.runner.models.families import parse_model_config
from podline.runner.sharding import make_mesh
from podline.runner.stage import Stage

def anonymous():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

def watch():
    while not done.wait(0.002):
        samples.append(anonymous())

folder, mesh = Path(sys.argv[1]), make_mesh(jax.devices(), 1, 2)
model = parse_model_config(json.loads((folder / "config.json").read_text()))
config = StageConfig(model, split_layers(model, 2)[int(sys.argv[2])], Limits(4, 32, 128), tp=2)
samples, done = [anonymous()], threading.Event()
threading.Thread(target=watch).start()
stage = Stage(config, mesh, Backend.NATIVE, Checkpoint(folder))
done.set()
print((max(samples) - samples[0]) / (2 * stage.resident_bytes))
"""


@pytest.mark.slow
def test_a_stages_peak_is_within_one_and_a_half_times_its_share(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(TINY | SIZES | HEADS | {"architectures": ["LlamaForCausalLM"]})
    )
    model = config_of(tmp_path)
    shapes = tensors_of(StageConfig(model, range(model.layers), Limits(4, 32, 128)))
    save_file(
        {name: np.ones(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()},
        tmp_path / "model.safetensors",
    )
    assert (tmp_path / "model.safetensors").stat().st_size > 1e9
    for stage in "01":
        ratio = float(subprocess.check_output([sys.executable, "-c", LOAD, tmp_path, stage], timeout=300))
        print(f"stage {stage}: {ratio:.2f} times its share")
        assert 0.9 < ratio <= 1.5
