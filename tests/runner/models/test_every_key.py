"""Each key of a config, changed or left out: the logits follow transformers, or start-up refuses it."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.models.audit import audit
from podline.runner.models.families import FAMILIES, family_of
from support.architectures import ARCHITECTURES, SWEPT, Question, save_architecture
from support.models import config_of

LEFT_OUT = object()
# For keys whose value doesn't suggest another. An upgrade of transformers that brings a new one fails here.
OTHER_VALUES = {
    "attn_logit_softcapping": [2.0],
    "activation_function": ["gelu", "relu"],
    "audio_config": [],
    "clip_qkv": [0.5],
    "full_attn_idxs": [[0]],
    "full_attn_layers": [],
    "kda_layers": [],
    "layers_block_type": [lambda kinds: kinds[::-1]],
    "mamba_hidden_act": ["relu"],
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "mlp_hidden_act": ["silu", "relu"],
    "mtp_layers_block_type": [],
    "scoring_func": ["sigmoid", "softmax", "relu"],
    "time_step_limit": [[0.0, 0.5]],
    "layer_rope_theta": [lambda thetas: thetas[::-1]],
    "mtp_layer_types": [],
    "mtp_mlp_layer_types": [],
    "long_factor": [lambda factors: factors[::-1], lambda factors: factors[1:]],
    "moe_layers": [[0]],
    "vision_feature_select_strategy": [],
    "n_inner": [32],
    "no_rope_layers": [lambda flags: [1 - flag for flag in flags]],
    "num_nextn_predict_layers": [0, 1, 2],
    "short_factor": [lambda factors: factors[::-1]],
    "summary_activation": [],
    "summary_type": [],
    "deepstack_visual_indexes": [[0, 1], [2, 1, 0]],
    "indexer_types": [lambda kinds: [kinds[0], *["shared"] * (len(kinds) - 1)]],
    "mlp_layer_types": [lambda kinds: kinds[::-1]],
    "merge_kernel_size": [],
    "projector_hidden_act": [],
    "dtype": ["bfloat16"],
    "final_logit_softcapping": [2.0],
    "fullatt_block_indexes": [[0]],
    "head_dim": [8],
    "hidden_act": ["gelu_pytorch_tanh", "relu"],
    "hidden_activation": ["silu", "relu"],
    "layer_types": [lambda kinds: kinds[::-1], lambda kinds: ["full_attention"] * len(kinds)],
    "mlp_only_layers": [[]],
    "moe_intermediate_size": [16],
    "mrope_section": [[4, 2, 2], [2, 3, 3]],
    "num_experts": [2],
    "pad_token_id": [3],
    "q_lora_rank": [16],
    "rope_type": ["linear", "dynamic", "default"],
    "sliding_window": [7, None],
    "top_k_experts": [2],
    "topk_method": ["greedy"],
    "type": [],
    "use_bidirectional_attention": [True, "all", "vision"],
    "vision_config": [],
    **{key: [] for key in ("architectures", "model_type", "transformers_version", "_name_or_path")},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# Keys that some family has, and old spellings, for the configs that lack them.
FOREIGN = [
    ("attention_bias", True),
    ("attention_chunk_size", 8),
    ("final_logit_softcapping", 2.0),
    ("hidden_activation", "relu"),
    ("is_causal", False),
    ("layer_types", ["sliding_attention", "full_attention", "sliding_attention"]),
    ("mlp_bias", True),
    ("original_max_position_embeddings", 16),
    ("partial_rotary_factor", 0.5),
    ("rope_interleave", False),
    ("rope_scaling", YARN),
    ("rope_scaling", {"type": "linear", "factor": 2.0}),
    ("rope_theta", 50.0),
    ("sliding_window", 7),
    ("tie_word_embeddings", True),
]


def other_values(key, value):
    if key in OTHER_VALUES:
        return [other(value) if callable(other) else other for other in OTHER_VALUES[key]]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 1 else value + 1]
    assert isinstance(value, float), f"Which other value could {key} have, beside {value!r}?"
    return [0.1 if value < 1e-3 else value / 3]


def changes(section, path=()):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from changes(value, (*path, key))
        else:
            yield from (((*path, key), other) for other in other_values(key, value) if other != value)
            if key not in ("architectures", "model_type"):
                yield (*path, key), LEFT_OUT
    if "vocab_size" in section:
        yield from (((*path, key), value) for key, value in FOREIGN if key not in section)


def changed(config, path, value):
    section = config = copy.deepcopy(config)
    for key in path[:-1]:
        section = section[key]
    if value is LEFT_OUT:
        del section[path[-1]]
    else:
        section[path[-1]] = value
    return config


def arithmetic_of(folder):
    return replace(config_of(folder), context_length=0, longest_context=0)


def try_every_key(name, root, run_those_we_read):
    original = save_architecture(root / "original", name)
    question, model, folder = (
        Question(original),
        arithmetic_of(original),
        shutil.copytree(original, root / "changed"),
    )
    config, before = json.loads((original / "config.json").read_text()), question.reference_logits(original)
    wrong, followed = [], 0
    for path, value in changes(config):
        (folder / "config.json").write_text(json.dumps(changed(config, path, value)))
        try:
            if is_read := arithmetic_of(folder) != model:
                audit(Checkpoint(folder), config_of(folder))
        except SetupError:
            continue
        if is_read and not run_those_we_read:
            followed += 1
            continue
        try:
            expected = question.reference_logits(folder)
        except Exception as error:
            print(f"transformers can't run {path} = {value}: {str(error)[:100]}")
            continue
        followed += is_read
        if not np.allclose(question.logits(folder) if is_read else before, expected, atol=1e-3):
            wrong.append((path, "left out" if value is LEFT_OUT else value))
    assert wrong == [] and followed


def test_every_architecture_is_tried(tmp_path):
    configs = (
        json.loads((save_architecture(tmp_path / name, name) / "config.json").read_text())
        for name in ARCHITECTURES
    )
    assert set(map(family_of, configs)) == set(FAMILIES.values())


@pytest.mark.parametrize("name", SWEPT)
def test_no_key_that_changes_the_logits_is_ignored(name, tmp_path):
    try_every_key(name, tmp_path, run_those_we_read=name == "llama")


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_key_that_is_read_gives_the_logits_of_transformers(name, tmp_path):
    try_every_key(name, tmp_path, run_those_we_read=True)
