"""Copying pages out of one pool and into another, and the programs' table."""

import dataclasses

import jax
import numpy as np
import pytest

from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import Admission, Sampling, StepPlan
from podline.runner.config import cut_into_layer_runs, split_layers
from podline.runner.kv.page_port import PagePort
from podline.runner.models.families import parse_model_config
from support.models import random_prompt, reference_logits
from support.stages import Ring, dense
from support.tpu import LLAMA_8B


def port_to_another_layout(stage):
    others = [dataclasses.replace(stage.config, layers=layers, tp=2) for layers in (range(2), range(2, 3))]
    return PagePort(stage.config, stage.layout, cut_into_layer_runs([stage.config, *others]), stage.programs)


def test_pages_placed_at_other_ids_decide_the_logits(tiny_model):
    ring, prompt = Ring(tiny_model), random_prompt(0, 60)
    (stage,) = ring.stages
    port = port_to_another_layout(stage)
    ring.generate(prompt, 1, slot=0)

    def last_logits():
        admission = Admission(2, np.array(prompt, np.int32), 60, Sampling(logprobs=True))
        return dense(ring.step([(2, 59, 1, 0, 1)], [admission]).samples[0].logprobs)[0, 0]

    expected = reference_logits(tiny_model, prompt)[-1]
    assert np.abs(last_logits() - expected).max() > 0.1
    stage.pages = port.scatter(
        stage.pages, 0, [ring.pages_of(2)[:4]], port.gather(stage.pages, [ring.pages_of(0)[:4]])
    )
    np.testing.assert_allclose(last_logits(), expected, atol=2e-4)


def test_no_program_copies_a_16_bit_pool_and_a_frozen_table_compiles_nothing(tiny_model):
    (stage,) = Ring(tiny_model, dtype="bfloat16").stages
    stage.allocate(4000)
    port = port_to_another_layout(stage)
    stage.pages = port.scatter(stage.pages, 0, [[3, 1, 2, 9]], port.gather(stage.pages, [[5, 6, 7, 8]]))
    bucket = Bucket(tokens=16, sampled_rows=1)
    stage.forward(
        StepPlan(),
        bucket,
        jax.tree.map(lambda spec: np.zeros(spec.shape, spec.dtype), stage.describe_inflow(bucket)),
    )
    for key, program in stage.programs.compiled.items():
        assert program.memory_analysis().temp_size_in_bytes < stage.pages[0].nbytes / 4, key

    stage.programs.freeze()
    with pytest.raises(LookupError, match="not compiled"):
        port.gather(stage.pages, [[1, 2]])


@pytest.mark.parametrize(("stages", "counts"), [(1, [30]), (2, [19, 11]), (3, [13, 13, 4]), (30, [1] * 30)])
def test_the_last_stage_gets_fewer_layers_for_its_head(stages, counts):
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model = parse_model_config(LLAMA_8B | sizes | {"num_hidden_layers": 30, "vocab_size": 49152})
    assert [len(layers) for layers in split_layers(model, stages)] == counts
