"""Four published models behind one `podline serve`, each beside its own library."""

import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

from benchmarks.tools.server import MODEL, run_server
from support.clusters.client import Client, eventually
from support.clusters.offline import PODLINE
from support.embedders import probabilities, sentence_transformer
from support.models import assert_greedy

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["How many people live in Berlin?", "Berlin has 3.5 million inhabitants.", "What a dull film!"]
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    models = [
        {"model": MODEL, "served-model-name": "chat", "num-gpu-blocks-override": 64},
        {"model": EMBEDDER, "served-model-name": "embed", "replicas": "0:1", "downscale-delay": 2},
        {"model": RERANKER, "served-model-name": "rank"},
        {"model": CLASSIFIER, "served-model-name": "label"},
    ]
    config = {"dtype": "float32", "max-model-len": 128, "max-num-seqs": 4, "models": models}
    (file := tmp_path_factory.mktemp("config") / "models.yaml").write_text(yaml.safe_dump(config))
    with run_server([*PODLINE, "serve", "--config", str(file)]) as server:
        yield Client(server.url)


def test_the_chat_model_equals_transformers(client):
    messages = [{"role": "user", "content": TEXTS[0]}]
    options = {"temperature": 0, "max_tokens": 24, "return_token_ids": True}
    (choice,) = client.post("/v1/chat/completions", model="chat", messages=messages, **options).json()[
        "choices"
    ]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, add_generation_prompt=True)
    assert_greedy(MODEL, prompt["input_ids"], choice["token_ids"])


def test_the_embedder_wakes_equals_sentence_transformers_and_goes_again(client):
    for _ in range(2):
        eventually(lambda: not client.replicas(model="embed"))
        found = client.post("/v1/embeddings", model="embed", input=TEXTS).json()["data"]
        expected = sentence_transformer(EMBEDDER).encode(TEXTS)
        np.testing.assert_allclose([each["embedding"] for each in found], expected, **CLOSE)


def test_the_reranker_equals_its_cross_encoder(client):
    from sentence_transformers import CrossEncoder

    query, *documents = TEXTS
    found = client.post("/v1/score", model="rank", text_1=query, text_2=documents).json()["data"]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, each) for each in documents])
    np.testing.assert_allclose([each["score"] for each in found], expected, **CLOSE)


def test_the_classifier_equals_its_pipeline(client):
    found = client.post("/classify", model="label", input=TEXTS).json()["data"]
    np.testing.assert_allclose([each["probs"] for each in found], probabilities(CLASSIFIER, TEXTS), **CLOSE)
    assert found[-1]["label"] == "NEGATIVE"
