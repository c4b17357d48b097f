import json

import numpy as np
import pytest

from podline.kernels.backend import Backend
from podline.runner.batching.plan import Admission, Controls, Sampling
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.models.audit import audit, audit_draft, audit_mtp
from podline.runner.spec.config import NgramConfig, parse_dflash_config, parse_eagle_config
from support.families import TINY_FAMILIES
from support.heads.eagle import FITTED_PROMPTS, DenseEagle, as_speculators
from support.heads.mtp import DenseMtp
from support.models import assert_greedy, config_of, save_tiny_model
from support.stages import CPU_BACKEND, Ring
from support.tpu import pools_of

DRAFTS = 3


def eagle_ring(target, draft, **layout):
    drafter = parse_eagle_config(json.loads((draft / "config.json").read_text()), config_of(target))
    return Ring(target, draft=draft, drafts=DRAFTS, drafter=drafter, **layout)


def accepted_counts(target, draft, **layout):
    return compare_drafts(target, eagle_ring(target, draft, **layout), DenseEagle(target, draft))


def compare_drafts(target, ring, dense):
    """Generates, and compares every draft step's logits with the dense implementation's."""
    drafter, proposals = ring.stages[-1].drafter, []
    propose = drafter.propose
    drafter.propose = lambda *arguments: proposals.append(propose(*arguments)) or proposals[-1]

    prompt = FITTED_PROMPTS[0]
    sequence, counts = list(prompt), []
    ring.step([(0, 0, 10, 0, 0)], [Admission(0, np.array(prompt, np.int32), len(prompt), Sampling())])
    result = ring.step([(0, 10, len(prompt) - 10, 0, 1)])
    while len(sequence) < 80:
        samples = result.samples[0]
        counts.append(int(samples.counts[0]))
        sequence += samples.tokens[0, : counts[-1]].tolist()
        tokens, logits = dense.drafts(sequence, DRAFTS)
        np.testing.assert_allclose(proposals[-1][0].logits[0, :, : logits.shape[1]], logits, atol=2e-3)
        assert samples.drafts[0].tolist() == tokens
        # As under async scheduling, the plan's position supposes that every draft was accepted.
        result = ring.step([(0, len(sequence) + DRAFTS, 1, DRAFTS, 1)])
    assert_greedy(target, prompt, sequence[len(prompt) :])
    return counts


@pytest.mark.slow
def test_eagle_drafts_alike_on_one_stage_and_on_three_sharded_ones(tiny_model, tiny_eagle):
    counts = accepted_counts(tiny_model, tiny_eagle)
    assert min(counts[1:]) == 1 and max(counts) > 2, "there were both rejections and runs of acceptances"
    assert accepted_counts(tiny_model, tiny_eagle, stages=3, tp=2) == counts


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek-v3", "gemma3"])
def test_an_ordinary_draft_cache_beside_the_targets_latents_or_windows(tiny_eagle, tmp_path, family):
    target = save_tiny_model(tmp_path, **TINY_FAMILIES[family])
    assert accepted_counts(target, tiny_eagle, stages=2)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek-v3.2", {}),
        *(
            pytest.param(family, {"stages": 2, "tp": 2}, marks=pytest.mark.slow)
            for family in (
                "qwen3.5",
                "qwen3.5-moe",
                "qwen3-next",
                "deepseek-v3",
                "deepseek-v3.2",
                "glm4-moe",
                "glm-5",
                "glm-5.2",
            )
        ),
    ],
    ids=str,
)
def test_an_mtp_head_drafts_as_the_dense_one_does(tmp_path, family, layout):
    target = save_tiny_model(tmp_path, **TINY_FAMILIES[family])
    dense = DenseMtp(target).fit().add_to(target)
    audit(Checkpoint(target), config_of(target))
    counts = compare_drafts(
        target, Ring(target, drafts=DRAFTS, drafter=config_of(target).mtp, **layout), dense
    )
    assert min(counts[1:]) == 1 and max(counts) > 2, "there were both rejections and runs of acceptances"


def dflash_counts(target, dense, **layout):
    raw = json.loads((dense.folder / "config.json").read_text())
    drafter = parse_dflash_config(raw, config_of(target), DRAFTS)
    audit_draft(Checkpoint(dense.folder), drafter)
    return compare_drafts(
        target, Ring(target, draft=dense.folder, drafts=DRAFTS, drafter=drafter, **layout), dense
    )


def test_dflash_drafts_as_transformers_does_on_three_sharded_stages(tiny_model, tiny_dflash):
    counts = dflash_counts(tiny_model, tiny_dflash, stages=3, tp=2)
    assert min(counts[1:]) == 1 and max(counts) > 2, "there were both rejections and runs of acceptances"


