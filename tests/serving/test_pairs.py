"""Servers with all features at once, against transformers and PEFT, which round as those servers do."""

import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from podline.cluster.training import update_weights
from support.adapters import adapt
from support.clusters.client import DEFAULTS, eventually, together
from support.clusters.pages import empty_the_devices, settle
from support.embedders import unit
from support.families import TINY_FAMILIES
from support.four_bits import round_to_int4
from support.heads.mtp import DenseMtp
from support.images import Shown, messages, picture, save_tiny_image_model
from support.models import load_reference, save_tiny_model
from support.rounding import ACTIVATION_TIES, PAGE_TIES, with_8_bit_matmuls, with_int8_pages

DRAFTERS = {
    "N-gram": {"method": "ngram", "prompt_lookup_min": 1},
    "Eagle3": {"method": "eagle3"},
    "MTP": {"method": "mtp"},
}
WIDTHS = {
    "W4": {"quantization": "int4"},
    "W8A8": {"quantization": "int8", "quantize_activations": True},
}
MEDIAN_ERRORS = {"W4": 1e-3, "W8A8": 0.03}
# They magnify a number that was rounded the other way: by scores that aren't scaled, or by another pick.
TOUCHY = {"Gemma4", "deepseek-v3.2", "glm-5"}
SERVERS = [
    ("Qwen3_5", "MTP", "W4"),
    ("Idefics3", "Eagle3", "W4"),
    ("Qwen2_5_VL", "N-gram", "W4"),
    ("Qwen3VLMoe", "Eagle3", "W4"),
    ("Gemma4", "N-gram", "W4"),
    ("Qwen3_5Moe", "N-gram", "W4"),
    ("Qwen3_5Moe", "Eagle3", "W4"),
    ("deepseek-v3.2", "MTP", "W4"),
    ("deepseek-v3.2", "Eagle3", "W4"),
    ("glm-5", "N-gram", "W4"),
    ("Qwen3_5", "MTP", "W8A8"),
    ("Idefics3", "Eagle3", "W8A8"),
    ("glm-5", "N-gram", "W8A8"),
]
POOLERS = [("Qwen3_5", "Pooling", "W4"), ("glm-5", "Pooling", "W8A8")]
PATTERN = "[abc]{24}[0-9]{3}"
# The template opens every answer with the first. The grammar holds from there on, and allows the second.
MARKERS, BUDGET = {"reasoning_start_str": "assistant:", "reasoning_end_str": "cbcbc"}, 5
# These take only text. Their indexers pick 64 of some 70 to 100 positions. The oracle doesn't round the
# inputs of experts, so the one that runs with 8-bit activations has none.
SPARSE = {"deepseek-v3.2": {"index_topk": 64}, "glm-5": {"index_topk": 64, "first_k_dense_replace": 99}}


class Told:
    """Like `Shown`, for a model that takes only text."""

    def __init__(self, model, text):
        self.model, self.messages = model, messages(text)
        self.prompt = AutoTokenizer.from_pretrained(model)(f"user: {text}\nassistant: ").input_ids

    def logits(self, output, model):
        return model(torch.tensor([[*self.prompt, *output]])).logits[0].numpy()

    logprobs, assert_greedy = Shown.logprobs, Shown.assert_greedy


def save_model(folder, family, head):
    if family not in SPARSE:
        save_tiny_image_model(folder, family)
    else:
        save_tiny_model(folder, with_tokenizer=True, **TINY_FAMILIES[family] | SPARSE[family])
    if head == "MTP":
        DenseMtp(folder).add_to(folder)
    return round_to_int4(folder)


def load_oracle(model, width):
    oracle = with_int8_pages(load_reference(model))
    return with_8_bit_matmuls(oracle, tp=2) if width == "W8A8" else oracle


def settings_for(head, width, stored, collector):
    """`head` is a drafter, or pooling."""
    settings = {
        "model": f"{stored}/model",
        "pipeline_parallel_size": 2,
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
        "enable_lora": True,
        "max_lora_rank": 8,
        "lora_modules": [f"tuned={stored}/adapter"],
        "kv_cache_dtype": "int8",
        "kv_offloading_size": 0.1,
        "kv_offloading_dir": f"{stored}/pages",
        "admin_key": "admin",
        "probe_interval": 2,
        "otlp_traces_endpoint": collector.endpoint,
        **WIDTHS[width],
    }
    if head == "Pooling":
        return settings | {"runner": "pooling"}
    own_weights = {"model": f"{stored}/eagle"} if head == "Eagle3" else {}
    return settings | {
        # Each shard rounds its own activations, and the oracle can't know which pool computed a token.
        "prefill": "pp=1,tp=2" if width == "W8A8" else "pp=1,tp=1",
        "decode": "replicas=1",
        "prefill_threshold": 8,
        "reasoning_config": MARKERS,
        "speculative_config": DRAFTERS[head] | own_weights | {"num_speculative_tokens": 2},
    }


