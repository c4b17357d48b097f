"""Each family of encoders, and each head with labels, against transformers one text at a time."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from podline.kernels.backend import Backend
from podline.runner.config import LoraConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.lora.adapter import WEIGHTS_FILE, AdapterConfig, read_adapter
from podline.runner.models.audit import audit
from podline.runner.pooling.distances import distance_bias
from podline.workers.sources.source import ModelSource
from support.adapters import adapt
from support.embedders import (
    expected_vector,
    load_pooling_model,
    model_of,
    probabilities,
    save_pooling_model,
    sentence_transformer,
)
from support.models import VOCABULARY, configure
from support.stages import LIMITS, Ring, pool
from support.tpu import kernels_in, lowered_stage_mesh
from support.tpu_stages import layers_program, one_layer_of_each_kind

TEXTS = [np.random.default_rng(size).integers(2, VOCABULARY, size).tolist() for size in (23, 1, 31, 6)]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
BIASES = dict.fromkeys(("attention_bias", "classifier_bias", "mlp_bias", "norm_bias"), True)
NEW = ["DistilBert", "MPNet", "ModernBert"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def logits_of(oracle, texts):
    return np.array([oracle(torch.tensor([text])).logits[0].detach() for text in texts])


@pytest.mark.parametrize(
    ("family", "config", "layout"),
    [
        ("DistilBert", {}, {}),
        # Its MLP can't be halved, so one shard's gates and values are each followed by padding.
        (
            "ModernBert",
            BIASES | {"classifier_pooling": "mean", "intermediate_size": 97},
            {"stages": 2, "tp": 2},
        ),
        slow("ModernBert", {"classifier_activation": "silu"}, {"backend": Backend.PLAIN}),
        slow("DistilBert", {"sinusoidal_pos_embds": True}, {"stages": 2, "tp": 2}),
        slow("MPNet", {}, {"stages": 3, "tp": 4}),
        *(slow(family, {}, {}) for family in ("Bert", "XLMRoberta", "Llama", "Qwen2", "Qwen3")),
    ],
)
def test_each_labels_logit_equals_transformers(tmp_path, family, config, layout):
    folder = save_pooling_model(tmp_path, f"{family}ForSequenceClassification", num_labels=3, **config)
    audit(Checkpoint(folder), model := model_of(folder))
    expected = logits_of(load_pooling_model(folder), TEXTS)
    np.testing.assert_allclose(pool(Ring(folder, model=model, **layout), TEXTS), expected, **CLOSE)


def test_mpnets_bias_at_every_distance_and_across_blocks(tmp_path):
    folder = save_pooling_model(tmp_path, "MPNetModel", "MEAN", max_position_embeddings=162)
    texts = [TEXTS[0], np.random.default_rng(0).integers(2, VOCABULARY, 160).tolist(), TEXTS[1]]
    limits = replace(LIMITS, step_tokens=208, max_model_len=160)
    vectors = pool(Ring(folder, 2, limits=limits, model=model_of(folder), tp=2), texts, range(3))
    expected = [expected_vector(load_pooling_model(folder), text, "MEAN") for text in texts]
    np.testing.assert_allclose(vectors, expected, **CLOSE)
    # A mean hardly shows one distance in the wrong bucket.
    encoder, places = load_pooling_model(folder).encoder, np.arange(160)
    bias = distance_bias(places - places[:, None], encoder.relative_attention_bias.weight.numpy())
    np.testing.assert_array_equal(bias, encoder.compute_position_bias(torch.zeros(1, 160))[0])


@pytest.mark.parametrize(
    ("labels", "problem_type"), [(1, None), (3, None), (3, "multi_label_classification"), (3, "regression")]
)
def test_logits_become_what_transformers_pipeline_gives(tmp_path, labels, problem_type):
    folder = save_pooling_model(
        tmp_path, "BertForSequenceClassification", num_labels=labels, problem_type=problem_type
    )
    model, (logits,) = model_of(folder), probabilities(folder, ["a text"], function_to_apply="none")
    assert model.purpose == ("score" if labels == 1 else "classify")
    np.testing.assert_allclose(
        [model.pooling.finish(logits, None, True)], probabilities(folder, ["a text"]), **CLOSE
    )
    np.testing.assert_array_equal(model.pooling.finish(logits, None, False), logits)


def test_a_cross_encoder_with_several_labels_keeps_its_activation(tmp_path):
    base = save_pooling_model(tmp_path / "base", "BertForSequenceClassification", num_labels=3)
    (oracle := CrossEncoder(str(base), device="cpu")).save(str(tmp_path / "saved"))
    logits = oracle.predict(("a", "b"), activation_fn=torch.nn.Identity())
    scores = model_of(tmp_path / "saved").pooling.finish(logits, None, True)
    np.testing.assert_allclose(scores, oracle.predict(("a", "b")), **CLOSE)


@pytest.mark.parametrize("family", NEW)
def test_a_head_from_pretraining_is_spare_and_any_other_is_named(tmp_path, family):
    folder = save_pooling_model(tmp_path / "masked", f"{family}ForMaskedLM")
    audit(Checkpoint(folder), model_of(folder))
    folder = save_pooling_model(tmp_path / "tokens", f"{family}ForTokenClassification")
    with pytest.raises(SetupError, match=r"such as classifier\.bias"):
        audit(Checkpoint(folder), model_of(folder))


def test_modernberts_old_spellings_override_its_two_bases(tmp_path):
    folder = save_pooling_model(tmp_path, "ModernBertModel")
    model = model_of(folder, hf_overrides={"global_rope_theta": 70, "local_rope_theta": 5})
    assert [each.rope.theta for each in model.attentions] == [70, 5, 70]


@pytest.mark.parametrize(
    ("family", "tpu"),
    [("MPNet", "v6e-4"), ("ModernBert", "v6e-4"), slow("DistilBert", "v6e-4")]
    + [slow(family, tpu) for family in NEW for tpu in ("v5e-1", "tpu7x-8")],
)
def test_the_full_size_lowers_for_a_tpu(tmp_path, family, tpu):
    raw = {"architectures": [f"{family}ForSequenceClassification"], "model_type": family.lower()}
    flags = {"max_model_len": 256, "tensor_parallel_size": 1 if tpu == "v5e-1" else 4}
    stage = one_layer_of_each_kind(lowered_stage_mesh, tmp_path, raw, tpu, flags)
    assert ("ragged_paged_attention" in kernels_in(layers_program(stage))) == (family != "MPNet")
    stage.rehearse(stage.buckets.all()[0])
    assert "pool" in {name for name, _ in stage.programs.lowered}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [("DistilBert", ["q_lin", "lin2"]), ("MPNet", ["k", "o"]), ("ModernBert", ["Wqkv", "Wi"])],
)
def test_an_adapter_gives_pefts_vectors(tmp_path, family, targets):
    odd = {"intermediate_size": 97} if family == "ModernBert" else {}
    model = model_of(folder := save_pooling_model(tmp_path / "base", f"{family}Model", "MEAN", **odd))
    saved = tmp_path / "adapter"
    oracle = adapt(transformers.AutoModel.from_pretrained(folder), saved, r=4, target_modules=targets)
    ring = Ring(folder, model=model, tp=2, lora=LoraConfig(max_loras=1, rank=8))
    ring.stages[0].adapters.add(
        1, read_adapter(AdapterConfig.read(saved), Checkpoint(saved, files=[WEIGHTS_FILE]), model, 8)
    )
    expected = [expected_vector(oracle, text, "MEAN") for text in TEXTS]
    np.testing.assert_allclose(pool(ring, TEXTS, adapter=1), expected, **CLOSE)


def other_configs(config):
    """With one key changed, or with one that other families have."""
    for key, value in config.items():
        if isinstance(value, bool):
            yield {key: not value}
        elif isinstance(value, int | float):
            yield {key: 0.1 if isinstance(value, float) else value // 2}
        elif value in ("gelu", "cls"):
            yield {key: "mean" if value == "cls" else "relu"}
        elif key == "layer_types":
            yield {key: ["sliding_attention"] * len(value)}
        elif key == "rope_parameters":
            yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
            for kind in value:
                yield from ({key: value | {kind: value[kind] | new}} for new in ({"rope_theta": 50.0}, yarn))
    yield from ({"is_decoder": True}, {"is_causal": True}, {"is_causal": False}, {"sliding_window": 2})
    yield from ({"layer_norm_eps": 0.1}, {"hidden_act": "relu"}, {"head_dim": 8})


@pytest.mark.slow
@pytest.mark.parametrize("family", NEW)
def test_every_key_is_followed_or_refused(tmp_path, family):
    original = save_pooling_model(tmp_path / "original", f"{family}ForSequenceClassification")
    before, wrong, results = model_of(original), [], {}
    for place, change in enumerate(other_configs(json.loads((original / "config.json").read_text()))):
        folder = configure(shutil.copytree(original, tmp_path / str(place)), **change)
        try:
            audit(Checkpoint(folder), model := model_of(folder))
        except SetupError:
            continue
        try:
            expected = logits_of(load_pooling_model(folder), TEXTS)
        except RuntimeError as error:
            print(f"transformers can't run {change}: {str(error)[:100]}")
            continue
        if model not in results:
            results[model] = pool(Ring(folder, model=model), TEXTS)
        wrong += [] if np.allclose(results[model], expected, atol=1e-3) else [change]
    assert wrong == [] and before in results


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"])
def test_published_vectors_are_those_of_sentence_transformers(name):
    oracle, texts = (
        sentence_transformer(name),
        ["Grüße aus Köln", "The ferry leaves at dawn, in the rain. " * 30, "a"],
    )
    source, model = ModelSource.find(name), model_of(name, pooler_config={"pooling_type": "MEAN"})
    audit(source.checkpoint(), model)
    limits = replace(LIMITS, step_tokens=384, max_model_len=384)
    ring = Ring(None, 2, limits=limits, model=model, checkpoint=lambda _: source.checkpoint(), tp=2)
    vectors = pool(ring, oracle.tokenizer(texts).input_ids, range(3))
    ours = [model.pooling.finish(each, None, True) for each in vectors]
    np.testing.assert_allclose(ours, oracle.encode(texts, normalize_embeddings=True), atol=1e-4)