@pytest.mark.slow
@pytest.mark.parametrize("backend", [CPU_BACKEND, Backend.PLAIN])
@pytest.mark.parametrize("form", ["as_speculators", "as_muse_assistant"])
def test_the_other_formats_of_dflash(tiny_model, tiny_dflash, tmp_path, form, backend):
    assert max(dflash_counts(tiny_model, getattr(tiny_dflash, form)(tmp_path), backend=backend)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek-v3", "minimax-m3", "mimo-v2"])
def test_dflash_beside_other_kinds_of_page(tiny_dflash, tmp_path, family):
    target = save_tiny_model(tmp_path, **TINY_FAMILIES[family])
    assert dflash_counts(target, tiny_dflash.for_target(target), stages=2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size": 128}, "hidden_size"),
        ({"num_target_layers": 36}, "36 layers"),
        ({"block_size": 3}, "at most 2 tokens"),
        ({"dflash_config": {"mask_token_id": 3}}, "target_layer_ids"),
        ({"dflash_config": {"mask_token_id": 330, "target_layer_ids": [0]}}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [2]}}, "reads layers"),
        ({"attention_sink_bias": True}, "attention_sink_bias"),
        ({"architectures": ["DFlash2DraftModel"]}, "of the kind 'DFlash2DraftModel'"),
    ],
)
def test_a_dflash_model_that_cannot_serve_is_refused(tiny_model, tiny_dflash, change, named):
    raw = json.loads((tiny_dflash.folder / "config.json").read_text())
    with pytest.raises(SetupError, match=named):
        parse_dflash_config(raw | change, config_of(tiny_model), DRAFTS)
    with pytest.raises(SetupError, match="of the kind 'dflash', and not eagle3"):
        parse_eagle_config(raw, config_of(tiny_model))


def test_the_speculators_format(tiny_model, tiny_eagle, tmp_path):
    assert accepted_counts(tiny_model, as_speculators(tiny_eagle, tmp_path))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size": 128}, "hidden_size"),
        ({"vocab_size": 999}, "vocab_size"),
        ({"num_hidden_layers": 2}, "one layer"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "layers"),
        ({"norm_before_fc": True}, "norm_before_fc"),
    ],
)
def test_a_draft_for_another_target_is_refused(tiny_model, tiny_eagle, change, named):
    with pytest.raises(SetupError, match=named):
        parse_eagle_config(
            json.loads((tiny_eagle / "config.json").read_text()) | change, config_of(tiny_model)
        )


def test_ngram_drafts_are_what_followed_the_longest_match(tiny_model):
    ring = Ring(tiny_model, drafts=DRAFTS, drafter=NgramConfig(shortest=2, longest=4))

    def expected(sequence):
        for size in (4, 3, 2):
            for first in range(len(sequence) - size):
                if sequence[first : first + size] == sequence[-size:]:
                    return [*sequence[first + size :], -1, -1][:DRAFTS]
        return [-1] * DRAFTS

    dice, seen = np.random.default_rng(0), set()
    for length in range(2, 60):
        prompt = dice.integers(0, 4, length).tolist()
        sampling = Sampling(temperature=2, seed=length, controls=Controls(allowed_tokens=(0, 1, 2, 3)))
        admission = Admission(1, np.array(prompt, np.int32), length, sampling)
        (samples,) = ring.step([(1, 0, length, 0, 1)], [admission]).samples
        assert samples.drafts[0].tolist() == expected([*prompt, samples.tokens[0, 0]])
        seen.add(int((samples.drafts[0] >= 0).sum()))
    assert {0, DRAFTS} <= seen


def test_layer_ids_under_eagle_config_name_outputs_and_the_others_inputs(tiny_model, tiny_eagle):
    raw, key = json.loads((tiny_eagle / "config.json").read_text()), "eagle_aux_hidden_state_layer_ids"
    raw = {name: value for name, value in raw.items() if name not in (key, "eagle_config")}
    assert parse_eagle_config(raw | {key: [0, 1, 1]}, config_of(tiny_model)).aux_layers == (0, 1, 1)
    assert parse_eagle_config(raw | {"eagle_config": {key: [0, 1, 1]}}, config_of(tiny_model)).aux_layers == (
        1,
        2,
        2,
    )


def test_a_checkpoint_without_its_mtp_head_is_refused_by_name(tiny_model, tmp_path):
    def last_stage(folder, **settings):
        drafter = {"method": "mtp", "num_speculative_tokens": 2} | settings
        return pools_of(str(folder), speculative_config=drafter).generating.last

    with pytest.raises(SetupError, match=r"\(LlamaForCausalLM\) has no MTP head"):
        last_stage(tiny_model)
    hybrid = save_tiny_model(tmp_path, **TINY_FAMILIES["qwen3-next"])
    with pytest.raises(SetupError, match=r"no MTP head: it lacks mtp\.fc\.weight"):
        audit_mtp(Checkpoint(hybrid), last_stage(hybrid, method="qwen3_next_mtp"))
    with pytest.raises(SetupError, match="own head"):
        last_stage(hybrid, model=str(tiny_model))
