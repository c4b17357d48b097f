"""Embeddings and scores, from `LLM` and in a batch."""

import contextlib
import io

import numpy as np
import pytest
import vllm
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from podline.cluster.batch.command import answer_lines
from podline.cluster.batch.files import FileOutput
from podline.cluster.batch.ledger import Ledger
from podline.cluster.offline import LLM, PoolingParams
from support.clusters.offline import jsonl, request, rows_of
from support.embedders import sentence_transformer

pytestmark = pytest.mark.slow
PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["How many people live in Berlin?", "A cat sat on the mat.", "Berlin has 3.5 million inhabitants."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The published one, saved again with more of what sentence-transformers can save."""
    body, _, scaling = SentenceTransformer(PUBLISHED, device="cpu")
    chain = [body, Pooling(384, ("mean", "max"), include_prompt=False), Dense(768, 96), scaling]
    saved = {
        "prompts": {"query": "Find the answer: ", "document": "An answer: "},
        "default_prompt_name": "query",
    }
    folder = str(tmp_path_factory.mktemp("embedder"))
    SentenceTransformer(modules=chain, truncate_dim=64, similarity_fn_name="dot", **saved).save(folder)
    return folder


@pytest.fixture(scope="module")
def llm(model, compile_cache):
    with LLM(model, dtype="float32", max_num_seqs=4, compile_cache=compile_cache) as llm:
        yield llm


def vectors_of(results):
    return np.array([each.outputs.embedding for each in results])


def test_vectors_are_those_of_sentence_transformers(llm, model):
    oracle, results = sentence_transformer(model), llm.embed(TEXTS)
    np.testing.assert_allclose(vectors_of(results), oracle.encode(TEXTS), atol=1e-3)
    assert results[0].prompt_token_ids == oracle.tokenizer(oracle.prompts["query"] + TEXTS[0]).input_ids
    documents = llm.embed(TEXTS, tokenization_kwargs={"prompt_name": "document"})
    np.testing.assert_allclose(vectors_of(documents), oracle.encode_document(TEXTS), atol=1e-3)
    from_ids = llm.embed({"prompt_token_ids": oracle.tokenizer(TEXTS[0]).input_ids})
    np.testing.assert_allclose(vectors_of(from_ids), oracle.encode(TEXTS[:1], prompt=""), atol=1e-3)
    for params in (PoolingParams(use_activation=False), vllm.PoolingParams(use_activation=False)):
        assert abs(np.linalg.norm(vectors_of(llm.embed(TEXTS[0], pooling_params=params))) - 1) > 0.1


@pytest.mark.parametrize("words", [400, 40_000])
def test_a_long_text_is_cut_only_if_the_caller_says_so(llm, model, words):
    text = "word " * words
    with pytest.raises(ValueError, match="Prompt 0"):
        llm.embed(text)
    results = llm.embed([text], tokenization_kwargs={"truncate_prompt_tokens": -1})
    np.testing.assert_allclose(vectors_of(results), sentence_transformer(model).encode([text]), atol=1e-3)


def test_an_embedder_scores_by_its_similarity(llm, model):
    vectors = sentence_transformer(model).encode(TEXTS)
    scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS[1:])]
    np.testing.assert_allclose(scores, vectors[1:] @ vectors[0], atol=1e-3)


def test_what_the_model_cannot_do_is_refused(llm):
    with pytest.raises(ValueError, match="It embeds"):
        llm.generate("Hello")
    with pytest.raises(ValueError, match="step_tag_id"):
        llm.embed("Hello", pooling_params=vllm.PoolingParams(step_tag_id=1))


def test_a_batch_embeds_scores_and_reranks(llm, model, tmp_path):
    lines = [
        request("embed", "/v1/embeddings", input=TEXTS),
        request("score", "/score", text_1=TEXTS[0], text_2=TEXTS[1:]),
        request("rerank", "/v2/rerank", query=TEXTS[0], documents=TEXTS[1:]),
        request("pool", "/pooling", input=TEXTS),
        request("bytes", "/v1/embeddings", input=TEXTS, encoding_format="bytes"),
        request("generate", prompt="Hello"),
    ]
    with contextlib.closing(FileOutput(str(tmp_path / "out"))) as output:
        ledger = Ledger(io.BytesIO(jsonl(lines)), "in")
        answer_lines(ledger.remaining(), ledger, output, llm._client)
    rows = {row["custom_id"]: row for row in rows_of((tmp_path / "out").read_bytes())}
    embedded, scored, ranked = (rows[name]["response"]["body"] for name in ("embed", "score", "rerank"))
    expected = sentence_transformer(model).encode(TEXTS)
    np.testing.assert_allclose([each["embedding"] for each in embedded["data"]], expected, atol=1e-3)
    np.testing.assert_allclose(
        [each["score"] for each in scored["data"]], expected[1:] @ expected[0], atol=1e-3
    )
    pooled = rows["pool"]["response"]["body"]["data"]
    np.testing.assert_allclose([each["data"] for each in pooled], expected, atol=1e-3)
    assert [each["index"] for each in ranked["results"]] == np.argsort(-expected[1:] @ expected[0]).tolist()
    assert [rows[name]["error"]["code"] for name in ("bytes", "generate")] == [
        "invalid_response",
        "not_found",
    ]
