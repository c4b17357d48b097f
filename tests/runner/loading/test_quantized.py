"""8-bit weights against transformers on the very numbers that they stand for, and 8-bit pages."""

import json
import re
import shutil
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from podline.kernels.backend import Backend
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.quantization import Quantization, parse_quantization
from podline.runner.models.audit import audit
from podline.runner.models.families import parse_model_config
from support.clusters.checks import assert_matches_transformers
from support.families import LONG_TAIL, TINY_FAMILIES
from support.models import config_of, load_reference, random_prompt, save_tiny_model
from support.rounding import PAGE_TIES, with_8_bit_matmuls, with_int8_pages
from support.stages import Ring
from support.tpu import LLAMA_8B, pools_of

BLOCK_MATRIX = re.compile(r"model\.(language_model\.)?layers\..*((?<!weights_)proj[^.]*|wk|wq_b)\.weight")


def compressed(**weights):
    scheme = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": scheme}, "ignore": ["lm_head"]}


def round_blocks(matrix, block, dtype):
    """The 8-bit numbers, their scales, and what they stand for."""
    height, width = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
    peaks = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0]
    scales = peaks / (127 if dtype == torch.int8 else 448)
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(matrix), : matrix.shape[1]]
    numbers = ((matrix / spread).round() if dtype == torch.int8 else matrix / spread).to(dtype)
    return numbers, scales, numbers.float() * spread


def save_quantized(original, root, block, settings, scale_name, dtype=torch.float8_e4m3fn, skipped="^$"):
    """The checkpoint as it would be published, and one in float32 with the same numbers."""
    stored, meant = (shutil.copytree(original, root / name) for name in ("stored", "meant"))
    narrow, wide = load_file(original / "model.safetensors"), load_file(original / "model.safetensors")
    for name in [name for name in wide if BLOCK_MATRIX.fullmatch(name) and not re.search(skipped, name)]:
        narrow[name], scales, wide[name] = round_blocks(wide[name], block, dtype)
        narrow[name.replace("weight", scale_name)] = scales if any(block) else scales.reshape(())
        narrow[name.replace("weight", "input_scale")] = torch.ones(())
    save_file(narrow, stored / "model.safetensors")
    save_file(wide, meant / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    (stored / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return stored, meant


def narrow_numbers(ring):
    return sum(array.size for stage in ring.stages for array in stage._trunk.arrays if array.itemsize == 1)


def numbers_stored_narrow(folder):
    return sum(
        each.numel() for each in load_file(folder / "model.safetensors").values() if each.itemsize == 1
    )


@pytest.mark.parametrize(
    "family",
    [
        "deepseek-v3.2",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("qwen3.5", "qwen3-next", "glm-5.2", "phi3")
        ),
    ],
)
def test_a_block_scaled_checkpoint_whose_blocks_are_cut_by_shards(tmp_path, family):
    original = save_tiny_model(tmp_path / "original", **(TINY_FAMILIES | LONG_TAIL)[family])
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    settings["modules_to_not_convert"] = ["in_proj_a", "in_proj_b", "in_proj_ba"]
    stored, meant = save_quantized(
        original, tmp_path, (32, 32), settings, "weight_scale_inv", skipped="proj_[ab]"
    )
    audit(Checkpoint(stored), config_of(stored))
    assert_matches_transformers(meant, Ring(stored, tp=2), tolerance=5e-4)
    unpadded = Ring(stored, tp=2, backend=Backend.PLAIN)
    assert narrow_numbers(unpadded) == numbers_stored_narrow(stored)


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ((1, None), compressed(strategy="channel") | {"ignore": ["lm_head", r"re:.*\.1\.mlp\..*"]}),
        ((None, None), {"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp"]}),
        ((None, None), {"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": ["*.1.mlp*"]}),
    ],
    ids=["by channel", "by tensor", "ModelOpt"],
)
def test_checkpoints_with_coarser_scales_and_a_layer_left_out(tiny_model, tmp_path, block, settings):
    stored, meant = save_quantized(tiny_model, tmp_path, block, settings, "weight_scale", skipped=r"1\.mlp")
    audit(Checkpoint(stored), config_of(stored))
    assert_matches_transformers(meant, Ring(stored))


@pytest.mark.slow
def test_stacked_experts_with_their_inputs_first_have_their_scales_so_too(tmp_path):
    original = save_tiny_model(
        tmp_path / "original", **TINY_FAMILIES["qwen3-moe"] | {"moe_intermediate_size": 48}
    )
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    stored, meant = save_quantized(original, tmp_path, (16, 16), settings, "weight_scale_inv")
    tensors = load_file(stored / "model.safetensors")
    for layer, kind, parts in product((0, 2), ("", "_scale_inv"), (("gate", "up"), ("down",))):
        name = f"model.layers.{layer}.mlp.experts"
        experts = ([tensors.pop(f"{name}.{n}.{part}_proj.weight{kind}") for part in parts] for n in range(8))
        tensors[f"{name}.{'_'.join(parts)}_proj{kind}"] = torch.stack([torch.cat(each).T for each in experts])
    save_file(tensors, stored / "model.safetensors")
    audit(Checkpoint(stored), config_of(stored))
    assert_matches_transformers(meant, Ring(stored, tp=2), tolerance=5e-4)


