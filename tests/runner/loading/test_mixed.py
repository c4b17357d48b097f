"""Checkpoints in which only some modules are quantized, whatever their configs list."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from podline.cluster.config.vetting import vet_checkpoint
from podline.kernels.backend import Backend
from podline.runner.config import StageConfig, split_layers
from podline.runner.loading.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.audit import audit, audit_draft, audit_mtp
from podline.runner.models.layers import widened
from podline.runner.sharding import make_mesh
from podline.runner.spec.config import parse_eagle_config
from podline.runner.stage import Stage
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import read_model
from podline.workers.sources.source import ModelSource
from podline.workers.stage.checkpoints import open_target
from support.architectures import Question, save_architecture
from support.cloud.hub import REPOSITORY, running_hub
from support.clusters.checks import assert_matches_transformers
from support.families import TINY_FAMILIES
from support.four_bits import FORMATS, save_in_four_bits
from support.heads.eagle import FITTED_PROMPTS
from support.heads.mtp import DenseMtp
from support.mixed import fp8, model_of, save_mixed
from support.models import configure, save_tiny_model
from support.stages import CPU_BACKEND, LIMITS, Ring
from support.tpu import pools_of

# Half of a fused matrix, a whole one, one expert's, all experts', a router, and both ends of the model.
SOME = r"0\.self_attn\.[qo]_proj|0\.mlp\.experts\.[1-7]\.|2\.mlp\.experts|2\.mlp\.gate\.|lm_head|embed_tokens"


ALL_FORMATS = {name: make(32) for name, make in FORMATS.items() if name != "gpt-oss"} | {
    "fp8 by block": fp8("weight_scale_inv", 32),
    "fp8 by tensor": fp8("weight_scale"),
    "fp8 by tensor, as transformers names it": fp8("weight_scale_inv"),
}


def save_some(original, root, name, pattern=SOME):
    settings, pack = ALL_FORMATS[name]
    return save_mixed(original, root, settings | {"ignore": ["o_proj", "lm_head"]}, {pattern: pack})


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("experts"), vocab_size=336, **TINY_FAMILIES["qwen3-moe"] | {"num_experts": 16}
    )


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_the_tensors_say_what_is_quantized_and_are_widened_as_by_their_library(experts, tmp_path, name):
    stored, meant = save_some(experts, tmp_path, name)
    audit(Checkpoint(stored), model := model_of(stored))
    modules = "0.self_attn.o_proj", "1.self_attn.o_proj", "0.mlp.experts.1.up_proj", "2.mlp.experts.1.up_proj"
    assert [bool(model.format_of(f"model.layers.{each}")) for each in modules] == [True, False, False, True]
    weights = Weights(make_mesh(jax.devices()[:2], 1, 2), "float32", Backend.PLAIN, Checkpoint(stored), model)
    head = weights.vector({"lm_head.weight": (Axis(336, split=True), Axis(64))})
    np.testing.assert_allclose(head, load_file(meant / SINGLE_FILE)["lm_head.weight"], rtol=1e-6)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gptq")) for name in ALL_FORMATS]
)
def test_a_mixed_checkpoint_gives_the_logits_of_its_widened_weights(experts, tmp_path, name):
    stored, meant = save_some(experts, tmp_path, name)
    ring = Ring(stored, model=model_of(stored), tp=2, limits=replace(LIMITS, max_logprobs=336))
    assert_matches_transformers(meant, ring, tolerance=5e-4)


def test_a_stage_opens_the_files_of_what_it_widens(experts, tmp_path):
    stored, _ = save_some(experts, tmp_path, "awq")
    tensors = load_file(stored / SINGLE_FILE)
    (stored / SINGLE_FILE).unlink()
    homes = {name: f"{name.split('.mlp')[0]}.safetensors" for name in tensors}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == file}, stored / file)
    (stored / INDEX_FILE).write_text(json.dumps({"weight_map": homes}))
    model, mesh = model_of(stored), make_mesh(jax.devices()[:1], 1, 1)
    for layers in split_layers(model, 2):
        config = StageConfig(model, layers, LIMITS, "float32")
        checkpoint = open_target(ModelSource.find(str(stored)), config)
        assert checkpoint.names < tensors.keys()
        loaded, planned = (Stage(config, mesh, CPU_BACKEND, each) for each in (checkpoint, None))
        assert loaded.resident_bytes == planned.resident_bytes


def test_what_is_quantized_on_the_hub_is_known_before_a_download(tiny_model, tmp_path):
    stored, _ = save_some(tiny_model, tmp_path, "awq", r"1\.mlp")
    with running_hub() as hub:
        hub.commit({path.name: path.read_bytes() for path in stored.iterdir()})
        source = ModelSource.find(REPOSITORY, download_dir=str(tmp_path / "downloads"))
        assert read_model(EngineOptions(model=REPOSITORY), source) == model_of(stored)
        assert source.missing_files() == [SINGLE_FILE]


def test_one_layers_stack_of_experts_may_be_plain(tmp_path):
    stored, meant = save_in_four_bits(
        save_architecture(tmp_path / "original", "gpt-oss"), tmp_path, "gpt-oss"
    )
    narrow, wide = (load_file(folder / SINGLE_FILE) for folder in (stored, meant))
    tensors = {name: each for name, each in narrow.items() if ".layers.1." not in name}
    save_file(
        tensors | {name: each for name, each in wide.items() if ".layers.1." in name}, stored / SINGLE_FILE
    )
    audit(Checkpoint(stored), model := model_of(stored))
    formats = [model.format_of(f"model.layers.{layer}.mlp.experts.0.down_proj") for layer in range(3)]
    assert formats == [model.quantization, None, model.quantization]


def several_formats(kind):
    """A quantization_config, and the formats of attention and of the MLPs."""
    eight = fp8("weight_scale")[1]
    if kind == "gptq":
        settings, pack = FORMATS["gptq"](32)
        dynamic = {r"+:.*\.self_attn\..*": {"group_size": 16, "sym": False}}
        return settings | {"dynamic": dynamic}, FORMATS["gptq"](16, sym=False)[1], pack
    if kind == "modelopt":
        layers = {"model.layers.0.self_attn.q_proj": "FP8", "model.layers.0.mlp.up_proj": "NVFP4"}
        listed = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
        return {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}, eight, FORMATS[kind](16)[1]
    settings, pack = FORMATS["compressed int4"](32)
    scheme = {
        "targets": ["re:.*self_attn.*"],
        "weights": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    }
    return settings | {"config_groups": settings["config_groups"] | {"1": scheme}}, eight, pack


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["gptq", "modelopt", "compressed-tensors"])
def test_several_formats_in_one_checkpoint(tiny_model, tmp_path, kind, runs):
    settings, of_attention, of_mlps = several_formats(kind)
    stored, meant = save_mixed(tiny_model, tmp_path, settings, {"self_attn": of_attention, "mlp": of_mlps})
    audit(Checkpoint(stored), model := model_of(stored))
    one, other = (model.format_of(f"model.layers.1.{each}") for each in ("self_attn.k_proj", "mlp.up_proj"))
    assert one and other and one != other
    if runs:
        assert_matches_transformers(meant, Ring(stored, model=model, tp=2), tolerance=5e-4)


def test_an_update_may_quantize_more_modules(tiny_model, tmp_path):
    old, _ = save_some(tiny_model, tmp_path / "old", "fp8 by block", "mlp")
    other = save_tiny_model(tmp_path / "other", seed=1)
    more, meant = save_some(other, tmp_path / "more", "fp8 by block", "proj")
    spec = pools_of(str(old)).generating
    ring = Ring(old, model=spec.last.model)
    update = open_target(vet_checkpoint(str(more), None, spec), spec.last)
    ring.stages[0].apply_update(ring.stages[0].read_update(update))
    assert_matches_transformers(meant, ring, tolerance=5e-4)


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_plain_update_is_rounded_to_the_format_that_is_held(tiny_model, tmp_path, name):
    old, _ = save_some(tiny_model, tmp_path / "old", name, "mlp")
    other, axes = save_tiny_model(tmp_path / "other", seed=1), (Axis(96, split=True), Axis(64))
    mesh, tensor = make_mesh(jax.devices()[:1], 1, 1), "model.layers.0.mlp.up_proj.weight"
    weights = Weights(mesh, "float32", Backend.PLAIN, Checkpoint(old), model_of(old))
    leaves, form = jax.tree.flatten(weights.matrix({tensor: axes}))
    new = {
        id(before): after for before, after in weights.apply_update(weights.read_update(Checkpoint(other)))
    }
    held = widened(form.unflatten([new[id(each)] for each in leaves]), 96, 64, Backend.PLAIN, np.float32)
    meant = load_file(other / SINGLE_FILE)[tensor].numpy()
    assert 0 < np.linalg.norm(held - meant) / np.linalg.norm(meant) < (0.03 if "fp8" in name else 0.16)


@pytest.mark.parametrize("pattern", [r"^model.*mlp", r"^mtp.*(mlp|fc\.)"])
def test_an_mtp_head_is_as_it_is_stored(tmp_path, pattern):
    original = save_tiny_model(tmp_path / "original", **TINY_FAMILIES["qwen3.5"])
    DenseMtp(original).add_to(original)
    stored, _ = save_some(original, tmp_path, "gptq", pattern)
    model = model_of(stored)
    audit_mtp(
        Checkpoint(stored), StageConfig(model, range(model.layers), LIMITS, drafts=1, drafter=model.mtp)
    )
    assert bool(model.format_of("mtp.layers.0.mlp.up_proj")) == ("mtp" in pattern)


@pytest.mark.slow
def test_a_quantized_draft_model_drafts_as_its_widened_weights_do(tiny_model, tiny_eagle, tmp_path):
    drafts = []
    for draft in save_some(tiny_eagle, tmp_path, "awq", r"proj|^fc\."):
        eagle = parse_eagle_config(ModelSource.find(str(draft)).read_config(), model_of(tiny_model))
        audit_draft(Checkpoint(draft), eagle)
        ring = Ring(tiny_model, draft=draft, drafts=3, drafter=eagle)
        ring.generate(FITTED_PROMPTS[0], 1)
        drafts.append(np.asarray(ring.frontier.table)[0])
    np.testing.assert_array_equal(*drafts)


@pytest.mark.slow
def test_a_quantized_image_encoder(tmp_path):
    original = save_architecture(tmp_path / "original", "qwen3-vl")
    stored, meant = save_some(original, tmp_path, "fp8 by block", r"visual.*(qkv|fc\d)\.weight")
    configure(stored, quantization_config=ALL_FORMATS["fp8 by block"][0] | {"ignore": ["layers"]})
    question = Question(original)
    np.testing.assert_allclose(question.logits(stored), question.reference_logits(meant), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("modelopt", {"config.json": {"quantization_config": {"quant_algo": "NVFP4"}}}),
        (
            "modelopt",
            {
                "config.json": {"quantization_config": {"ignore": ["lm_head"]}},
                "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}},
            },
        ),
        ("gptq", {"quantize_config.json": {"bits": 4, "group_size": 32, "sym": True}}),
        ("awq", {"quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}}),
        ("compressed int4", {"config.json": {"compression_config": ALL_FORMATS["compressed int4"][0]}}),
    ],
)
def test_settings_are_found_where_their_library_leaves_them(tiny_model, tmp_path, name, files):
    stored, _ = save_some(tiny_model, tmp_path, name, "proj")
    expected = model_of(stored)
    configure(stored, **{"quantization_config": None} | files.get("config.json", {}))
    for file in files.keys() - {"config.json"}:
        (stored / file).write_text(json.dumps(files[file]))
    assert model_of(stored) == expected and expected.quantized
