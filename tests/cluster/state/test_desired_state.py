"""The desired state, and its changes in the registry."""

import functools
import time
import uuid
from dataclasses import replace
from pathlib import Path

from ray.experimental import internal_kv

from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import Record
from podline.cluster.state.registry import Registry, refresh
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask
from podline.workers.protocol.codec import VERSION
from podline.workers.sources.source import ModelSource
from support.clusters.client import together
from support.damage import Trap

SOURCE = ModelSource("/nowhere", None, Path("/nowhere"))


def adapter(name):
    return AdapterTask(name, SOURCE, "digest")


def test_amendments_from_several_ingresses_all_count(ray_cluster):
    application = uuid.uuid4().hex

    def add_some(prefix):
        cell = Registry(application).desired("m")
        for number in range(10):
            cell.amend(functools.partial(DesiredState.with_adapter, adapter=adapter(f"{prefix}{number}")))

    together([functools.partial(add_some, prefix) for prefix in "abcd"])
    desired = Registry(application).desired("m").read()
    assert len(desired.adapters) == desired.serial == 40


def test_a_replaced_adapter_stands_for_as_long_as_it_is_used():
    old, new = adapter("a"), adapter("a")
    desired = DesiredState().with_adapter(old).with_adapter(new)
    assert desired.adapters == {"a": new} and old.id in desired.tidied([]).standing
    overdue = replace(desired, retired={old: time.time() - 1})
    assert old.id in overdue.tidied([old.id]).standing
    assert overdue.tidied([]).standing == {new.id: new}


def test_the_pause_of_an_ingress_that_is_gone_lapses():
    weights = WeightsTask(SOURCE, 1)
    assert DesiredState(proposals={weights: time.time() + 1000}, pause_for=weights).pause_in_force
    lapsed = DesiredState(proposals={weights: time.time() - 1}, pause_for=weights)
    assert not lapsed.pause_in_force and not lapsed.tidied([]).standing


def test_adapters_and_weights_belong_to_their_first_weights():
    ours = DesiredState(base="one", weights=WeightsTask(SOURCE, 1), pause="keep").with_adapter(adapter("a"))
    theirs = ours.on("two")
    assert (theirs.weights_version, theirs.standing, theirs.pause) == (0, {}, "keep")
    assert theirs.with_adapter(adapter("b")).on("one").tuning == ours.tuning


def test_only_what_is_new_in_the_flag_is_acted_on():
    first, second = adapter("a"), adapter("b")
    unloaded = DesiredState().with_modules([first, second]).without_adapter("a")
    assert unloaded.with_modules([first, second]) == unloaded
    changed = unloaded.with_adapter(adapter("by the route")).with_modules(
        [AdapterTask("a", SOURCE, "other files")]
    )
    assert {name: each.digest for name, each in changed.adapters.items()} == {
        "a": "other files",
        "by the route": "digest",
    }


def test_one_call_finds_which_of_many_values_have_changed(ray_cluster):
    registry = Registry(uuid.uuid4().hex)
    cells = [registry.desired(name) for name in ("a", "a/b", "a%2Fb")]
    registry.desired("a/b").amend(lambda desired: desired.with_adapter(adapter("x")))
    refresh(cells)
    assert [list(each.value.adapters) for each in cells] == [[], ["x"], []]


def test_what_another_release_has_stored_is_never_misread(ray_cluster, tmp_path):
    application, trap = uuid.uuid4().hex, Trap(tmp_path)
    registry, record = Registry(application), Record("ours", None)

    def store(key):
        internal_kv._internal_kv_put(f"{application}/{key}".encode(), trap.pickled, namespace=b"podline")

    registry.publish(record)
    store(f"{VERSION}/records//damaged")
    assert not (registry.other_versions() or registry.has_tunings_without_database())
    store(f"{VERSION + 1}/records//newer")
    store(f"{VERSION + 1}/catalog/000000000001")
    store("0123456789ab/orders/000000000001")
    assert registry.read() == [record] and not trap.has_run
    assert registry.other_versions() and registry.has_tunings_without_database()
    registry.clear()
    assert not (registry.read() or registry.other_versions())