def test_lists_of_modules_as_their_authors_write_them():
    names = ["model.layers.0.", "shared_expert", "gate", "model.layers.1"]
    listed = parse_quantization({"quant_method": "awq", "modules_to_not_convert": names}).listed_format
    modules = "0.self_attn.q_proj", "2.mlp.shared_experts.up_proj", "2.mlp.gate_proj", "10.mlp.up_proj"
    assert [bool(listed(f"model.layers.{module}")) for module in modules] == [False, False, True, True]


@pytest.mark.slow
def test_int8_while_loading(tmp_path):
    original = save_tiny_model(tmp_path / "original", **TINY_FAMILIES["qwen3-moe"])
    stored, meant = save_quantized(original, tmp_path, (1, None), None, "weight_scale", torch.int8)
    ring = Ring(original, model=replace(config_of(original), quantization=Quantization("int8")), tp=2)
    assert_matches_transformers(meant, ring, tolerance=5e-4)
    assert narrow_numbers(ring) == numbers_stored_narrow(stored)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantized_activations_are_rounded_for_each_token_before_each_matrix(tiny_model, dtype):
    prompt = list(range(5, 14))
    plain, expected = (
        each(torch.tensor([prompt])).logits[0, -1].numpy()
        for each in (load_reference(tiny_model), with_8_bit_matmuls(load_reference(tiny_model), dtype=dtype))
    )
    settings = {"quantization": "int8" if dtype == torch.int8 else "fp8", "quantize_activations": True}
    ring = Ring(tiny_model, model=pools_of(str(tiny_model), **settings).generating.last.model)
    np.testing.assert_allclose(ring.generate(prompt, 1)[1][0], expected, atol=5e-4)
    assert np.abs(expected - plain).max() > 0.01


def test_each_shard_rounds_its_own_activations(tiny_model):
    model, prompt = (
        replace(config_of(tiny_model), quantization=Quantization("int8", activations=True)),
        [5, 6, 7],
    )
    (got,) = Ring(tiny_model, model=model, tp=2).generate(prompt, 1)[1]
    whole, sharded = (
        with_8_bit_matmuls(load_reference(tiny_model), tp)(torch.tensor([prompt])).logits[0, -1].numpy()
        for tp in (1, 2)
    )
    np.testing.assert_allclose(got, sharded, atol=5e-4)
    assert np.abs(got - whole).max() > 0.01


def test_quantized_activations_in_experts_and_on_shards_are_close(tmp_path):
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES["qwen3-moe"] | {"num_experts_per_tok": 8})
    model = replace(config_of(folder), quantization=Quantization("int8", activations=True))
    assert_matches_transformers(folder, Ring(folder, model=model, tp=2), tolerance=0.3)


@pytest.mark.parametrize("quantization", ["auto", "int4"])
def test_activations_are_quantized_only_beside_8_bit_weights(tiny_model, quantization):
    with pytest.raises(SetupError, match="--quantize-activations needs 8-bit weights"):
        pools_of(str(tiny_model), quantization=quantization, quantize_activations=True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method bitsandbytes .* AWQ, GPTQ"),
        ({"quant_method": "gptq", "bits": 8}, "bits 8 .* GPTQ checkpoint of 4 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*mlp.*": {"bits": 8}}}, "bits 8"),
        ({"quant_method": "awq", "version": "gemv"}, "version gemv .* gemm layout"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo W4A8_AWQ .* FP8 or NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2 .* --quantization int8"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "pattern .* damaged"),
        (compressed(type="int", num_bits=8, strategy="channel"), "int8 .* FP8"),
    ],
)
def test_other_formats_are_refused_by_name(settings, named):
    with pytest.raises(SetupError, match=named):
        parse_model_config(LLAMA_8B | {"quantization_config": settings})


@pytest.mark.parametrize(
    "family", ["gemma3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("deepseek-v2", "glm-5"))]
)
def test_8_bit_pages_give_the_logits_of_rounded_keys_and_values(tmp_path, family):
    """The indexer of glm-5 picks 20 of the 40 and more positions."""
    folder, prompt = save_tiny_model(tmp_path, **TINY_FAMILIES[family]), random_prompt(0, 40)
    ring = Ring(folder, kv_dtype="int8")
    output, logits = ring.generate(prompt, 4, chunk=24)
    plain, expected = (
        each(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :].numpy()
        for each in (load_reference(folder), with_int8_pages(load_reference(folder)))
    )
    np.testing.assert_allclose(logits, expected, atol=PAGE_TIES)
    assert np.abs(logits - plain).max() > PAGE_TIES
    assert max(jax.tree.leaves(ring.stages[0].pages), key=np.size).itemsize == 1
