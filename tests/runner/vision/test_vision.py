"""Image models on real stages in this process, against transformers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageTextToText

from podline.kernels.backend import Backend
from podline.runner.batching.plan import Admission, EncoderWork, Sampling
from podline.runner.config import Limits, StageConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.models.audit import audit
from podline.runner.models.families import parse_model_config
from podline.runner.spec.config import NgramConfig
from podline.runner.stage import Stage
from support.images import FAMILIES, Shown, picture, save_tiny_image_model
from support.models import VOCABULARY, config_of
from support.stages import Ring, dense
from support.tpu import compiled_stage_mesh, lowered_stage_mesh

LIMITS = Limits(slots=2, step_tokens=64, max_model_len=512, max_logprobs=VOCABULARY, image_tokens=400)
WHOLE_IMAGES = replace(LIMITS, step_tokens=128)
# The keys of Qwen2.5-VL-7B, in the older form of config.json that it is published in.
QWEN_7B = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 128000,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_tiny_image_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def assert_matches(ring, shown, slot=0, count=3, chunk=None):
    images = shown.plan_entries(slot // LIMITS.slots)
    chunk = chunk or ring.limits.step_tokens
    output, logits = ring.generate(shown.prompt, count, slot=slot, chunk=chunk, images=images)
    np.testing.assert_allclose(logits, shown.logits(output[:-1])[len(shown.prompt) - 1 :], atol=5e-4)


@pytest.mark.slow
def test_idefics3_with_shards_and_ranks(models):
    """Three heads on two shards. Chunks end inside both images, which have different numbers of tiles."""
    folder = models["Idefics3"]
    audit(Checkpoint(folder), config_of(folder))
    shown = Shown(folder, "Compare these pictures, ", picture(0, 48, 48), " and this one", picture(1, 20, 64))
    assert_matches(Ring(folder, limits=LIMITS, tp=2, dp=2), shown, slot=3)


def test_qwen_over_two_stages(models):
    """The first image is more than two blocks of patches, and its windows are cut off at two edges."""
    folder = models["Qwen2_5_VL"]
    audit(Checkpoint(folder), config_of(folder))
    shown = Shown(folder, picture(0, 152, 136), "and", picture(1, 24, 64))
    assert_matches(Ring(folder, stages=2, limits=LIMITS), shown)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Qwen3VLMoe", "Qwen3VL"])
def test_deep_features_cross_stages(models, family):
    """Each of the three layers, and so of the stages, gets one."""
    audit(Checkpoint(folder := models[family]), config_of(folder))
    shown = Shown(folder, picture(0, 88, 56), "and", picture(1, 8, 64))
    assert_matches(Ring(folder, stages=3, limits=LIMITS, tp=2), shown)


@pytest.mark.slow
def test_experts_stacked_with_their_inputs_first_as_they_are_published(models, tmp_path):
    folder = shutil.copytree(models["Qwen3VLMoe"], tmp_path / "published")
    tensors = load_file(folder / "model.safetensors")
    stacks = {name: stack.swapaxes(1, 2).copy() for name, stack in tensors.items() if ".experts." in name}
    assert stacks["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 64, 96)
    save_file(tensors | stacks, folder / "model.safetensors")
    audit(Checkpoint(folder), config_of(folder))
    assert_matches(
        Ring(folder, limits=replace(LIMITS, image_tokens=0), tp=2), Shown(folder, "Only text"), count=1
    )


def test_gemmas_image_tokens_see_each_other(models):
    """The images are longer than the window, and the first step ends between them."""
    audit(Checkpoint(folder := models["Gemma4"]), config_of(folder))
    shown = Shown(folder, "Take ", picture(0, 88, 56), " and", picture(1, 16, 64))
    between = int(shown.plan_entries()[0][1].places[0])
    assert_matches(Ring(folder, stages=2, limits=WHOLE_IMAGES, tp=2), shown, chunk=between)


def test_positions_hold_for_drafts_beside_a_prompt_with_an_image(models):
    """The drafts push the prompt's tokens along, into rows of the cache that another image has left."""
    folder = models["Qwen2_5_VL"]
    ring = Ring(folder, limits=replace(LIMITS, image_tokens=40), drafts=3, drafter=NgramConfig(1, 2))
    ring.stages[0].buckets.tokens, ring.stages[0].buckets.rows = [64], [2]  # One program for all steps.
    first, second = Shown(folder, picture(0)), Shown(folder, picture(1, 32, 72), "?")
    (old,), _ = images = first.plan_entries()
    output, _ = ring.generate(first.prompt, 1, images=images)
    drafts = []
    while not drafts:
        (samples,) = ring.step([(0, len(first.prompt) + len(output) - 1, 1, 3, 1)]).samples
        output += samples.tokens[0, : samples.counts[0]].tolist()
        drafts = [token for token in samples.drafts[0].tolist() if token >= 0]

    placed, encodings = second.plan_entries()
    length = len(second.prompt)
    admission = Admission(
        1, np.array(second.prompt, np.int32), length, Sampling(logprobs=True), images=placed
    )
    rows = [(0, len(first.prompt) + len(output) - 1, 1, 3, 1), (1, 0, length, 0, 1)]
    (samples,) = ring.step(rows, [admission], encoder_work=EncoderWork(((0, old.key),), encodings)).samples
    logits, window = dense(samples.logprobs), 1 + len(drafts)
    np.testing.assert_allclose(logits[0, :window], first.logits(output + drafts)[-window:], atol=5e-4)
    np.testing.assert_allclose(logits[1, 0], second.logits()[-1], atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"tp": 4}, {"backend": Backend.PLAIN}], ids=str)
