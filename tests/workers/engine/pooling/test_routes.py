"""/classify and /pooling, in a front end whose every result is 1 and the length of the input."""

import pytest
from sentence_transformers import CrossEncoder

from support.embedders import save_pooling_model
from support.front_end import front_end_of
from support.models import EOS, configure

TEXTS = ["Who sat?", "A cat sat on the mat."]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("classifier"), {0: "short", 1: "long"}
    save_pooling_model(folder, "ModernBertForSequenceClassification", id2label=labels)
    with front_end_of(folder) as front_end:
        yield front_end


def test_each_text_gets_the_name_of_its_best_label(classifier):
    ids = classifier.tokenizer(TEXTS).input_ids
    answer = classifier.post("/classify", {"input": TEXTS, "return_token_ids": True})
    assert [work.prompt.tolist() for work in answer.works] == ids
    assert answer.json["data"] == [
        {"index": place, "label": "long", "probs": [1, len(own)], "num_classes": 2, "prompt_token_ids": own}
        for place, own in enumerate(ids)
    ]
    assert classifier.post("/classify", {"input": [5]}).json["data"][0]["label"] == "short"
    pooled = classifier.post("/pooling", {"input": TEXTS, "task": "classify"}).json["data"]
    assert [each["data"] for each in pooled] == [[1, len(own)] for own in ids]


@pytest.mark.parametrize("path", ["/classify", "/pooling"])
def test_a_cut_text_keeps_the_tokens_around_it(classifier, path):
    (work,) = classifier.post(path, {"input": TEXTS[1], "truncate_prompt_tokens": 5}).works
    assert work.prompt.tolist() == classifier.tokenizer(TEXTS[1], truncation=True, max_length=5).input_ids


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/score", {"text_1": "a", "text_2": "b"}, 404, "Only a model with one label"),
        ("/v1/embeddings", {"input": "a"}, 404, "It classifies"),
        ("/pooling", {"input": "a", "task": "embed"}, 400, "Unsupported task: 'embed'"),
        ("/pooling", {"input": "a", "task": "token_classify"}, 400, "token_classify"),
        ("/pooling", {"input": "a", "dimensions": 1}, 400, "dimensions"),
        ("/classify", {"input": "a", "encoding_format": "base64"}, 400, "encoding_format"),
        ("/classify", {"input": "word " * 99}, 400, "maximum context length is 66"),
        ("/classify", {"input": []}, 400, "at least one"),
        ("/classify", {"input": [[9999]]}, 400, "vocabulary"),
        ("/classify", {"messages": [{"role": "user", "content": "a"}]}, 400, "chat template"),
    ],
)
def test_bad_requests_are_refused(classifier, path, body, status, message):
    answer = classifier.post(path, body)
    assert answer.status == status and message in answer.text, answer.text


def test_a_rerankers_text_has_no_prompt_and_no_padding_at_its_end(tmp_path):
    base = save_pooling_model(
        tmp_path / "base", "Qwen3ForSequenceClassification", num_labels=1, pad_token_id=EOS
    )
    configure(base, "tokenizer_config.json", pad_token="<|end|>")
    CrossEncoder(str(base), prompts={"judge": "Judge."}, default_prompt_name="judge").save(
        str(tmp_path / "saved")
    )
    with front_end_of(tmp_path / "saved") as reranker:
        ids = reranker.tokenizer(TEXTS[0]).input_ids
        for given in (f"{TEXTS[0]}<|end|>", [*ids, EOS, EOS]):
            assert reranker.post("/classify", {"input": given}).works[0].prompt.tolist() == ids


@pytest.mark.parametrize("family", ["DistilBert", pytest.param("MPNet", marks=pytest.mark.slow)])
def test_a_model_without_token_types_is_sent_none(tmp_path, family):
    with front_end_of(
        save_pooling_model(tmp_path, f"{family}ForSequenceClassification", num_labels=1)
    ) as reranker:
        (work,) = reranker.post("/v1/score", {"text_1": TEXTS[0], "text_2": TEXTS[1]}).works
        assert work.prompt.tolist() == reranker.tokenizer(*TEXTS).input_ids
