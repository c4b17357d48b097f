"""Checkpoints as people publish them: the logits follow transformers, or start-up names the tensor."""

import contextlib
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from podline.runner.config import StageConfig, split_layers
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.models.audit import audit, tensors_of
from podline.workers.sources.source import ModelSource
from podline.workers.stage.checkpoints import open_target
from support.architectures import ARCHITECTURES, SWEPT, Question, load_reference, save_architecture
from support.damage import Trap, damaged
from support.models import config_of, configure, save_tiny_model
from support.stages import LIMITS, Ring

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edit(folder, change):
    save_file(change(load_file(folder / SINGLE_FILE)), folder / SINGLE_FILE, {"format": "pt"})
    return folder


def with_own_head(tensors):
    return tensors | {HEAD: tensors[EMBEDDING].flip(0)}


TIED = {
    "with its own head": with_own_head,
    "with a copy as its head": lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()},
    "with only its head": lambda tensors: {HEAD: tensors.pop(EMBEDDING)} | tensors,
    "without its prefix": lambda tensors: {name.removeprefix("model."): t for name, t in tensors.items()},
}


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("kind", TIED)
def test_a_tied_checkpoint(tmp_path, kind, stages):
    folder = edit(save_tiny_model(tmp_path, tie_word_embeddings=True), TIED[kind])
    audit(Checkpoint(folder), config_of(folder))
    Question(folder).assert_follows_transformers(folder, stages)


def test_a_head_is_held_once_if_it_is_a_copy_and_an_update_must_keep_it_so(tmp_path):
    plain, copied, own = (save_tiny_model(tmp_path / name, tie_word_embeddings=True) for name in "abc")
    edit(copied, TIED["with a copy as its head"]), edit(own, with_own_head)
    first, second, third = (Ring(folder).stages[0] for folder in (plain, copied, own))
    assert first.resident_bytes == second.resident_bytes < third.resident_bytes
    assert second.read_update(Checkpoint(plain)) and third.read_update(Checkpoint(plain))
    with pytest.raises(SetupError, match=f"{EMBEDDING} and {HEAD} differ"):
        first.read_update(Checkpoint(own))


def test_an_index_beside_a_whole_checkpoint_is_a_leftover(tmp_path):
    folder = save_tiny_model(tmp_path)
    gone = dict.fromkeys(load_file(folder / SINGLE_FILE), "model-00001-of-00002.safetensors")
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": gone}))
    audit(ModelSource.find(str(folder)).checkpoint(), config_of(folder))
    Question(folder).assert_follows_transformers(folder)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "kimi-k3"])  # It has no class.
def test_the_names_of_transformers_own_classes_give_the_same_tensors(name, tmp_path):
    """Those have `model.language_model`, and all experts of a layer in one tensor."""
    published, own = save_architecture(tmp_path / "published", name), tmp_path / "own"
    load_reference(published).save_pretrained(own, save_original_format=False, max_shard_size="100KB")
    model = config_of(published)
    audit(Checkpoint(own), model)
    for layers in split_layers(model, 2):
        config = StageConfig(model, layers, replace(LIMITS, image_tokens=64 * bool(model.vision)))
        checkpoints = [
            open_target(ModelSource.find(str(folder)), config).with_naming(model.naming)
            for folder in (published, own)
        ]
        one, other = (
            each.with_tied(*model.tied_tensors) if model.tied_tensors else each for each in checkpoints
        )
        for tensor in tensors_of(config):
            np.testing.assert_array_equal(one.read(tensor), other.read(tensor), tensor)


@pytest.mark.parametrize(
    ("name", "stated", "meant"),
    [
        ("qwen3.5", ["Qwen3_5ForConditionalGeneration"], "Qwen3_5ForCausalLM"),
        ("gemma3", ["Gemma3ForConditionalGeneration"], "Gemma3ForCausalLM"),
        ("gemma3-wrapped", ["Gemma3ForCausalLM"], "Gemma3ForConditionalGeneration"),
        ("llama", ["MistralForCausalLM"], "LlamaForCausalLM"),
        ("llama", ["LLaMAForCausalLM"], "LlamaForCausalLM"),
        ("qwen2", ["FSDPQwen2ForCausalLM"], "Qwen2ForCausalLM"),
        ("qwen2", None, "Qwen2ForCausalLM"),
    ],
)
def test_the_model_type_says_which_family_is_meant(tmp_path, name, stated, meant):
    expected = config_of(folder := save_architecture(tmp_path, name))
    configure(folder, architectures=stated)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    assert config_of(folder) == expected and expected.architecture == kind.__name__ == meant


