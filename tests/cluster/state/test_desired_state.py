"""The desired state, and the parts of administration that need no replica."""

import functools
import json
import time
import uuid
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from benchmarks.tools.server import free_port
from podline.cluster import training
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.registry import Registry
from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import PlannedRows, StepPlan
from podline.runner.loading.checkpoint import Checkpoint
from podline.workers.host.hub import ModelSource
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask
from podline.workers.stage.profiler import describe_batch
from support.clusters.client import together

SOURCE = ModelSource("/nowhere", None, Path("/nowhere"))


def adapter(name):
    return AdapterTask(name, SOURCE, "digest")


def test_amendments_from_several_ingresses_all_count(ray_cluster):
    application = uuid.uuid4().hex

    def add_some(prefix):
        registry = Registry(application, "model")
        for number in range(10):
            registry.amend(functools.partial(DesiredState.with_adapter, adapter=adapter(f"{prefix}{number}")))

    together([functools.partial(add_some, prefix) for prefix in "abcd"])
    desired = Registry(application, "model").desired()
    assert len(desired.adapters) == desired.revision == 40


def test_a_replaced_adapter_stands_for_as_long_as_it_is_used():
    old, new = adapter("a"), adapter("a")
    desired = DesiredState().with_adapter(old).with_adapter(new)
    assert desired.adapters == {"a": new} and old.id in desired.tidied([]).standing
    overdue = replace(desired, retired={old: time.time() - 1})
    assert old.id in overdue.tidied([old.id]).standing
    assert overdue.tidied([]).standing == {new.id: new}


def test_the_hold_of_an_ingress_that_is_gone_lapses():
    weights = WeightsTask(SOURCE, 1)
    assert DesiredState(proposals={weights: time.time() + 1000}, hold_for=weights).hold
    lapsed = DesiredState(proposals={weights: time.time() - 1}, hold_for=weights)
    assert not lapsed.hold and not lapsed.tidied([]).standing


@pytest.mark.parametrize(
    ("prefill", "decodes", "phase"), [(18, 2, "prefill-heavy"), (8, 4, "balanced"), (2, 8, "decode-heavy")]
)
def test_a_steps_phase_goes_by_its_prompt_tokens(prefill, decodes, phase):
    rows = [(0, 0, prefill, 0, 0), *((1 + slot, 10, 1, 0, 1) for slot in range(decodes))]
    batch = describe_batch(StepPlan(3, PlannedRows.of(rows)), Bucket(32, 16))
    assert (batch["phase"], batch["prefill_tokens"], batch["decode_requests"]) == (phase, prefill, decodes)


def test_arrays_become_a_checkpoint_of_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_FILE_BYTES", 1)
    matrix = torch.arange(6.0).reshape(2, 3).bfloat16().requires_grad_()
    arrays = {"layer": {"kernel": matrix, "bias": np.ones(3, np.float32)}}
    update = functools.partial(training.update_weights, f"http://127.0.0.1:{free_port()}", admin_key="key")
    with pytest.raises(ValueError, match="no array named kernel"):
        update(arrays, folder=tmp_path, transpose=["kernel"])
    with pytest.raises(training.UpdateFailed, match="gave no answer"):
        update(arrays, folder=tmp_path, names={"layer.kernel": "w"}, transpose=["layer.kernel"])
    with pytest.raises(ValueError, match="not empty"):
        update(arrays, folder=tmp_path)
    homes = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert homes.keys() == {"w", "layer.bias"} and len(set(homes.values())) == 2
    written = Checkpoint(tmp_path).read("w", (slice(None),))
    assert written.dtype == ml_dtypes.bfloat16 and written.tolist() == matrix.T.tolist()