def test_other_layouts(models, family, options):
    shown = Shown(models[family], picture(0), "?")
    assert_matches(Ring(models[family], limits=WHOLE_IMAGES, **options), shown)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_errs_little_or_less_than_in_transformers(models, family):
    """Some random models magnify rounding, whoever computes them."""
    shown = Shown(models[family], picture(0), "?")
    ring = Ring(models[family], limits=WHOLE_IMAGES, dtype="bfloat16")
    output, logits = ring.generate(shown.prompt, 3, chunk=128, images=shown.plan_entries())
    rounding = AutoModelForImageTextToText.from_pretrained(models[family], dtype="bfloat16")
    exact, theirs = (shown.logits(output[:-1], model)[-3:] for model in (None, rounding))
    np.testing.assert_allclose(logits, exact, atol=max(0.3, np.abs(theirs - exact).max()))


@pytest.mark.slow
def test_a_weight_update_reaches_the_encoder(models, tmp_path):
    ring = Ring(models["Qwen2_5_VL"], limits=LIMITS)
    (stage,), newer = ring.stages, save_tiny_image_model(tmp_path, "Qwen2_5_VL", seed=1)
    stage.apply_update(stage.read_update(Checkpoint(newer)))
    assert_matches(ring, Shown(newer, picture(0)))


def test_the_cache_counts_as_resident(models):
    small, large = (
        Ring(models["Idefics3"], limits=replace(LIMITS, image_tokens=tokens)).stages[0]
        for tokens in (40, 140)
    )
    assert large.resident_bytes - small.resident_bytes == 100 * 64 * 4


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"rope_scaling": {"type": "mrope", "mrope_section": [16, 24]}}, "mrope_section"),
        ({"vision_config": None}, "vision_config"),
        ({"vision_config": {"hidden_act": "relu"}}, "relu"),
        ({"vision_config": {"depth": 0}}, "depth"),
    ],
)
def test_a_config_that_cannot_work_is_refused(change, cause):
    with pytest.raises(SetupError, match=cause):
        parse_model_config(QWEN_7B | change)


def rehearse_the_largest_image(mesh):
    vision = {"hidden_size": 1280, "depth": 2, "fullatt_block_indexes": [1]}
    model = parse_model_config(QWEN_7B | {"vision_config": vision})
    limits = Limits(slots=4, step_tokens=16, max_model_len=16384, image_tokens=16384)
    stage = Stage(StageConfig(model, range(1), limits, tp=mesh.size), mesh, Backend.PALLAS, None)
    stage.allocate(2048)
    stage.rehearse(stage.buckets.all()[0])
    return stage


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 4])
def test_the_largest_image_lowers_for_a_tpu_with_no_table_of_all_scores(tp):
    stage = rehearse_the_largest_image(lowered_stage_mesh("v6e-4", tp))
    assert "65536x65536" not in stage.programs.lowered["encode_images", 65536].as_text()


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("tp", [1, 4])
def test_the_largest_image_needs_little_scratch_space_on_a_tpu(tp):
    """One head's scores for its 65536 patches would be 16 GiB."""
    stage = rehearse_the_largest_image(compiled_stage_mesh("v6e-4", tp))
    assert ("encode_images", 65536) in stage.programs.compiled
    assert stage.programs.scratch_bytes() < 1 << 30
