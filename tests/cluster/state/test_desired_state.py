"""The desired state, and its revisions in the registry."""

import functools
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from ray.experimental import internal_kv

from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import Record
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.host.hub import ModelSource
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask
from podline.workers.protocol.codec import VERSION
from support.clusters.client import together
from support.damage import Trap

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


def test_what_another_release_has_stored_is_never_misread(ray_cluster, tmp_path):
    application, trap = uuid.uuid4().hex, Trap(tmp_path)
    registry, record = Registry(application, "model"), Record("ours", None)

    def store(key):
        internal_kv._internal_kv_put(
            f"{application}/model/{key}".encode(), trap.pickled, namespace=b"podline"
        )

    registry.publish(record)
    store("records/older")
    store(f"records-{VERSION}/damaged")
    assert registry.read() == [record]
    store("orders/000000000001")
    with pytest.raises(SetupError, match="Another release of Podline has loaded adapters or weights"):
        registry.desired()
    assert not trap.has_run
