"""Every feature with every other. The table in docs/features.md is made from what is run here."""

import copy
import functools
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from support.adapters import adapt
from support.clusters.client import DEFAULTS, eventually, together
from support.four_bits import round_to_int4
from support.images import Shown, picture, reference_model, save_tiny_image_model

FEATURES = (
    "Stages",
    "tp",
    "dp",
    "Prefill/decode",
    "N-gram",
    "Eagle3",
    "Grammar",
    "Prompt logprobs",
    "LoRA",
    "Images",
    "8-bit KV",
    "4-bit weights",
    "Object store",
)
SERVERS = {
    "Qwen2_5_VL": [feature for feature in FEATURES if feature != "Eagle3"],
    "Idefics3": [feature for feature in FEATURES if feature != "N-gram"],
}
SERVERS["Qwen3VLMoe"] = SERVERS["Idefics3"]
# Its scores aren't scaled, and with random weights they would magnify the pages' rounding.
SERVERS["Gemma4"] = [feature for feature in SERVERS["Qwen2_5_VL"] if feature != "8-bit KV"]
PAGE = Path(__file__).parents[2] / "docs/features.md"
PATTERN = "[abc]{24}[0-9]{3}"
ROUNDING = 0.15  # of logprobs, with int8 pages


def table():
    together_in_a_server = {frozenset(pair) for each in SERVERS.values() for pair in combinations(each, 2)}
    lines = [["", *FEATURES[:-1]], ["---"] * len(FEATURES)]
    for count, row in enumerate(FEATURES[1:], 1):
        marks = ["yes" if {row, other} in together_in_a_server else "**no**" for other in FEATURES[:count]]
        lines.append([row, *marks, *[""] * (len(FEATURES) - 1 - count)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_docs_have_the_table_and_only_the_drafters_exclude_each_other():
    assert table().count("**no**") == 1
    assert table() in PAGE.read_text(), f"docs/features.md should have this table:\n{table()}"


def settings_for(features, adapter, eagle):
    drafter = (
        {"method": "ngram", "prompt_lookup_min": 1}
        if "N-gram" in features
        else {"method": "eagle3", "model": str(eagle)}
    )
    settings = {
        "Stages": {"pipeline_parallel_size": 2},
        "tp": {"tensor_parallel_size": 2},
        "dp": {"data_parallel_size": 2},
        "Prefill/decode": {"prefill": "pp=1,tp=1", "decode": "replicas=1", "prefill_threshold": 8},
        "LoRA": {"enable_lora": True, "max_lora_rank": 8, "lora_modules": [f"tuned={adapter}"]},
        "8-bit KV": {"kv_cache_dtype": "int8"},
        "4-bit weights": {"quantization": "int4"},
    }
    chosen = [settings[feature] for feature in features if feature in settings]
    return functools.reduce(
        dict.__or__, chosen, {"speculative_config": drafter | {"num_speculative_tokens": 2}}
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (place > 1)) for place, name in enumerate(SERVERS)],
)
def test_all_features_at_once(start_cluster, object_store, tiny_eagle, tmp_path, family):
    """Each request has an image, and they take a grammar, prompt logprobs and the adapter in every mix."""
    model = round_to_int4(save_tiny_image_model(tmp_path / "model", family))
    targets = r".*(language|text)_model.*\.(q_proj|v_proj|down_proj)|lm_head"
    adapted = adapt(copy.deepcopy(reference_model(str(model))), tmp_path / "adapter", target_modules=targets)
    extras = {"structured_outputs": {"regex": PATTERN}, "prompt_logprobs": 1, "model": "tuned"}
    mixes = [dict(mix) for count in range(4) for mix in combinations(extras.items(), count)]
    asked = [Shown(model, f"Picture {seed}", picture(seed), "shows") for seed in range(len(mixes))]

    for name, folder in {"model": model, "adapter": tmp_path / "adapter", "eagle": tiny_eagle}.items():
        object_store.upload(folder, f"bucket/{family}/{name}")
    stored = f"gs://bucket/{family}"
    settings = settings_for(SERVERS[family], f"{stored}/adapter", f"{stored}/eagle")
    if family == "Gemma4":  # A step must hold a whole image, and a sequence has pages in two groups.
        settings |= {"max_num_batched_tokens": 96, "num_gpu_blocks_override": 80}

    with start_cluster(model=f"{stored}/model", download_dir=str(tmp_path), **settings) as cluster:
        eventually(lambda: all(replica["adapters"] for replica in cluster.replicas()))

        def ask(shown, mix):
            options = DEFAULTS | {
                "max_tokens": 30,
                "logprobs": True,
                "ignore_eos": "structured_outputs" not in mix,
            }
            response = cluster.post("/v1/chat/completions", messages=shown.messages, **options | mix)
            assert response.ok, response.text
            return response.json()

        answers = together([functools.partial(ask, *each) for each in zip(asked, mixes, strict=True)])
        cluster.assert_clean()
        # A prompt that is scored is computed where it is answered.
        assert cluster.metric("podline:kv_transfers_total") == len(mixes) // 2
        assert cluster.metric("podline:kv_transfer_fallbacks_total") == 0
        assert cluster.metric("vllm:spec_decode_num_draft_tokens_total") > 0

    for shown, mix, answer in zip(asked, mixes, answers, strict=True):
        (choice,), reference = answer["choices"], adapted if "model" in mix else None
        sequence = shown.prompt + choice["token_ids"]
        expected, other = (
            shown.logprobs(choice["token_ids"][:-1], each)[range(len(sequence) - 1), sequence[1:]]
            for each in (reference, None if reference else adapted)
        )
        got = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        if "prompt_logprobs" in mix:
            rows = zip(answer["prompt_logprobs"][1:], shown.prompt[1:], strict=True)
            got = [row[str(token)]["logprob"] for row, token in rows] + got
        np.testing.assert_allclose(got, expected[-len(got) :], atol=ROUNDING)
        assert np.abs(got - other[-len(got) :]).max() > 4 * ROUNDING, "the adapter makes a difference"
        if "structured_outputs" in mix:
            assert re.fullmatch(PATTERN, choice["message"]["content"])
        else:
            shown.assert_greedy(choice["token_ids"], 2 * ROUNDING, reference)