def prompts_for(model, family, count):
    story = "tells of a crowd that goes on and on, until no one knows where it began"
    return [
        Shown(model, f"Picture {seed}", picture(seed), "shows")
        if family not in SPARSE
        else Told(model, f"Story {seed} {story}")
        for seed in range(count)
    ]


@pytest.fixture
def model(tmp_path, family, head):
    return save_model(tmp_path / "model", family, head)


@pytest.fixture
def plain(model, width):
    return load_oracle(model, width)


@pytest.fixture
def adapted(model, tmp_path, family, head, width):
    # In the sparse families PEFT takes down_proj for the experts'.
    matrices = "(q|v|down)_proj|in_proj_(qkv|a)" if family not in SPARSE else "(q_b|o)_proj"
    targets = rf"model\.(language_model\.|text_model\.)?layers.*\.({matrices})"
    targets += "" if head == "Pooling" else "|lm_head"
    return adapt(load_oracle(model, width), tmp_path / "adapter", target_modules=targets)


@pytest.fixture
def cluster(start_cluster, object_store, collector, request, model, adapted, tmp_path, family, head, width):
    folders = {"model": model, "adapter": tmp_path / "adapter"}
    if head == "Eagle3":
        folders["eagle"] = request.getfixturevalue("tiny_eagle")
    for name, folder in folders.items():
        object_store.upload(folder, f"bucket/{tmp_path.name}/{name}")
    settings = settings_for(head, width, f"gs://bucket/{tmp_path.name}", collector)
    if family == "Gemma4":  # A step must hold a whole image, and a sequence has pages in two groups.
        settings |= {"max_num_batched_tokens": 96, "num_gpu_blocks_override": 80}
    if head != "Pooling" and ("Moe" in family or family == "deepseek-v3.2"):
        settings |= {"enable_return_routed_experts": True}
    if family == "deepseek-v3.2":  # vLLM would write its chats in DeepSeek's own way.
        settings |= {"tokenizer_mode": "hf"}
    with start_cluster(download_dir=str(tmp_path), **settings) as cluster:
        eventually(lambda: all(replica["adapters"] for replica in cluster.replicas()))
        yield cluster


def again_from_the_tiers_and_through_a_pause(cluster, collector, model, asks, has_begun):
    """With nothing cached on the devices. `has_begun` says of a request whether it is time for the pause.

    Then the server sleeps, and gets some of its own tensors as an update.
    """
    same_again = {
        name: each for name, each in load_file(model / "model.safetensors").items() if ".1." in name
    }
    settle(cluster)
    for name in cluster.supervisors:
        empty_the_devices(cluster, name)
    dispatcher, spans = cluster.model.dispatcher, len(collector.spans)
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(together, asks)
        eventually(lambda: any(map(has_begun, list(dispatcher.requests.values()))))
        assert cluster.admin.post("/pause?mode=keep&clear_cache=false").ok
        assert cluster.admin.post("/resume").ok
    assert cluster.admin.post("/sleep?level=2").ok
    update_weights(cluster.url, same_again, admin_key="admin")
    assert cluster.admin.post("/wake_up").ok
    cluster.assert_clean()
    assert cluster.metric("podline:kv_tier_hit_tokens_total") >= 32 * len(asks) // 2
    assert cluster.metric("podline:kv_load_failures_total") == 0
    eventually(lambda: "pause" in {span.name for span in collector.spans[spans:]})
    return answers.result()


