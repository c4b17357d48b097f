from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from podline.kernels.backend import Backend
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.models.audit import audit
from support.architectures import Question, save_architecture
from support.clusters.checks import assert_matches_transformers
from support.families import LONG_TAIL, TINY_FAMILIES
from support.models import config_of, random_prompt, reference_logits, save_tiny_model
from support.stages import LIMITS, Ring

THETA = {"rope_theta": 500.0}
STRETCHED = THETA | {"factor": 4.0, "original_max_position_embeddings": 32}
# Between them, they have every kind of layer.
QUICK = ("gpt-oss", "gemma4", "qwen3.5", "deepseek-v3.2", "glm-5.2", "lfm2", "llama4")
NEWEST = ("deepseek-v4", "kimi-linear", "kimi-k3", "nemotron-3", "minimax-m3", "mimo-v2")
FAMILIES = {
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases-sharded-files": {"attention_bias": True, "mlp_bias": True, "shard_size": "100KB"},
    "llama3-rope": {
        "rope_parameters": STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "linear-rope": {"rope_parameters": THETA | {"rope_type": "linear", "factor": 4.0}},
    "yarn-rope": {"rope_parameters": STRETCHED | {"rope_type": "yarn"}, "max_position_embeddings": 128},
    "mistral": {"family": "Mistral", "sliding_window": 20},
    "qwen2": {"family": "Qwen2"},
    "qwen3": {"family": "Qwen3", "head_dim": 32},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    assert_matches_transformers(folder, Ring(folder))


@pytest.mark.parametrize(
    "options",
    [
        {"backend": Backend.PLAIN},
        {"tp": 2, "dp": 2},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({"stages": 3}, {"tp": 2, "stages": 2}, {"tp": 4})
        ),
    ],
    ids=str,
)
def test_layouts_give_the_same_logits(tmp_path, options):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=True, attention_bias=True, intermediate_size=98)
    last_slot = 4 * options.get("dp", 1) - 1
    assert_matches_transformers(folder, Ring(folder, **options), slot=last_slot)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK + NEWEST)) for name in TINY_FAMILIES],
)
def test_experts_latents_and_windows_on_two_stages_with_tp(tmp_path, family):
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES[family])
    audit(Checkpoint(folder), config_of(folder))
    assert_matches_transformers(folder, Ring(folder, stages=2, tp=2), tolerance=5e-4)


@pytest.mark.parametrize("family", LONG_TAIL)
def test_the_long_tail(tmp_path, family):
    folder = save_tiny_model(tmp_path, **LONG_TAIL[family])
    audit(Checkpoint(folder), config_of(folder))
    Question(folder).assert_follows_transformers(folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", LONG_TAIL)
@pytest.mark.parametrize("options", [{"stages": 2, "tp": 2}, {"tp": 4, "backend": Backend.PLAIN}], ids=str)
def test_the_long_tail_in_other_layouts(tmp_path, family, options):
    folder = save_tiny_model(tmp_path, **LONG_TAIL[family])
    assert_matches_transformers(folder, Ring(folder, **options), tolerance=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["mistral3", "ministral3-wrapped", "llama4-wrapped", "kimi-k2.5", "minimax-m3-wrapped", "muse-glimmer"],
)
def test_the_text_of_a_model_whose_encoder_is_left_out(tmp_path, name):
    folder = save_architecture(tmp_path, name)
    audit(Checkpoint(folder), config_of(folder))
    assert_matches_transformers(folder, Ring(folder), tolerance=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY_FAMILIES)
@pytest.mark.parametrize("options", [{"tp": 4}, {"backend": Backend.PLAIN}], ids=str)
def test_experts_latents_and_windows_in_other_layouts(tmp_path, family, options):
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES[family])
    assert_matches_transformers(folder, Ring(folder, **options), tolerance=5e-4)


