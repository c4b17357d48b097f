"""Copying pages out of one pool and into another, and the programs' table."""

import dataclasses

import jax
import numpy as np
import pytest

from podline.runner.buckets import Bucket
from podline.runner.config import PageCuts, split_layers
from podline.runner.page_port import PagePort
from podline.runner.plan import Admission, Sampling, StepPlan
from support.models import config_of, random_prompt, reference_logits
from support.stages import Ring, dense

CUTS = PageCuts(layers=(0, 2, 3), heads=1)


def test_pages_placed_at_other_ids_decide_the_logits(tiny_model):
    ring, prompt = Ring(tiny_model), random_prompt(0, 60)
    (stage,) = ring.stages
    port = PagePort(stage.config, CUTS, stage.programs)
    ring.generate(prompt, 1, slot=0)

    def last_logits():
        admission = Admission(2, np.array(prompt, np.int32), 60, Sampling(logprobs=True))
        return dense(ring.step([(2, 59, 1, 0, 1)], [admission]).samples[0].logprobs)[0, 0]

    expected = reference_logits(tiny_model, prompt)[-1]
    assert np.abs(last_logits() - expected).max() > 0.1
    stage.pages = port.scatter(
        stage.pages, 0, ring.pages_of(2)[:4], port.gather(stage.pages, ring.pages_of(0)[:4])
    )
    np.testing.assert_allclose(last_logits(), expected, atol=2e-4)


def test_no_program_copies_a_16_bit_pool_and_a_frozen_table_compiles_nothing(tiny_model):
    (stage,) = Ring(tiny_model, dtype="bfloat16").stages
    stage.allocate(4000)
    port = PagePort(stage.config, CUTS, stage.programs)
    stage.pages = port.scatter(stage.pages, 0, [3, 1, 2, 9], port.gather(stage.pages, [5, 6, 7, 8]))
    bucket = Bucket(tokens=16, sampled_rows=1)
    stage.forward(
        StepPlan(),
        bucket,
        jax.tree.map(lambda spec: np.zeros(spec.shape, spec.dtype), stage.describe_inflow(bucket)),
    )
    for key, program in stage.programs.compiled.items():
        assert program.memory_analysis().temp_size_in_bytes < stage.pages[0].nbytes / 4, key

    stage.programs.frozen = True
    with pytest.raises(LookupError, match="not compiled"):
        port.gather(stage.pages, [1, 2])


@pytest.mark.parametrize(("stages", "counts"), [(1, [30]), (2, [19, 11]), (3, [13, 13, 4]), (30, [1] * 30)])
def test_the_last_stage_gets_fewer_layers_for_its_head(tiny_model, stages, counts):
    sizes = {"layers": 30, "hidden_size": 576, "mlp_size": 1536, "heads": 9, "kv_heads": 3, "head_dim": 64}
    model = dataclasses.replace(config_of(tiny_model), vocab_size=49152, **sizes)
    assert [len(layers) for layers in split_layers(model, stages)] == counts
