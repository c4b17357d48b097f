"""What the devices of a stage send each other, counted from programs that are lowered for TPUs."""

import pytest

from benchmarks.tpu.collectives import DECODE, LAYOUTS, PREFILL, collectives_in, count, least, lower, run_step
from podline.cluster.planner.counts import Mix, StageCounts
from podline.runner.batching.buckets import Buckets

QUICK = {
    ("Llama-3.3-70B", "v6e-16", 8),
    ("Qwen3-32B", "tpu7x-8", 2),
    ("Qwen3-235B", "v6e-32", 4),
    ("DeepSeek-V3", "tpu7x-32", 4),
    ("GLM-5", "tpu7x-32", 8),
}


@pytest.mark.parametrize(
    "layout",
    [pytest.param(each, marks=[pytest.mark.slow] * (each[:3] not in QUICK)) for each in LAYOUTS],
    ids=lambda layout: "-".join(map(str, layout)),
)
def test_a_step_sends_little_more_than_it_needs_and_what_the_planner_counts(layout):
    config = layout.config
    for step, sent in count(layout).items():
        assert 1 <= sent / least(config, step) <= 1.15
        bucket = Buckets(config).fit(step.tokens, step.rows)
        planned = StageCounts(config).of(Mix(step.tokens), *bucket[:2]).collectives
        assert sum(times * each.sent for each, times in planned.items()) == pytest.approx(sent, rel=0.02)


def test_a_decode_step_waits_for_one_collective_where_a_prefill_has_two():
    stage = lower(LAYOUTS[0], LAYOUTS[0].config.model.blocks[:1])
    decode, prefill = (
        [each.collective.kind for each in run_step(stage, step, False)] for step in (DECODE, PREFILL)
    )
    assert decode == 3 * ["all_reduce"] and "all_reduce" not in prefill


def test_no_program_holds_or_gathers_the_logits_of_the_whole_vocabulary():
    layout = LAYOUTS[0]
    stage, vocabulary = lower(layout, layout.config.model.blocks[:1]), layout.config.model.vocab_size
    stage.rehearse(bucket := stage.buckets.fit(64, 64)._replace(rehearsal=True))
    programs = {name: program for (name, _), program in stage.programs.lowered.items()}
    assert {"logits", "apply_masks", "adjust", "sample", "logprobs", "score"} <= set(programs)
    for name, program in programs.items():
        largest = max((each.numbers for each in collectives_in(program, stage.mesh)), default=0)
        is_hidden = largest == bucket.sampled_rows * layout.config.model.hidden_size
        assert is_hidden or largest < bucket.sampled_rows * vocabulary / 100, name