@pytest.mark.slow
def test_experts_spread_over_ranks_and_shards(tmp_path):
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES["deepseek-v3"])
    ring = Ring(folder, tp=2, dp=2, expert_parallel=True)
    assert_matches_transformers(folder, ring, tolerance=5e-4, slot=5)
    experts = 2 * 8 * 3 * 64 * 32 * 4  # layers, experts, matrices, their sizes, float32
    saved = Ring(folder, tp=2, dp=2).stages[0].resident_bytes - ring.stages[0].resident_bytes
    assert saved == experts // 2 - experts // 4


@pytest.mark.parametrize(
    ("family", "tp", "dp", "crowded"),
    [
        ("deepseek-v3", 1, 4, True),
        ("qwen3-moe", 4, 1, False),
        pytest.param("deepseek-v3", 4, 1, False, marks=pytest.mark.slow),
        pytest.param("gemma4-moe", 2, 2, False, marks=pytest.mark.slow),
        *(pytest.param(name, 2, 2, False, marks=pytest.mark.slow) for name in NEWEST),
        pytest.param("kimi-k3", 4, 1, False, marks=pytest.mark.slow),
        pytest.param("llama4", 2, 2, False, marks=pytest.mark.slow),
        pytest.param("gpt-oss", 2, 2, False, marks=pytest.mark.slow),
    ],
)
def test_experts_on_four_devices(tmp_path, family, tp, dp, crowded):
    """If crowded, every token picks the two experts of one device."""
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES[family])
    if crowded:
        tensors = load_file(folder / "model.safetensors")
        biases = [name for name in tensors if name.endswith("e_score_correction_bias")]
        save_file(
            tensors | dict.fromkeys(biases, 100 * np.float32(np.arange(8) // 2 == 1)),
            folder / "model.safetensors",
        )
        assert biases
    assert_matches_transformers(folder, Ring(folder, tp=tp, dp=dp, expert_parallel=True), tolerance=5e-4)


def test_a_device_makes_room_for_a_crowd_in_one_layer_and_not_in_the_next(tmp_path):
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES["deepseek-v3"] | experts)
    tensors = load_file(folder / "model.safetensors")
    crowded = min(name for name in tensors if name.endswith("e_score_correction_bias"))
    save_file(tensors | {crowded: 100 * np.float32(np.arange(16) // 4 == 1)}, folder / "model.safetensors")
    ring, prompt = Ring(folder, tp=4, expert_parallel=True), random_prompt(0, 64)
    _, logits = ring.generate(prompt, 1, chunk=64)
    np.testing.assert_allclose(logits, reference_logits(folder, prompt)[-1:], atol=5e-4)
    assert "conditional(" in ring.stages[0].programs.compiled["layers", 64].as_text()


def test_a_step_that_three_shards_cannot_divide(tmp_path):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    folder = save_tiny_model(tmp_path, **sizes)
    assert_matches_transformers(folder, Ring(folder, stages=2, tp=3))


def test_bfloat16_is_close(tiny_model):
    assert_matches_transformers(tiny_model, Ring(tiny_model, dtype="bfloat16"), tolerance=0.2)


def test_longrope_uses_its_long_factors_only_for_a_length_that_was_asked_for(tmp_path):
    folder = save_tiny_model(tmp_path, **LONG_TAIL["phi3"] | {"original_max_position_embeddings": 32})
    model = config_of(folder)
    assert (model.context_length, model.longest_context) == (32, 512)
    assert model.limited_to(32).attentions[0].rope == model.attentions[0].rope
    assert_matches_transformers(folder, Ring(folder, model=model.limited_to(128), tp=4), tolerance=5e-4)


@pytest.mark.slow
def test_the_published_weights_of_distilgpt2_on_two_stages():
    folder = Path(
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    )
    model = config_of(folder)
    audit(Checkpoint(folder), model)
    ring = Ring(folder, stages=2, limits=replace(LIMITS, max_logprobs=model.vocab_size))
    assert_matches_transformers(folder, ring, tolerance=1e-3)
