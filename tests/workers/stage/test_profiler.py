import pytest

from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import PlannedRows, StepPlan
from podline.workers.stage.profiler import describe_batch


@pytest.mark.parametrize(
    ("prefill", "decodes", "phase"), [(18, 2, "prefill-heavy"), (8, 4, "balanced"), (2, 8, "decode-heavy")]
)
def test_a_steps_phase_goes_by_its_prompt_tokens(prefill, decodes, phase):
    rows = [(0, 0, prefill, 0, 0), *((1 + slot, 10, 1, 0, 1) for slot in range(decodes))]
    batch = describe_batch(StepPlan(3, PlannedRows.of(rows)), Bucket(32, 16))
    assert (batch["phase"], batch["prefill_tokens"], batch["decode_requests"]) == (phase, prefill, decodes)
