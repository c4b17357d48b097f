"""Embeddings and scores through the API, against sentence-transformers."""

import functools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

from support.adapters import adapt
from support.clusters.client import eventually, stage_pid, together
from support.clusters.local import frozen
from support.embedders import (
    expected_vector,
    load_pooling_model,
    save_pooling_model,
    sentence_transformer,
    unit,
)
from support.models import load_reference, random_prompt

TEXTS = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "Grüße aus Köln, 東京, and <b>elsewhere</b> \N{SLIGHTLY SMILING FACE}",
    "a",
    "A text that fills more than one step. " * 7,
]
TOO_LONG = "No model reads this to its end, since it goes on and on. " * 60
REAL = {"max_num_batched_tokens": 512, "num_gpu_blocks_override": None, "max_num_seqs": 8}
CLOSE = {"atol": 1e-3, "rtol": 0}


def embed(cluster, texts, **options):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)
    answer = client.embeddings.create(input=texts, **{"model": cluster.config.model} | options)
    return np.array([each.embedding for each in answer.data])


def error_of(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_vectors_match(start_cluster, model):
    with start_cluster(model=model, **REAL) as cluster:
        vectors = embed(cluster, [*TEXTS, TOO_LONG], extra_body={"truncate_prompt_tokens": -1})
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            embed(cluster, TOO_LONG)
    expected = sentence_transformer(model).encode([*TEXTS, TOO_LONG])
    np.testing.assert_allclose(vectors, expected, **CLOSE)


@pytest.mark.slow
def test_published_scores_match(start_cluster):
    from sentence_transformers import CrossEncoder

    model, (query, *documents) = "cross-encoder/ms-marco-MiniLM-L6-v2", [*TEXTS, TOO_LONG]
    with start_cluster(model=model, **REAL) as cluster:
        scored = cluster.post("/v1/score", text_1=query, text_2=documents, truncate_prompt_tokens=-1).json()
        ranked = cluster.post("/v1/rerank", query=query, documents=documents[:-1]).json()
        assert error_of(cluster.post("/v1/embeddings", input=query))[1].endswith("/v1/rerank and /v1/score.")
    expected = CrossEncoder(model, device="cpu").predict([(query, document) for document in documents])
    np.testing.assert_allclose([each["score"] for each in scored["data"]], expected, **CLOSE)
    assert [each["index"] for each in ranked["results"]] == np.argsort(-expected[:-1]).tolist()


@pytest.mark.slow
def test_qwens_reranker_is_served_as_its_model_card_says(start_cluster, tmp_path):
    model = save_pooling_model(tmp_path, "Qwen3ForCausalLM")
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    with start_cluster(model=str(model), runner="pooling", hf_overrides=json.dumps(overrides)) as cluster:
        scored = cluster.post("/v1/score", text_1=TEXTS[0], text_2=TEXTS[1:]).json()["data"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    for each, document in zip(scored, TEXTS[1:], strict=True):
        logits = load_pooling_model(model)(torch.tensor([tokenizer(TEXTS[0] + document).input_ids])).logits[
            0, -1
        ]
        expected = logits[tokenizer.convert_tokens_to_ids(["n", "y"])].softmax(-1)[1]
        np.testing.assert_allclose(each["score"], expected, **CLOSE)


# The rest share a tiny Qwen3 embedder on two stages.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_pooling_model(tmp_path_factory.mktemp("embedder"), "Qwen3ForCausalLM", "LAST")


@pytest.fixture(scope="module")
def adapted(model):
    return adapt(load_reference(model), model / "adapter", target_modules=["q_proj", "down_proj"])


@pytest.fixture(scope="module")
def cluster(start_cluster, model, adapted):
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_modules": [f"tuned={model}/adapter"]}
    with start_cluster(model=str(model), pipeline_parallel_size=2, admin_key="admin", **lora) as cluster:
        yield cluster
        cluster.assert_clean()


def test_vectors_match_in_chunks_and_from_the_prefix_cache(cluster, model):
    for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 otherwise.
        vectors = embed(cluster, TEXTS, **options)
        np.testing.assert_allclose(vectors, sentence_transformer(model).encode(TEXTS), **CLOSE)
    eventually(lambda: cluster.metric("vllm:prefix_cache_hits_total"))


def test_each_request_of_a_step_has_its_own_options(cluster, model, adapted):
    prompt = random_prompt(0, 7)
    plain, tuned = (expected_vector(each, prompt, "LAST") for each in (load_pooling_model(model), adapted))
    cases = [
        ({"dimensions": 10}, unit(plain[:10])),
        ({"extra_body": {"use_activation": False}}, plain),
        ({"model": "tuned"}, unit(tuned)),
    ]
    answers = together([functools.partial(embed, cluster, [prompt], **options) for options, _ in cases])
    for (vector,), (_, expected) in zip(answers, cases, strict=True):
        np.testing.assert_allclose(vector, expected, **CLOSE)


def test_a_long_text_is_refused_or_cut_as_asked(cluster):
    prompt = random_prompt(1, 600)
    with pytest.raises(openai.BadRequestError, match="512"):
        embed(cluster, [prompt])
    for side, kept in ("right", prompt[:40]), ("left", prompt[-40:]):
        cut = embed(cluster, [prompt], extra_body={"truncate_prompt_tokens": 40, "truncation_side": side})
        np.testing.assert_allclose(cut, embed(cluster, [kept]), **CLOSE)


def test_a_vector_comes_with_its_tokens_if_they_are_asked_for(cluster, model):
    options = {"truncate_prompt_tokens": 5, "truncation_side": "left", "return_token_ids": True}
    (entry,) = cluster.post("/v1/embeddings", input=TEXTS[0], **options).json()["data"]
    assert entry["prompt_token_ids"] == sentence_transformer(model).tokenizer(TEXTS[0]).input_ids[-5:]


def test_an_embedder_ranks_by_cosine(cluster, model):
    query, *documents = sentence_transformer(model).encode(TEXTS)
    results = cluster.post("/v1/rerank", query=TEXTS[0], documents=TEXTS[1:], top_n=3).json()["results"]
    scores = np.array(documents) @ query
    assert [each["index"] for each in results] == np.argsort(-scores)[:3].tolist()
    np.testing.assert_allclose(
        [each["relevance_score"] for each in results], np.sort(scores)[:-4:-1], **CLOSE
    )


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/v1/chat/completions", {"messages": []}, 404, "It embeds and scores texts"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, 400, "dimensions"),
        ("/v1/embeddings", {"input": "a", "dimension": 8}, 400, "no option 'dimension'"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "the most is 2048"),
        ("/v1/embeddings", {"input": [[330]]}, 400, "vocabulary"),
        ("/v1/embeddings", {"input": ""}, 400, "empty"),
    ],
)
def test_bad_requests_are_refused(cluster, route, body, status, message):
    code, said = error_of(cluster.post(route, **body))
    assert code == status and message in said, said


def test_texts_outlast_the_loss_of_their_stage(cluster, model):
    prompts, pid = (
        [random_prompt(seed, 20) for seed in range(10, 22)],
        stage_pid(cluster.replicas()[0], 1),
    )
    with ThreadPoolExecutor() as pool, frozen(pid):
        answer = pool.submit(embed, cluster, prompts)
        eventually(lambda: any(each.replica for each in list(cluster.model.dispatcher.requests.values())))
        os.kill(pid, signal.SIGKILL)
    expected = [expected_vector(load_pooling_model(model), prompt, "LAST") for prompt in prompts]
    np.testing.assert_allclose(answer.result(), unit(np.array(expected)), **CLOSE)
    assert cluster.metric("podline:requests_migrated_total") > 0
