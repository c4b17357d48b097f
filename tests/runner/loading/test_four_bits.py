"""4-bit checkpoints against transformers on the very numbers that they stand for."""

import json
import math
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AbstractMesh
from safetensors.torch import load_file, save_file

from podline.kernels.backend import Backend
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.loading.quantization import WHILE_LOADING
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.audit import audit
from podline.runner.models.decoder import DecoderBlock
from podline.runner.models.families import parse_model_config
from podline.runner.models.layers import widened
from podline.runner.sharding import DATA, MODEL, make_mesh
from podline.workers.sources.source import ModelSource
from support.clusters.checks import assert_matches_transformers
from support.families import FULL_SIZE, INT4_EXPERTS, MXFP4, TINY_FAMILIES
from support.four_bits import FORMATS, best_int4_fit, round_to_int4, save_in_four_bits
from support.models import config_of, random_prompt, save_tiny_model
from support.stages import Ring
from support.tpu import LLAMA_8B

# Every matrix has whole groups of 32 inputs. With tp=2, shards cut through those of the experts.
FAMILIES = {
    "llama": {},
    "qwen3-moe": TINY_FAMILIES["qwen3-moe"],
    "deepseek-v3": TINY_FAMILIES["deepseek-v3"] | {"q_lora_rank": 64},
    "gpt-oss": TINY_FAMILIES["gpt-oss"],
}
SHARDS, SPREAD = {"tp": 2}, {"tp": 2, "dp": 2, "expert_parallel": True}
QUICK = [
    ("awq", "qwen3-moe", SHARDS),
    ("gpt-oss", "gpt-oss", SHARDS),
]
ALL = [
    (name, "gpt-oss" if name == "gpt-oss" else "deepseek-v3", layout)
    for name in FORMATS
    for layout in (SHARDS, SPREAD, {"backend": Backend.PLAIN, "stages": 2})
]


def saved(root, name, family="llama"):
    return save_in_four_bits(save_tiny_model(root / "original", **FAMILIES[family]), root, name)


@pytest.mark.parametrize(
    ("name", "family", "layout"),
    QUICK + [pytest.param(*each, marks=pytest.mark.slow) for each in ALL if each not in QUICK],
    ids=str,
)
def test_a_checkpoint_gives_the_logits_of_its_widened_weights(tmp_path, name, family, layout):
    stored, meant = saved(tmp_path, name, family)
    audit(Checkpoint(stored), config_of(stored))
    assert_matches_transformers(meant, Ring(stored, **layout), tolerance=5e-4)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gpt-oss"])
def test_every_packing_is_read_as_its_library_widens_it(tmp_path, name):
    stored, meant = saved(tmp_path, name)
    audit(Checkpoint(stored), model := config_of(stored))
    weights = Weights(
        make_mesh(jax.devices()[:1], 1, 1), "float32", Backend.PALLAS, Checkpoint(stored), model
    )
    matrix = weights.matrix({(key := "model.layers.1.mlp.down_proj.weight"): (Axis(64), Axis(96))})
    expected = load_file(meant / "model.safetensors")[key]
    actual = jax.jit(widened, static_argnums=(1, 2, 3, 4))(matrix, 64, 96, Backend.PALLAS, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert (expected - load_file(tmp_path / "original/model.safetensors")[key]).std() < 0.03


@pytest.mark.parametrize("tp", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_int4_while_loading(tmp_path, tp):
    """The last group of each MLP is short, and with four shards the last shard is."""
    original = save_tiny_model(tmp_path / "original", intermediate_size=104, tie_word_embeddings=tp > 1)
    meant = round_to_int4(shutil.copytree(original, tmp_path / "meant"), best_int4_fit)
    model = replace(config_of(original), quantization=WHILE_LOADING["int4"])
    assert_matches_transformers(meant, Ring(original, model=model, tp=tp), tolerance=5e-4)


def quantized(raw, name):
    return raw | {"quantization_config": FORMATS[name](128)[0]}


@pytest.mark.parametrize("backend", [Backend.NATIVE, Backend.PALLAS])
@pytest.mark.parametrize(
    ("raw", "tp", "spread"),
    [
        *((quantized(LLAMA_8B, name), 8, False) for name in FORMATS if name != "gpt-oss"),
        (quantized(FULL_SIZE["qwen3-30b-a3b"], "awq"), 4, False),
        (FULL_SIZE["gpt-oss-120b"] | MXFP4, 8, False),
        (FULL_SIZE["gpt-oss-120b"] | MXFP4, 8, True),
        (FULL_SIZE["kimi-k2.5"] | INT4_EXPERTS, 32, True),
    ],
)
def test_a_device_holds_at_most_three_tenths_of_bfloat16s_bytes(raw, tp, spread, backend):
    def held(model):
        weights = Weights(AbstractMesh((1, tp), (DATA, MODEL)), "bfloat16", backend, None, model, spread)
        mlp = DecoderBlock(weights, model, f"{model.prefix}.layers.1", model.blocks[1]).mlp
        leaves = jax.tree.leaves(getattr(mlp, "experts", mlp))
        return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)

    model = parse_model_config(raw)
    assert 0.25 <= held(model) / held(replace(model, quantization=None)) <= 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_dummy_weights(tmp_path, name):
    stored, _ = saved(tmp_path, name, "gpt-oss" if name == "gpt-oss" else "llama")
    assert np.isfinite(Ring(stored, checkpoint=DummyCheckpoint).generate(random_prompt(0, 9), 1)[1]).all()


@pytest.mark.slow
def test_a_weight_update(tmp_path):
    ring = Ring(saved(tmp_path / "old", "gptq in activation order")[0], tp=2)
    stored, meant = save_in_four_bits(
        save_tiny_model(tmp_path / "new", seed=1), tmp_path, "gptq in activation order"
    )
    ring.stages[0].apply_update(ring.stages[0].read_update(Checkpoint(stored)))
    assert_matches_transformers(meant, ring, tolerance=5e-4)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("gptq", "qzeros", lambda zeros: zeros - 1, "q_proj.qzeros isn't symmetric"),
        ("awq", "scales", lambda scales: scales * torch.inf, "aren't finite"),
        ("awq", "qweight", lambda words: words.T.contiguous(), "q_proj.qweight has the shape"),
        ("gptq in activation order", "g_idx", lambda groups: groups.flip(0), "must have one order"),
        ("gptq in activation order", "g_idx", lambda groups: groups + 1, "doesn't make groups of 32"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, suffix, change, message):
    stored, _ = saved(tmp_path, name)
    tensors, key = load_file(stored / "model.safetensors"), f"model.layers.0.self_attn.q_proj.{suffix}"
    save_file(tensors | {key: change(tensors[key])}, stored / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        Ring(stored)


def test_modelopts_side_file_and_the_modules_that_it_leaves_out(tmp_path):
    stored, _ = saved(tmp_path, "modelopt")
    config = json.loads((stored / "config.json").read_text())
    settings = config.pop("quantization_config") | {"exclude_modules": ["lm_head", "model.layers.2*"]}
    del settings["quant_method"]
    (stored / "config.json").write_text(json.dumps(config))
    (stored / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    quantization = parse_model_config(ModelSource.find(str(stored)).read_config()).quantization
    assert quantization.dtype == "nvfp4"
    listed = [quantization.listed_format(f"model.layers.{layer}.mlp.up_proj") for layer in (1, 2)]
    assert listed == [quantization, None]
