"""Each key inside a JSON flag is honoured or refused by name. One that an upgrade adds fails here."""

import dataclasses
import json
import shutil
from collections import Counter

import pytest
from transformers import GenerationConfig
from vllm.config import PoolerConfig, ReasoningConfig, SpeculativeConfig, StructuredOutputsConfig
from vllm.entrypoints.openai.models.protocol import LoRAModulePath

from podline.cluster.config.parsing import FIELDS, parse_config, takes_json
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import LoraModule
from podline.runner.errors import SetupError
from podline.workers.config import generation
from podline.workers.config.generation import GenerationDefaults
from podline.workers.config.options import ReasoningMarkers, StructuredOutputs
from podline.workers.config.speculation import Speculation
from podline.workers.engine.config import vllm_settings

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
# By flag: vLLM's class for it, the keys that are honoured, those that are refused, and what else it needs.
SCHEMAS = {
    "structured_outputs_config": (
        StructuredOutputsConfig,
        [*StructuredOutputs.model_fields, "reasoning_parser", "reasoning_parser_plugin"],
        "",
        {},
    ),
    "reasoning_config": (ReasoningConfig, list(ReasoningMarkers.model_fields), "reasoning_parser", {}),
    "pooler_config": (
        PoolerConfig,
        ["pooling_type", "seq_pooling_type", "use_activation"],
        """task tok_pooling_type enable_flash_late_interaction dimensions enable_chunked_processing
        max_embed_len logit_mean logit_sigma step_tag_id returned_token_ids""",
        {"runner": "pooling"},
    ),
    "speculative_config": (
        SpeculativeConfig,
        list(Speculation.model_fields),
        """enforce_eager subfolder draft_tensor_parallel_size draft_decode_context_parallel_size
        draft_enable_eplb tensor_parallel_size quantization moe_backend attention_backend kv_cache_dtype
        max_model_len code_revision index_share_for_mtp_iteration draft_lm_head_quantization
        use_local_argmax_reduction parallel_drafting target_model_config target_parallel_config
        num_speculative_tokens_per_batch_size draft_model_config draft_parallel_config
        suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens
        suffix_decoding_max_spec_factor suffix_decoding_min_token_prob draft_load_config
        rejection_sample_method synthetic_acceptance_rates synthetic_acceptance_length
        enable_adaptive_verification prefill_context_kv_only draft_sample_method dspark_draft_topk
        xpress_topc speculator_options fly_window_size fly_entropy_threshold fly_entropy_top_k""",
        {"speculative_config": NGRAM},
    ),
}
# Their keys come from the model, its template or transformers, and not from a class of vLLM's.
CHECKED_APART = {
    "default_chat_template_kwargs",
    "hf_overrides",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "override_generation_config",
    "reasoning_effort_map",
}


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def spec_of(model, **settings):
    return Pools.of(parse_config({"model": str(model)} | settings)).generating


def save(folder, **keys):
    (folder / "generation_config.json").write_text(json.dumps(keys))


def test_every_flag_that_takes_json_is_classed():
    assert set(filter(takes_json, FIELDS)) == SCHEMAS.keys() | CHECKED_APART
    assert {each.name for each in dataclasses.fields(LoRAModulePath)} == set(LoraModule.model_fields)


@pytest.mark.parametrize("flag", SCHEMAS)
def test_every_key_of_vllms_is_honoured_or_refused(tiny_model, flag):
    theirs, honoured, refused, needs = SCHEMAS[flag]
    assert Counter(each.name for each in dataclasses.fields(theirs) if each.init) == Counter(
        honoured + refused.split()
    )
    for key in (*refused.split(), "misspelt"):
        with pytest.raises(SetupError, match=f"--{flag.replace('_', '-')}.*{key}"):
            spec_of(tiny_model, **needs | {flag: needs.get(flag, {}) | {key: 1}})


def test_every_key_of_a_generation_config_is_in_one_class():
    vllms = ["presence_penalty", "frequency_penalty", "skip_special_tokens"]
    classes = (
        GenerationDefaults.model_fields,
        generation.WITHOUT_EFFECT,
        generation.DECIDED_ELSEWHERE,
        generation.REFUSED,
    )
    assert Counter(key for keys in classes for key in keys) == Counter(
        [*vars(GenerationConfig()), *vllms, "_commit_hash"]
    )


@pytest.mark.parametrize(
    ("flag", "keys", "named"),
    [
        ("override_generation_config", {"temprature": 0}, "temprature"),
        ("override_generation_config", {"temperature": "hot"}, "temperature"),
        ("override_generation_config", {"max_length": 9}, "max_length"),
        ("override_generation_config", {"num_beams": 4}, "num_beams"),
        ("override_generation_config", {"forced_eos_token_id": 0}, "forced_eos_token_id"),
        ("override_generation_config", {"eos_token_id": [1, 330]}, "eos_token_id"),
        ("override_generation_config", {"suppress_tokens": [330]}, "suppress_tokens"),
        ("override_generation_config", {"do_sample": False, "temperature": 1}, "do_sample"),
        ("limit_mm_per_prompt", {"imgae": 0}, "imgae"),
        ("reasoning_effort_map", {"hihg": "max"}, "hihg"),
        ("generation_config", "/no/such/folder", "/no/such/folder"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(tiny_model, flag, keys, named):
    with pytest.raises(SetupError, match=f"--{flag.replace('_', '-')}.*{named}"):
        vllm_settings(spec_of(tiny_model, **{flag: keys}))


def test_a_models_own_key_is_refused_until_it_is_overridden(model):
    save(model, no_repeat_ngram_size=3, num_beams=1, max_length=20, chat_format="own")
    with pytest.raises(SetupError, match=r"In generation_config\.json, no_repeat_ngram_size is 3"):
        spec_of(model)
    assert (
        spec_of(model, override_generation_config={"no_repeat_ngram_size": None}).generation
        == GenerationDefaults()
    )
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 2],}')
    with pytest.raises(SetupError, match=r"generation_config\.json is damaged"):
        spec_of(model)


def test_where_the_defaults_come_from(model, tmp_path):
    def given(**settings):
        return spec_of(model, **settings).generation.model_dump(exclude_defaults=True)

    save(model, eos_token_id=5, do_sample=False)
    save(tmp_path, top_k=3)
    assert given() == {"eos_token_id": [5], "do_sample": False}
    assert given(override_generation_config={"temperature": 0.5}) == {"eos_token_id": [5], "temperature": 0.5}
    assert given(generation_config=str(tmp_path)) == {"eos_token_id": [5], "top_k": 3}
    assert given(generation_config="vllm", hf_overrides={"eos_token_id": 6}) == {"eos_token_id": [6]}
    (model / "generation_config.json").unlink()
    assert given() == {"eos_token_id": [0]}


def test_the_reasoning_parser_is_one_setting_under_two_names():
    keys = {"model": "m", "structured_outputs_config": {"reasoning_parser": "qwen3", "backend": "xgrammar"}}
    config = parse_config(keys)
    assert (config.reasoning_parser, config.structured_outputs_config) == ("qwen3", {"backend": "xgrammar"})
    with pytest.raises(SetupError, match="differs from --reasoning-parser"):
        parse_config(keys | {"reasoning_parser": "deepseek_r1"})
