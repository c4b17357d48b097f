"""Published classifiers and rerankers, from `LLM` and in a batch."""

import contextlib
import io

import numpy as np
import pytest
import torch
import vllm
from sentence_transformers import CrossEncoder

from podline.cluster.batch.command import answer_lines
from podline.cluster.batch.files import FileOutput
from podline.cluster.batch.ledger import Ledger
from podline.cluster.offline import LLM, PoolingParams
from support.clusters.offline import jsonl, request, rows_of
from support.embedders import probabilities

pytestmark = pytest.mark.slow
TEXTS = ["A wonderful film.", "It was dull, and far too long.", "The film is about Berlin."]
SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_model_len": 64, "max_num_batched_tokens": 64}


def test_a_classifier_gives_what_transformers_pipeline_does(compile_cache, tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with LLM(model, compile_cache=compile_cache, pipeline_parallel_size=2, **SMALL) as llm:
        results = llm.classify(TEXTS)
        raw = llm.classify(TEXTS, pooling_params=vllm.PoolingParams(use_activation=False, task="classify"))
        assert results[0].prompt_token_ids == llm.get_tokenizer()(TEXTS[0]).input_ids
        with pytest.raises(ValueError, match="Only a model with one label"):
            llm.score(TEXTS[0], TEXTS[1])
        with contextlib.closing(FileOutput(str(tmp_path / "out"))) as output:
            ledger = Ledger(io.BytesIO(jsonl([request("labels", "/classify", input=TEXTS)])), "in")
            answer_lines(ledger.remaining(), ledger, output, llm._client)
    expected = probabilities(model, TEXTS)
    np.testing.assert_allclose([each.outputs.probs for each in results], expected, atol=1e-4)
    logits = probabilities(model, TEXTS, function_to_apply="none")
    np.testing.assert_allclose([each.outputs.probs for each in raw], logits, atol=1e-3)
    assert [each.outputs.label for each in results[:2]] == ["POSITIVE", "NEGATIVE"]
    (row,) = rows_of((tmp_path / "out").read_bytes())
    np.testing.assert_allclose(
        [each["probs"] for each in row["response"]["body"]["data"]], expected, atol=1e-4
    )


def test_a_reranker_gives_what_a_cross_encoder_does(compile_cache):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    oracle, pairs = CrossEncoder(model, device="cpu"), list(zip(TEXTS, TEXTS[::-1], strict=True))
    with LLM(model, compile_cache=compile_cache, **SMALL) as llm:
        one_query = llm.score(TEXTS[0], TEXTS)
        several = llm.score(TEXTS, TEXTS[::-1], pooling_params=PoolingParams(use_activation=False))
    expected = oracle.predict([(TEXTS[0], text) for text in TEXTS])
    np.testing.assert_allclose([each.outputs.score for each in one_query], expected, atol=1e-3)
    expected = oracle.predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose([each.outputs.score for each in several], expected, atol=1e-3)
    assert several[0].prompt_token_ids == oracle.tokenizer(*pairs[0]).input_ids
