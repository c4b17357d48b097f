"""LoRA adapters and new weights, in stages that may not compile any more."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from podline.runner.batching.plan import Admission, Sampling
from podline.runner.config import LoraConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.lora.adapter import WEIGHTS_FILE, AdapterConfig, read_adapter
from support.adapters import adapt, load, save_adapter
from support.clusters.checks import assert_matches_transformers
from support.families import LONG_TAIL, TINY_FAMILIES
from support.models import config_of, load_reference, random_prompt, save_tiny_model
from support.stages import Ring, dense

ADAPTERS = {
    1: {"r": 8, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"]},
    2: {"r": 3, "target_modules": ["k_proj", "o_proj", "up_proj", "embed_tokens"], "use_rslora": True},
    3: {
        "r": 2,
        "target_modules": "all-linear",
        "rank_pattern": {"o_proj": 5},
        "alpha_pattern": {"k_proj": 1},
    },
}


def read(folder, model, max_rank):
    return read_adapter(AdapterConfig.read(folder), Checkpoint(folder, files=[WEIGHTS_FILE]), model, max_rank)


def last_logits(ring, prompts, adapters):
    """Of one step with a row for each slot."""
    admissions = [
        Admission(
            slot, np.array(prompts[slot], np.int32), len(prompts[slot]), Sampling(logprobs=True), adapter
        )
        for slot, adapter in adapters.items()
    ]
    result = ring.step([(slot, 0, len(prompts[slot]), 0, 1) for slot in adapters], admissions)
    return {
        slot: logits[0]
        for samples in result.samples
        for slot, logits in zip(samples.slots.tolist(), dense(samples.logprobs), strict=True)
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_more_adapters_than_slots_share_steps_with_the_base_model(tmp_path):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True, intermediate_size=98)
    ring = Ring(base, stages=2, tp=2, dp=2, lora=LoraConfig(max_loras=2, rank=8))
    references = {0: transformers.AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)}
    for number, settings in ADAPTERS.items():
        references[number] = adapt(load(base), tmp_path / str(number), settings["r"], 0.08, **settings)
        for stage in ring.stages:
            stage.adapters.add(number, read(tmp_path / str(number), config_of(base), 8))

    prompts = {slot: random_prompt(slot, 9 + slot % 4) for slot in range(8)}
    for turns in ([0, 1, 2, 3, 0, 3], [3, 2, 0, 1, 2, 1], [1, 3, 1, 2, 3, 0]):
        adapters = dict(zip([0, 1, 2, 5, 6, 7], turns, strict=True))
        for slot, logits in last_logits(ring, prompts, adapters).items():
            expected = references[adapters[slot]](torch.tensor([prompts[slot]])).logits[0, -1]
            np.testing.assert_allclose(logits, expected, atol=5e-4)
        for stage in ring.stages:
            stage.programs.freeze()


def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(tiny_model, tmp_path):
    good, model = tmp_path / "good", config_of(tiny_model)
    save_adapter(tiny_model, good, 4, ["q_proj"])
    tensors = load_file(good / "adapter_model.safetensors")
    config, name = json.loads((good / "adapter_config.json").read_text()), min(tensors)
    for changed_tensors, changed_config, named in [
        (tensors | {name: tensors[name][:, 1:].copy()}, {}, "has the shape"),
        (tensors | {name: tensors[name] * np.nan}, {}, "aren't finite"),
        (
            {key.replace("layers.2", "layers.3"): t for key, t in tensors.items()},
            {},
            "layers.3.self_attn.q_proj",
        ),
        ({key: t for key, t in tensors.items() if key != name}, {}, "only one of the two"),
        (tensors | {"score.weight": tensors[name]}, {}, "score.weight"),
        (tensors, {"use_dora": True}, "use_dora"),
        (tensors, {"peft_type": "IA3"}, "IA3"),
        (tensors, {"lora_alpha": "high"}, "lora_alpha"),
    ]:
        save_file(changed_tensors, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | changed_config))
        with pytest.raises(SetupError, match=named):
            read(tmp_path, model, 8)
    with pytest.raises(SetupError, match="is 4, and --max-lora-rank is 1"):
        read(good, model, 1)


def test_new_weights_replace_the_old_only_once_they_are_applied(tmp_path):
    old, new = (
        save_tiny_model(tmp_path / str(seed), seed=seed, **TINY_FAMILIES["gemma3"]) for seed in (0, 1)
    )
    ring = Ring(old, stages=2)
    updates = [stage.read_update(Checkpoint(new)) for stage in ring.stages]
    assert_matches_transformers(old, ring, tolerance=5e-4)
    for stage, update in zip(ring.stages, updates, strict=True):
        stage.programs.freeze()
        stage.apply_update(update)

    broken = shutil.copytree(old, tmp_path / "broken")
    tensors = load_file(old / "model.safetensors")
    save_file(tensors | {"model.norm.weight": np.full(64, np.inf, np.float32)}, broken / "model.safetensors")
    with pytest.raises(SetupError, match=r"model\.norm\.weight holds numbers that aren't finite"):
        ring.stages[-1].read_update(Checkpoint(broken))
    assert_matches_transformers(new, ring, tolerance=5e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("phi3", "gpt-neox", "lfm2", "mimo-v2")),
    ],
)
def test_an_adapter_for_fused_projections(tmp_path, family):
    base = save_tiny_model(tmp_path / "base", **(TINY_FAMILIES | LONG_TAIL)[family])
    reference = adapt(load(base), tmp_path / "adapter", spread=0.08, r=4, target_modules="all-linear")
    ring, prompt = Ring(base, tp=2, lora=LoraConfig(max_loras=1, rank=8)), random_prompt(0, 20)
    ring.stages[0].adapters.add(1, read(tmp_path / "adapter", config_of(base), 8))
    expected = reference(torch.tensor([prompt])).logits[0, -1]
    np.testing.assert_allclose(last_logits(ring, [prompt], {0: 1})[0], expected, atol=5e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("deepseek-v4", ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"]),
        ("kimi-linear", ["q_proj", "v_proj", "b_proj", "f_a_proj", "f_b_proj", "g_b_proj", "o_proj"]),
        ("nemotron-3", ["in_proj", "q_proj", "o_proj", "fc1_latent_proj", "fc2_latent_proj"]),
        ("minimax-m3", ["q_proj", "k_proj", "v_proj", "o_proj"]),
    ],
)
def test_an_adapter_for_the_newest_mixers(tmp_path, family, modules):
    base = save_tiny_model(tmp_path / "base", **TINY_FAMILIES[family])
    reference = adapt(load_reference(base), tmp_path / "adapter", spread=0.08, r=4, target_modules=modules)
    ring, prompt = Ring(base, tp=2, lora=LoraConfig(max_loras=1, rank=8)), random_prompt(0, 50)
    ring.stages[0].adapters.add(1, read(tmp_path / "adapter", config_of(base), 8))
    expected = reference(torch.tensor([prompt])).logits[0, -1]
    np.testing.assert_allclose(last_logits(ring, [prompt], {0: 1})[0], expected, atol=5e-4)