def as_a_batch(cluster, route, bodies, ask_live):
    """With nothing cached, and with live requests that take the lines' places."""
    lines = (
        {"custom_id": str(n), "url": route, "body": b | {"cache_salt": "batch"}} for n, b in enumerate(bodies)
    )
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused") as client:
        file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        name = client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h").id
        eventually(lambda: cluster.model.dispatcher.batch_shares.accounts)
        ask_live()
        output = eventually(lambda: client.batches.retrieve(name).output_file_id)
        return [json.loads(row)["response"]["body"] for row in client.files.content(output).iter_lines()]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "head", "width"),
    [pytest.param(*each, marks=[pytest.mark.slow] * (place > 0)) for place, each in enumerate(SERVERS)],
)
def test_all_features_at_once(cluster, collector, model, plain, adapted, family, width):
    """Each request has an image if it can. They take a grammar, scores and the adapter in every mix.

    Every other mix has a thinking budget too, which so runs with and without each of the three.
    """
    extras = {"structured_outputs": {"regex": PATTERN}, "prompt_logprobs": 1, "model": "tuned"}
    mixes = [dict(mix) for count in range(4) for mix in combinations(extras.items(), count)]
    for mix in mixes[1::2]:
        mix["thinking_token_budget"] = BUDGET
    asked = prompts_for(model, family, len(mixes))
    tokenizer, ending = AutoTokenizer.from_pretrained(model), MARKERS["reasoning_end_str"]
    left = BUDGET - (family in SPARSE)  # Their template has a space after the marker.

    def body_of(shown, mix):
        options = {"max_tokens": 30, "logprobs": True, "ignore_eos": "structured_outputs" not in mix}
        return DEFAULTS | options | mix | {"messages": shown.messages}

    def ask(shown, mix):
        response = cluster.post("/v1/chat/completions", **body_of(shown, mix))
        assert response.ok, response.text
        return response.json()

    answers = together(asks := [functools.partial(ask, *each) for each in zip(asked, mixes, strict=True)])
    cluster.assert_clean()
    # A prompt that is scored is computed where it is answered.
    assert cluster.metric("podline:kv_transfers_total") == len(mixes) // 2
    assert cluster.metric("podline:kv_transfer_fallbacks_total") == 0
    assert cluster.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    answers += again_from_the_tiers_and_through_a_pause(
        cluster, collector, model, asks, lambda each: each.output
    )
    answers += as_a_batch(cluster, "/v1/chat/completions", map(body_of, asked, mixes), asks[0])

    tolerance, errors = ACTIVATION_TIES if width == "W8A8" else 0.15 if family in TOUCHY else PAGE_TIES, []
    for shown, mix, answer in zip(3 * asked, 3 * mixes, answers, strict=True):
        (choice,), oracles = answer["choices"], (adapted, plain) if "model" in mix else (plain, adapted)
        sequence = shown.prompt + choice["token_ids"]
        expected, other = (
            shown.logprobs(choice["token_ids"][:-1], each)[range(len(sequence) - 1), sequence[1:]]
            for each in oracles
        )
        got = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        if "prompt_logprobs" in mix:
            rows = zip(answer["prompt_logprobs"][1:], shown.prompt[1:], strict=True)
            got = [row[str(token)]["logprob"] for row, token in rows] + got
        errors.append(np.abs(got - expected[-len(got) :]))
        assert errors[-1].max() < tolerance
        assert np.abs(got - other[-len(got) :]).max() > 2 * ACTIVATION_TIES, "the adapter makes a difference"
        forced = slice(0)
        if "thinking_token_budget" in mix:
            forced = slice(left, left + len(tokenizer.encode(ending)))
            assert ending in tokenizer.decode(choice["token_ids"][: forced.stop])
        if "structured_outputs" in mix:
            assert re.fullmatch(PATTERN, choice["message"]["content"])
        else:
            shown.assert_greedy(choice["token_ids"], 2 * tolerance, oracles[0], forced)
    assert np.median(np.concatenate(errors)) < MEDIAN_ERRORS[width]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("family", "head", "width"), POOLERS)
def test_all_features_of_an_embedder_at_once(cluster, collector, model, plain, adapted, family, width):
    asked = list(zip(prompts_for(model, family, 16), 8 * [None, "tuned"], strict=True))

    def body_of(shown, name):
        return {"model": name, "messages": shown.messages, "add_generation_prompt": True}

    def ask(shown, name):
        response = cluster.post("/v1/embeddings", **body_of(shown, name))
        assert response.ok, response.text
        return response.json()["data"][0]["embedding"]

    def expected(shown, reference):
        seen = []
        with reference.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: seen.extend(inputs)
        ):
            shown.logits((), reference)
        return unit(seen[0][0, -1].numpy())

    vectors = together(asks := [functools.partial(ask, *each) for each in asked])
    vectors += again_from_the_tiers_and_through_a_pause(
        cluster, collector, model, asks, lambda each: each.replica
    )
    batched = as_a_batch(cluster, "/v1/embeddings", [body_of(*each) for each in asked], asks[0])
    vectors += [each["data"][0]["embedding"] for each in batched]
    for (shown, name), vector in zip(3 * asked, vectors, strict=True):
        references = (adapted, plain) if name else (plain, adapted)
        right, wrong = (np.linalg.norm(vector - expected(shown, each)) for each in references)
        assert right < (0.08 if width == "W8A8" else 0.005) and wrong > 4 * right