def test_the_text_part_of_an_image_model_is_served_as_transformers_loads_it(tmp_path):
    folder = configure(save_architecture(tmp_path, "qwen3.5-vision"), architectures=["Qwen3_5ForCausalLM"])
    audit(Checkpoint(folder), config_of(folder))
    edit(folder, lambda tensors: {name: each for name, each in tensors.items() if "visual" not in name})
    Question(folder).assert_follows_transformers(folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "diffllama"}, "model_type diffllama is not supported"),
        (
            {"architectures": ["LlamaBiModel"], "auto_map": {"AutoModel": "own.LlamaBiModel"}},
            "LlamaBiModel is not",
        ),
    ],
)
def test_a_model_that_only_resembles_a_family_is_refused(tmp_path, keys, message):
    with pytest.raises(SetupError, match=message):
        config_of(configure(save_tiny_model(tmp_path), **keys))


@pytest.mark.parametrize("old", ["language_model.model.model.", "model.language_model.model."])
def test_names_that_transformers_once_saved_by_mistake(tmp_path, old):
    folder = save_architecture(tmp_path, "mistral3")
    question = Question(folder)
    expected = question.reference_logits(folder)
    edit(
        folder,
        lambda found: {re.sub(r"^language_model\.model\.", old, name): each for name, each in found.items()},
    )
    np.testing.assert_array_equal(question.reference_logits(folder), expected)
    audit(Checkpoint(folder), config_of(folder))


@pytest.mark.parametrize("name", SWEPT)
def test_any_added_tensor_is_named_or_changes_nothing(name, tmp_path):
    original = save_architecture(tmp_path / "original", name)
    tensors, model, question = load_file(original / SINGLE_FILE), config_of(original), Question(original)
    folder, before = shutil.copytree(original, tmp_path / "changed"), question.reference_logits(original)
    layer = f"{model.block_prefix}.{model.layers - 1}"
    # A bias for each kind of weight, and what other families have.
    biases = {re.sub(r"\d+", "", key): key[:-6] + "bias" for key in tensors if key.endswith(".weight")}
    foreign = [
        "self_attn.sinks",
        "self_attn.q_norm.weight",
        "self_attn.rotary_emb.inv_freq",
        "mlp.gate.weight",
    ]
    added = [*biases.values(), *(f"{layer}.{each}" for each in foreign), f"{model.head}.bias", "score.weight"]
    accepted = {}
    for extra in (each for each in added if each not in tensors):
        stored = Checkpoint(original)
        stored._entries[extra] = stored._entries[min(tensors)]
        try:
            audit(stored, model)
            accepted[extra] = torch.ones(len(tensors.get(extra[:-4] + "weight", range(8))))
        except SetupError as error:
            assert extra in str(error)
    assert 0 < len(accepted) < len(added)
    # In transformers' recurrent layers, the last bit depends on where a tensor lies in its file.
    after = question.reference_logits(edit(folder, lambda found: found | accepted))
    np.testing.assert_allclose(after, before, atol=2e-6)


def test_a_stage_refuses_a_tensor_that_only_the_index_shows_it(tmp_path):
    folder = save_tiny_model(tmp_path, shard_size="100KB")
    index, model = json.loads((folder / INDEX_FILE).read_text()), config_of(folder)
    index["weight_map"]["model.layers.2.self_attn.sinks"] = "sinks.safetensors"
    (folder / INDEX_FILE).write_text(json.dumps(index))
    with pytest.raises(SetupError, match=r"model\.layers\.2\.self_attn\.sinks"):
        open_target(ModelSource.find(str(folder)), StageConfig(model, range(1), LIMITS))


@pytest.mark.slow
def test_pytorchs_format_is_converted_and_runs_no_code(tiny_eagle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tensors, trap = load_file(tiny_eagle / SINGLE_FILE), Trap(tmp_path)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    converted = ModelSource.find(str(tmp_path)).checkpoint()
    assert (
        converted.names == tensors.keys()
        and (converted.read("fc.weight") == tensors["fc.weight"].numpy()).all()
    )
    torch.save(tensors | {"trap": trap}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="holds more than tensors"):
        ModelSource.find(str(tmp_path)).checkpoint()
    assert not trap.has_run


def test_a_damaged_header_is_refused_or_still_describes_its_file(tiny_model, tmp_path):
    good = (tiny_model / SINGLE_FILE).read_bytes()
    end = 8 + int.from_bytes(good[:8], "little")
    for header in damaged(good[:end], seed=0):
        (tmp_path / SINGLE_FILE).write_bytes(header + good[end:])
        with contextlib.suppress(SetupError):
            audit(checkpoint := Checkpoint(tmp_path), config_of(tiny_model))
            assert checkpoint.read(HEAD).shape == (330, 64)


def test_dummy_weights_are_the_same_in_every_layout(tmp_path):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=True)
    one, other = (
        Ring(folder, checkpoint=DummyCheckpoint, **layout).generate([5, 6, 7], 1)[1]
        for layout in ({}, {"stages": 2, "tp": 2})
    )
    assert np.ptp(one) > 1e-3
    np.testing.assert_allclose(one, other, atol=1e-6)
