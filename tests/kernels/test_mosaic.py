"""`make test-mosaic`: every kernel, at real models' shapes, through the layout passes of an older Mosaic."""

import hashlib
import json
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import pallas as pl
from jax._src import tpu_custom_call
from jax._src.lib.mlir import ir
from jax.pallas import tpu as pltpu

from support import tpu
from support.audit import CHIPS, faults, rehearsed
from support.tpu_stages import FAMILIES

pytestmark = pytest.mark.mosaic

PYTHON = Path(__file__).parents[2] / "build/mosaic/bin/python"
PASSES = Path(__file__).parents[1] / "support/mosaic_passes.py"
IR_VERSION = 9  # the newest that it reads


@pytest.fixture
def rejected(tmp_path, monkeypatch):
    """Says which of the kernels that the test has lowered are rejected for a chip."""
    serialize, saved = tpu_custom_call._lower_mosaic_module_to_asm, set()

    def save(module, **options):
        older, *_ = serialize(module, ir_version=IR_VERSION, unzip_debug_locations=False)
        module.context.allow_unregistered_dialects = True
        text = ir.Module.parse(older, module.context).operation.get_asm(print_generic_op_form=True)
        # A wait has no layout, and its form has changed since.
        text = re.sub(r".*tpu\.wait_dma.*\n", "", text)
        name = re.search(r'sym_name = "(\w+)"', text)[1]
        saved.add(path := tmp_path / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.mlir")
        path.write_text(text)
        return serialize(module, **options)

    def run_passes(chip):
        assert saved
        command = [PYTHON, "-I", PASSES, re.search(r"\d", chip)[0], *saved]
        return json.loads(subprocess.run(command, capture_output=True, timeout=900, check=True).stdout)

    monkeypatch.setattr(tpu_custom_call, "_lower_mosaic_module_to_asm", save)
    return run_passes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_of_a_family(tmp_path, rejected, family, chip):
    raw, layout, flags = FAMILIES[family]
    stage = rehearsed(tmp_path, raw, layout, flags, chip)
    stage.rehearse(stage.buckets.fit(16, 16))
    assert stage.programs.lowered
    assert rejected(chip) == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_whose_sums_have_one_order(tmp_path, rejected, family):
    raw, layout, flags = FAMILIES[family]
    stage = rehearsed(tmp_path, raw, layout, flags | {"batch_invariant": True}, "v6e")
    assert stage.programs.lowered and faults(stage) == [] and rejected("v6e") == {}


def copy(source, target):
    target[...] = source[...]


def roll_in_16_bits(source, target):
    target[...] = pltpu.roll(source[...], pl.program_id(0), axis=0)


def load_unaligned(source, target):
    target[:16] = source[pl.ds(pl.program_id(0), 16)]


@pytest.mark.parametrize("kernel", [copy, roll_in_16_bits, load_unaligned])
def test_planted_faults_that_lowering_accepts(rejected, kernel):
    tile = jax.ShapeDtypeStruct((32, 256), jnp.bfloat16)
    tpu.lower_for(tpu.abstract_mesh("v6e"), pl.pallas_call(kernel, tile, grid=(2,)), tile)
    assert len(rejected("v6e")) == (kernel is not copy)
