"""The load that a replica reports, and the size that the autoscaler makes of a pool's."""

import pytest

from podline.cluster.config.autoscaling import load_of
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.control.scaling import Autoscaler, carried_over
from podline.cluster.control.view import Member
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import Status
from support.steering import DOWNSCALE, UPSCALE, outline


def sizes(size, loads, least=1, most=9, role=Role.BOTH, is_busy=False):
    """A pool's size at each of the times at which `loads` gives its load."""
    autoscaler, target, now_sizes = Autoscaler(), outline(1, "a", least, most, roles=[role]), {role: size}
    for now, load in loads.items():
        now_sizes = autoscaler.follow(now_sizes, target, [Member("", "", "a", role, load=load)], is_busy, now)
        yield now_sizes[role]


@pytest.mark.parametrize(
    ("role", "statuses", "wanted"),
    [
        (Role.DECODE, [Status(running=3)], 1),
        (Role.DECODE, [Status(running=4)], 2),
        (Role.DECODE, [Status(running=4, waiting=5), Status(running=1, kv_usage=0.9)], 5),
        (Role.DECODE, [Status(running=1), Status(running=1)], 1),
        (Role.PREFILL, [Status(running=4, waiting_tokens=128)], 1),
        (Role.PREFILL, [Status(waiting_tokens=129)], 2),
    ],
)
def test_a_pool_is_sized_by_its_slots_its_pages_or_its_prompts(tiny_settings, role, statuses, wanted):
    spec = Pools.of(parse_config(tiny_settings | {"prefill": "pp=1", "decode": "pp=1"})).specs[role]
    load = sum(load_of(status, spec) for status in statuses)
    assert list(sizes(1, {0: load, UPSCALE: load}, role=role)) == [1, wanted]


def test_a_need_has_to_last_for_the_whole_delay():
    assert list(sizes(1, {0: 3, 5: 1, 6: 3, UPSCALE: 3, 6 + UPSCALE: 3})) == [1, 1, 1, 1, 3]


def test_a_pool_stays_within_its_range():
    loads = {0: 30, UPSCALE: 30, 20: 0, 20 + DOWNSCALE: 0}
    assert list(sizes(3, loads, least=2, most=4)) == [3, 4, 4, 2]


def test_the_last_replica_stays_for_another_delay():
    assert list(sizes(3, {0: 0, DOWNSCALE: 0, 2 * DOWNSCALE: 0}, least=0)) == [3, 1, 0]


def test_a_call_wakes_an_empty_pool_at_once_and_keeps_it_awake():
    assert list(sizes(0, {0: 0, 9 * DOWNSCALE: 0}, least=0, is_busy=True)) == [1, 1]


def test_a_decode_pool_starts_out_as_large_as_the_plain_one_that_it_replaces():
    target = outline(2, "b", 1, 4, roles=[Role.PREFILL, Role.DECODE])
    assert carried_over({Role.BOTH: 3}, target) == {Role.PREFILL: 1, Role.DECODE: 3}
