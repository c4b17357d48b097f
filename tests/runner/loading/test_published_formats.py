"""The formats in which the newest families are published, each against its own widened numbers."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import SINGLE_FILE, Checkpoint
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.models.audit import audit
from support.clusters.checks import assert_matches_transformers
from support.families import FP4_EXPERTS, TINY_FAMILIES
from support.four_bits import FORMATS
from support.mixed import fp8, model_of, save_mixed
from support.models import config_of, configure, save_tiny_model
from support.stages import Ring

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}


def in_blocks(name, heads=1, height=32, powers_of_two=False):
    """The blocks start anew in each of `heads` equal runs of rows."""

    def pack(matrix):
        rows, columns = torch.arange(len(matrix)), torch.arange(matrix.shape[1]) // 32
        size = len(matrix) // heads
        rows = rows // size * -(-size // height) + rows % size // height
        scales = 2.0 ** torch.randint(-9, -5, (rows[-1] + 1, columns[-1] + 1))
        numbers = (matrix / scales[rows][:, columns]).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = scales.to(torch.float8_e8m0fnu) if powers_of_two else scales
        return {"weight": numbers, name: stored}, numbers.float() * scales[rows][:, columns]

    return pack


def deepseeks_fp4(matrix):
    parts, meant = FORMATS["compressed mxfp4"](32)[1](matrix)
    scales = parts["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": parts["weight_packed"].view(torch.int8), "scale": scales}, meant


def assert_serves(stored, meant, **layout):
    audit(Checkpoint(stored), model := model_of(stored))
    assert_matches_transformers(meant, Ring(stored, model=model, **layout), tolerance=5e-4)
    return model


def assert_formats(stored, expected):
    """By the tensors, and by the config alone, as `podline plan` has it."""
    for model in model_of(stored), config_of(stored):
        found = (model.format_of(f"{model.block_prefix}.{module}") for module in expected)
        assert [each and each.dtype for each in found] == list(expected.values())


@pytest.mark.parametrize("experts", ["fp4", pytest.param("fp8", marks=pytest.mark.slow)])
def test_deepseek_v4(tmp_path, experts):
    original = save_tiny_model(tmp_path / "original", **TINY_FAMILIES["deepseek-v4"])
    dense = in_blocks("scale", powers_of_two=experts == "fp4")
    packs = {
        r"attn\.(indexer\.)?w\w+(?<!weights_proj)\.weight|shared_experts": dense,
        r"\.experts\.": deepseeks_fp4 if experts == "fp4" else dense,
    }
    stored, meant = save_mixed(original, tmp_path, BLOCKS, packs)
    tensors = {name.removeprefix("model."): each for name, each in load_file(stored / SINGLE_FILE).items()}
    published = (
        "layers.1.attn.wo_a.scale",
        "layers.1.attn.indexer.wq_b.scale",
        "layers.1.ffn.experts.0.w1.scale",
    )
    assert set(published) < tensors.keys()
    save_file(tensors | {"mtp.0.e_proj.weight": torch.ones(1)}, stored / SINGLE_FILE)
    assert_serves(configure(stored, expert_dtype=experts), meant, tp=2)
    narrow = "mxfp4" if experts == "fp4" else "float8_e4m3fn"
    expected = {"1.mlp.experts.0.w2": narrow, "1.self_attn.o_a_proj": "float8_e4m3fn"}
    assert_formats(stored, expected | {"1.self_attn.compressor.kv_proj": None})
    assert Ring(stored, checkpoint=DummyCheckpoint).generate([1, 2], 2)[0]


def test_a_table_that_names_no_expert_is_refused(tmp_path):
    tensors = load_file(save_tiny_model(tmp_path, **TINY_FAMILIES["deepseek-v4"]) / SINGLE_FILE)
    next(each for name, each in tensors.items() if name.endswith("tid2eid"))[7, 1] = 8
    save_file(tensors, tmp_path / SINGLE_FILE)
    with pytest.raises(SetupError, match="tid2eid holds numbers that aren't from 0 to 7"):
        Ring(tmp_path)


@pytest.mark.slow
def test_nemotron_3_in_mixed_precision(tmp_path):
    original = save_tiny_model(tmp_path / "original", **TINY_FAMILIES["nemotron-3"])
    algorithms = {r"\.experts\.": "NVFP4", r"(in|out)_proj\.w|shared_experts|latent_proj": "FP8"}
    modules = [name.removesuffix(".weight") for name in load_file(original / SINGLE_FILE) if "weight" in name]
    layers = {
        module: {"quant_algo": algorithm}
        for pattern, algorithm in algorithms.items()
        for module in modules
        if re.search(pattern, f"{module}.weight")
    }
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    packs = dict(zip(algorithms, (FORMATS["modelopt"](16)[1], fp8("weight_scale")[1]), strict=True))
    stored, meant = save_mixed(original, tmp_path, settings, packs)
    assert_serves(stored, meant, tp=2)
    expected = {
        "1.mixer.experts.3.up_proj": "nvfp4",
        "0.mixer.in_proj": "float8_e4m3fn",
        "3.mixer.q_proj": None,
    }
    assert_formats(stored, expected)


@pytest.mark.slow
def test_kimi_k3_with_experts_in_mxfp4(tmp_path):
    original = save_tiny_model(tmp_path / "original", **TINY_FAMILIES["kimi-k3"])
    packs = {r"\.experts\.": FORMATS["compressed mxfp4"](32)[1]}
    stored, meant = save_mixed(original, tmp_path, FP4_EXPERTS["quantization_config"], packs)
    assert_serves(stored, meant, tp=2)
    assert_formats(stored, {"1.block_sparse_moe.experts.0.w1": "mxfp4", "0.self_attn.q_proj": None})


@pytest.mark.slow
def test_mimo_v2_whose_keys_have_blocks_for_each_head(tmp_path):
    original = save_tiny_model(tmp_path / "original", **TINY_FAMILIES["mimo-v2"])
    packs = {
        r"0\.self_attn\.k_proj": in_blocks("weight_scale_inv", heads=2, height=128),
        r"[qv]_proj|[12]\.self_attn\.k_proj": in_blocks("weight_scale_inv", height=128),
    }
    stored, meant = save_mixed(original, tmp_path, BLOCKS | {"weight_block_size": [128, 32]}, packs)
    assert assert_serves(stored, meant, tp=2).format_of("model.layers.0.self_attn.k_proj")
