"""The count of HBM bytes that the TPU figures rest on."""

import jax
import numpy as np
import pytest

from benchmarks.tpu.hlo import Program, touches_host
from support import tpu

pytestmark = pytest.mark.libtpu

WEIGHT = jax.ShapeDtypeStruct((16384, 8192), "bfloat16")  # too large for VMEM
WEIGHT_BYTES = 2 * WEIGHT.size


def text_of(function, *arguments):
    return tpu.compile_for(tpu.mesh("v6e"), function, *arguments).as_text()


@pytest.mark.parametrize(
    ("function", "read", "written"),
    [
        (lambda weight, ids: weight * 2, 1, 1),
        (lambda weight, ids: weight.max(axis=0), 1, 0),
        (lambda weight, ids: weight[ids], 0, 0),
        (lambda weight, ids: jax.lax.map(lambda block: block.max(), weight.reshape(8, 2048, -1)), 1, 0),
    ],
    ids=["copy", "reduction", "gather", "loop over blocks"],
)
def test_the_passes_over_a_weight_are_counted(function, read, written):
    text = text_of(function, WEIGHT, jax.ShapeDtypeStruct((16,), "int32"))
    moved = sum(each.times * np.array([each.read, each.written]) for each in Program(text).accesses())
    assert moved / WEIGHT_BYTES == pytest.approx([read, written], abs=0.01)
    assert not touches_host(text)


def test_a_call_to_the_host_is_seen():
    vector = jax.ShapeDtypeStruct((8,), "float32")
    assert touches_host(text_of(lambda x: jax.pure_callback(abs, vector, x), vector))
