"""Texts of different lengths, packed into one step, against transformers one text at a time."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from podline.kernels.backend import Backend
from podline.runner.errors import SetupError
from podline.runner.models.audit import audit
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import resolve_spec
from podline.workers.sources.source import ModelSource
from support.embedders import expected_vector, load_pooling_model, model_of, save_pooling_model
from support.models import VOCABULARY, configure
from support.stages import Ring, pool

TEXTS = [np.random.default_rng(size).integers(2, VOCABULARY, size).tolist() for size in (23, 1, 31, 6)]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
RERANKER = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}


@pytest.mark.parametrize(
    ("architecture", "method", "layout"),
    [
        ("BertModel", "MEAN", {"stages": 2, "tp": 2, "dp": 2}),
        ("BertModel", "CLS", {"backend": Backend.PLAIN}),
        ("XLMRobertaModel", "MEAN", {}),
        ("Qwen3Model", "MEAN", {"tp": 2}),
        ("Qwen3ForCausalLM", "LAST", {"stages": 2}),
    ],
)
def test_vectors_equal_transformers(tmp_path, architecture, method, layout):
    folder = save_pooling_model(tmp_path, architecture, method)
    ring = Ring(folder, model=model_of(folder), **layout)
    expected = [expected_vector(load_pooling_model(folder), text, method) for text in TEXTS]
    np.testing.assert_allclose(
        pool(ring, TEXTS, (0, 1, 4, 6) if "dp" in layout else range(4)), expected, **CLOSE
    )


@pytest.mark.parametrize("family", ["Bert", "Roberta", "Qwen3"])
def test_scores_equal_transformers(tmp_path, family):
    folder = save_pooling_model(tmp_path, f"{family}ForSequenceClassification", num_labels=1)
    types = [np.arange(len(text)) >= (4 if family == "Bert" else 99) for text in TEXTS]
    expected = [
        load_pooling_model(folder)(
            torch.tensor([text]),
            **{} if family == "Qwen3" else {"token_type_ids": torch.tensor(second[None]).long()},
        ).logits[0]
        for text, second in zip(TEXTS, types, strict=True)
    ]
    pairs = [text + VOCABULARY * second for text, second in zip(TEXTS, types, strict=True)]
    np.testing.assert_allclose(pool(Ring(folder, model=model_of(folder)), pairs), np.array(expected), **CLOSE)


def test_a_generating_model_scores_by_two_tokens_as_qwens_reranker_does(tmp_path):
    folder = save_pooling_model(tmp_path, "Qwen3ForCausalLM", tie_word_embeddings=True)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    model = model_of(folder, hf_overrides=RERANKER | {"is_original_qwen3_reranker": True})
    logits = np.array([load_pooling_model(folder)(torch.tensor([text])).logits[0, -1] for text in TEXTS])
    expected = torch.tensor(logits[:, [vocabulary["n"], vocabulary["y"]]]).softmax(-1)[:, 1:]
    scores = pool(Ring(folder, stages=2, model=model, tp=2), TEXTS)
    np.testing.assert_allclose(model.pooling.finish(scores, None, True), expected, **CLOSE)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("BertModel", {"runner": "generate"}, "a BertModel does not"),
        ("BertModel", {"speculative_config": {"method": "ngram"}}, "is for models that generate"),
        ("BertModel", {"kv_offloading_size": 1}, "reads each text whole"),
        ("BertModel", {"max_num_batched_tokens": 32}, "max-num-batched-tokens"),
        ("BertModel", {"pooler_config": {"pooling_type": "ALL"}}, "one of CLS, LAST, MEAN"),
        ("BertModel", {"pooler_config": {"pooling_type": "CLS", "seq_pooling_type": "MEAN"}}, "differ"),
        ("BertModel", {"pooler_config": {"normalise": True}}, "has no key 'normalise'"),
        ("BertModel", {"hf_overrides": {"position_embedding_type": "relative_key"}}, "relative_key"),
        ("MPNetModel", {"hf_overrides": {"relative_attention_num_buckets": 64}}, "One with 32 is"),
        ("DistilBertModel", {"hf_overrides": {"activation": "relu"}}, "activation set to 'relu'"),
        ("ModernBertModel", {"hf_overrides": {"classifier_activation": "mish"}}, "activation 'mish'"),
        ("BertModel", {"hf_overrides": {"rope_theta": 5}}, "this model has none"),
        ("Qwen3Model", {"hf_overrides": {"local_rope_theta": 5}}, "means nothing"),
        (
            "Qwen3ForSequenceClassification",
            {"hf_overrides": {"is_original_qwen3_reranker": True}},
            "_from_token",
        ),
        ("Qwen3ForCausalLM", {"pooler_config": {"pooling_type": "MEAN"}}, "or --runner pooling"),
        ("Qwen3ForCausalLM", {"hf_overrides": RERANKER | {"classifier_from_token": ["y"]}}, "two tokens"),
    ],
)
def test_what_would_change_an_answer_is_refused(tmp_path, architecture, options, message):
    folder = str(save_pooling_model(tmp_path, architecture))
    with pytest.raises(SetupError, match=message):
        resolve_spec(EngineOptions(model=folder, **options), ModelSource.find(folder))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "models.Normalize", "models.Router", "has a Router module"),
        ("modules.json", "sentence_transformers.models.Pooling", "own.Pooling", "has a own.Pooling module"),
        ("modules.json", '"path": ""', '"path": "0_Transformer"', "in the model's folder"),
        ("1_Pooling/config.json", "{", '{"pooling_mode": "median", ', "pooling by median"),
        ("sentence_bert_config.json", "{", '{"transformer_task": "fill-mask"', "transformer_task in"),
        ("sentence_bert_config.json", "{", '{"query_expansion": {"length": 8}', "query_expansion in"),
        ("config_sentence_transformers.json", "{", '{"default_prompt_name": "other"', "none of its prompts"),
        ("config_sentence_transformers.json", "{", '{"truncate_dim": 0', "truncate_dim in"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, file, old, new, message):
    path = save_pooling_model(tmp_path, "BertModel", "MEAN") / file
    path.write_text((path.read_text() if path.exists() else "{}").replace(old, new))
    with pytest.raises(SetupError, match=message):
        model_of(tmp_path)


def results_of(folder, oracle, inputs, prompt=None):
    """For the tokens that sentence-transformers makes of each input, all in one step."""
    source, model = ModelSource.find(str(folder)), model_of(folder)
    audit(source.checkpoint(), model)
    features = [oracle.preprocess([each], prompt=prompt) for each in inputs]
    texts = [
        (each["input_ids"] + VOCABULARY * each.get("token_type_ids", 0))[0].tolist() for each in features
    ]
    unpooled = 0 if model.pooling.inputs.pools_prompt else features[0]["prompt_length"]
    pooled = pool(
        Ring(folder, model=model, checkpoint=lambda _: source.checkpoint()),
        texts,
        range(len(texts)),
        unpooled=unpooled,
    )
    return np.array([model.pooling.finish(each, None, model.pooling.use_activation) for each in pooled])


def test_every_mode_and_module_gives_the_vectors_of_sentence_transformers(tmp_path):
    chain = [
        modules.Transformer(str(save_pooling_model(tmp_path / "base", "BertModel"))),
        modules.Dense(64, 16, module_input_name="token_embeddings"),
        modules.Pooling(16, modules.Pooling.POOLING_MODES[::-1], include_prompt=False),
        modules.Dense(96, 48, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
        modules.Dropout(),
        modules.Dense(48, 48, bias=False, activation_function=None, use_residual=True),
        modules.LayerNorm(48),
        modules.Normalize(),
    ]
    oracle = SentenceTransformer(modules=chain, truncate_dim=20, device="cpu")
    oracle.save(str(folder := tmp_path / "saved"))
    texts = ["a text", "and another, longer one", ""]
    expected = oracle.encode(texts, prompt="query: ")
    np.testing.assert_allclose(results_of(folder, oracle, texts, "query: "), expected, **CLOSE)
    assert expected.shape == (3, 20)


@pytest.mark.slow
def test_a_module_in_pytorchs_format_with_old_switches_and_its_update(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    body = modules.Transformer(str(save_pooling_model(tmp_path / "base", "BertModel")))
    for name in ("old", "new"):
        chain = [body, modules.Pooling(64, ("cls", "max")), modules.Dense(128, 8)]
        (oracle := SentenceTransformer(modules=chain, device="cpu")).save(str(tmp_path / name))
    weights = tmp_path / "new/2_Dense/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    switches = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "new/1_Pooling/config.json").write_text(json.dumps(switches))
    old, new = (ModelSource.find(str(tmp_path / name)) for name in ("old", "new"))
    model = model_of(tmp_path / "old")
    assert model == model_of(tmp_path / "new")
    ring = Ring(None, model=model, checkpoint=lambda _: old.checkpoint())
    ring.stages[0].apply_update(ring.stages[0].read_update(new.checkpoint()))
    tokens = oracle.preprocess(["a text"])["input_ids"].tolist()
    np.testing.assert_allclose(pool(ring, tokens, [0]), oracle.encode(["a text"]), **CLOSE)


def by_one_logit(folder):
    save_pooling_model(folder, "Gemma3ForCausalLM", final_logit_softcapping=2.0)
    configure(folder, "tokenizer_config.json", pad_token="<|end|>")
    return [modules.Transformer(str(folder), transformer_task="text-generation"), LogitScore(7)]


def by_a_dense_layer(folder):
    body = modules.Transformer(str(save_pooling_model(folder, "BertModel")))
    return [body, modules.Pooling(64, "cls"), modules.Dense(64, 1, module_output_name="scores")]


@pytest.mark.parametrize(
    ("chain", "activation"),
    [(by_one_logit, torch.nn.Tanh()), pytest.param(by_a_dense_layer, None, marks=pytest.mark.slow)],
)
def test_modules_that_score_give_the_scores_of_a_cross_encoder(tmp_path, chain, activation):
    oracle = CrossEncoder(modules=chain(tmp_path / "base"), activation_fn=activation, device="cpu")
    oracle.save(str(folder := tmp_path / "saved"))
    pairs = [("who", "a cat"), ("where is it", "here")]
    np.testing.assert_allclose(results_of(folder, oracle, pairs)[:, 0], oracle.predict(pairs), **CLOSE)


def test_an_encoder_from_pretraining_with_old_names(tmp_path):
    folder = save_pooling_model(tmp_path, "BertForMaskedLM", "MEAN")
    tensors = load_file(folder / "model.safetensors")
    renamed = (
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in tensors
    )
    save_file(dict(zip(renamed, tensors.values(), strict=True)), folder / "model.safetensors")
    oracle = SentenceTransformer(str(folder), device="cpu")
    np.testing.assert_allclose(results_of(folder, oracle, ["a text"]), oracle.encode(["a text"]), **CLOSE)


def test_the_saved_length_and_activation_are_read(tmp_path):
    embedder = SentenceTransformer(str(save_pooling_model(tmp_path / "old", "BertModel", "MEAN")))
    embedder.max_seq_length = 40
    embedder.save(str(tmp_path / "embedder"))
    assert model_of(tmp_path / "embedder").context_length == 40

    folder = save_pooling_model(tmp_path / "plain", "BertForSequenceClassification", num_labels=1)
    CrossEncoder(str(folder), activation_fn=torch.nn.Identity()).save(str(tmp_path / "reranker"))
    activations = [model_of(each).pooling.score_activation for each in (folder, tmp_path / "reranker")]
    assert activations == ["Sigmoid", "Identity"]

    configure(folder, sentence_transformers={"version": "5.0.0"})  # It saved no modules for a reranker.
    configure(folder, "tokenizer_config.json", model_max_length=30)
    assert model_of(folder).context_length == CrossEncoder(str(folder)).max_seq_length == 30
