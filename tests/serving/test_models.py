"""Several models at one address, with PostgreSQL behind them."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import requests

from podline.cluster.generate_pb2 import GenerateRequest
from podline.cluster.grpc_api import generate
from podline.cluster.training import UpdateFailed, update_weights
from support.adapters import comes_from, save_adapter
from support.clusters.client import eventually, stage_pid
from support.clusters.local import frozen
from support.embedders import probabilities, save_pooling_model, sentence_transformer
from support.models import assert_greedy, random_prompt, save_tiny_model

KEY, PROMPT, TEXTS = "for-admins", random_prompt(0, 20), ["How many people live in Berlin?", "a"]
POOLING = {"max_num_batched_tokens": None, "num_gpu_blocks_override": None, "enforce_eager": True}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    new = tmp_path_factory.mktemp
    return SimpleNamespace(
        chat=tiny_model,
        other=save_tiny_model(new("other"), with_tokenizer=True, seed=1),
        embed=save_pooling_model(new("embed"), "LlamaModel", "LAST"),
        label=save_pooling_model(new("label"), "BertForSequenceClassification", num_labels=3),
    )


@pytest.fixture(scope="module")
def cluster(start_cluster, folders, postgres):
    models = [
        {"served_model_name": ["chat", "alias"], "enable_lora": True, "max_queued_requests": 0},
        {"served_model_name": "other", "model": str(folders.other)},
        {"served_model_name": "embed", "model": str(folders.embed), "replicas": "0:1"} | POOLING,
        {"served_model_name": "label", "model": str(folders.label)} | POOLING,
    ]
    with start_cluster(
        models=models, admin_key=KEY, api_key="k", database=postgres.new_database()
    ) as cluster:
        yield cluster


def error_of(response):
    return response.status_code, response.json()["error"]["message"]


def test_each_route_goes_by_the_model_and_each_model_equals_its_library(cluster, folders):
    assert [each["id"] for each in cluster.get("/v1/models").json()["data"]] == [
        "chat",
        "alias",
        "other",
        "embed",
        "label",
    ]
    for name, folder in ("alias", folders.chat), ("other", folders.other):
        assert_greedy(folder, PROMPT, tokens := cluster.tokens(PROMPT, model=name))

    async def by_grpc():
        request = GenerateRequest(
            tokens={"ids": PROMPT},
            model="other",
            sampling={"max_tokens": 12, "temperature": 0, "ignore_eos": True},
        )
        context = SimpleNamespace(invocation_metadata=lambda: [("x-api-key", "k")])
        return [each async for each in generate(cluster.ingress.app, request, context, stream=False)]

    assert (
        asyncio.run_coroutine_threadsafe(by_grpc(), cluster.loop).result(60)[0].choices[0].token_ids == tokens
    )
    found = [each["probs"] for each in cluster.post("/classify", input=TEXTS).json()["data"]]
    np.testing.assert_allclose(found, probabilities(folders.label, TEXTS), atol=1e-3)
    assert (
        cluster.post("/tokenize", model="label", prompt="a").json()
        != cluster.post("/tokenize", model="chat", prompt="a").json()
    )
    counts = functools.partial(cluster.metric, "vllm:request_success_total")
    assert [counts(model_name=name) for name in ("chat", "other", "embed", "label")] == [1, 2, 0, 2]


def test_a_request_that_names_no_model_or_a_wrong_one_is_told_which_there_are(cluster):
    def post(content, path="/v1/completions", key="k"):
        headers = {"X-Api-Key": key, "Content-Type": "application/json"}
        return error_of(requests.post(cluster.url + path, content, headers=headers, timeout=60))

    assert post('{"prompt": "a"}') == (
        400,
        "This server has several models, so 'model' must name one of them: chat, other.",
    )
    assert post('{"model": "chta", "prompt": "\\ud800"}') == (404, "The model `chta` does not exist.")
    assert post('{"model": "chta"}', "/v1/messages") == (404, "The model `chta` does not exist.")
    assert post('{"model": "chta"}', key="wrong")[0] == 401
    assert post('{"model": 1}')[0] == post("[]")[0] == post("{")[0] == 400
    assert "can't serve /v1/embeddings" in post('{"model": "chat", "input": "a"}', "/v1/embeddings")[1]
    assert error_of(cluster.admin.post("/pause"))[1].endswith("one of them: chat, other.")
    saved = b"\xef\xbb\xbf" + json.dumps({"model": "other", "prompt": "a"}).encode()
    assert requests.post(
        f"{cluster.url}/tokenize",
        saved,
        headers={"X-Api-Key": "k", "Content-Type": "application/json"},
        timeout=60,
    ).ok


def test_a_request_for_a_model_at_zero_waits_for_the_replica_that_it_has_asked_for(cluster, folders):
    def wanted():
        return list(cluster.registry.catalog.read().listings["embed"].wanted.values())

    assert cluster.get("/cluster?model=embed").json()["condition"] == "idle" and wanted() == [{"both": 0}]
    assert cluster.get("/health?model=embed").ok and cluster.get("/cluster").json()["condition"] == "healthy"
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(cluster.post, "/v1/embeddings", input=TEXTS)
        eventually(lambda: wanted() == [{"both": 1}])
        cluster.add_replica("both", "embed")
    found = [each["embedding"] for each in answer.result().json()["data"]]
    np.testing.assert_allclose(found, sentence_transformer(folders.embed).encode(TEXTS), atol=1e-3)


def test_a_model_that_is_stuck_and_full_or_paused_harms_no_other(cluster):
    (replica,) = cluster.replicas(model="chat")
    with ThreadPoolExecutor(4) as pool, frozen(stage_pid(replica, 0)):
        stuck = [pool.submit(cluster.tokens, PROMPT, model="chat") for _ in range(4)]
        eventually(lambda: cluster.model.dispatcher.gate.sequences == 4)
        assert cluster.post("/v1/completions", model="chat", prompt="a").status_code == 429
        assert cluster.tokens(PROMPT, model="other")
    assert all(each.result() for each in stuck)
    assert [
        cluster.metric("podline:requests_rejected_total", model_name=name) for name in ("chat", "other")
    ] == [1, 0]
    assert cluster.admin.post("/pause?model=other").ok
    assert cluster.post("/v1/completions", model="other", prompt="a").status_code == 503
    assert cluster.tokens(PROMPT, model="chat") and cluster.admin.post("/resume?model=other").ok


def test_adapters_and_weights_are_one_models_and_change_only_while_the_database_is_there(
    cluster, folders, postgres, tmp_path
):
    adapter = save_adapter(folders.chat, tmp_path / "adapter", 4, ["q_proj"])
    load = functools.partial(
        cluster.admin.post, "/v1/load_lora_adapter", lora_path=str(adapter), model="chat"
    )
    update = functools.partial(update_weights, cluster.url, folders.chat, admin_key=KEY, model="other")

    def answers_as(name, *weights):
        return comes_from(PROMPT, cluster.complete(PROMPT, model=name, logprobs=0), *weights)

    assert load(lora_name="sql").ok and load(lora_name="other").status_code == 409
    with postgres.away():
        config = json.dumps(cluster.admin.get("/admin/config").json()["config"])
        applied = requests.put(
            f"{cluster.url}/admin/config", config, headers=cluster.admin.headers, timeout=120
        )
        for answer in (
            applied,
            load(lora_name="more"),
            cluster.admin.post("/v1/unload_lora_adapter", lora_name="sql"),
        ):
            assert answer.status_code == 503 and "The database" in answer.text
        with pytest.raises(UpdateFailed, match="The database"):
            update()
        assert answers_as("sql", folders.chat, adapter) and answers_as("other", folders.other)
        assert cluster.get("/v1/models/more").status_code == 404 and cluster.get("/health").ok
        eventually(lambda: cluster.metric("podline:database_up") == 0)
    assert update() == 1 and answers_as("other", folders.chat)
    assert [each["weights_version"] for each in cluster.get("/cluster").json()["models"]] == [0, 1, 0, 0]
