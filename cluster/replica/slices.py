"""Reserves whole slices of several hosts, without making Ray's autoscaler buy more of them than are needed.

The autoscaler buys a slice for every bundle that waits, and takes no account of labels. So all that ever
waits is one claim, with a bundle for worker 0 of each slice. Chips are asked for only once they are free.
"""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.tpu import SlicePlacementGroup

from podline.cluster.tpu.discovery import SLICE_NAME, SLICE_TYPE, WORKER_ID
from podline.cluster.tpu.slices import SliceType
from podline.runner.errors import SetupError

_POLL_SECONDS = 0.5
_GRANT_SECONDS = 10


def is_granted(group: PlacementGroup, seconds: float) -> bool:
    return bool(ray.wait([group.ready()], timeout=max(seconds, 0))[0])


def request(held: contextlib.ExitStack, bundles: list[Any], **options: Any) -> PlacementGroup:
    group = ray.util.placement_group(bundles, **options)
    held.callback(ray.util.remove_placement_group, group)
    return group


@dataclass
class _Slice:
    """What Ray knows of one. Workers are given by their ids."""

    kind: str = "unknown type"
    seen: set[str] = field(default_factory=set)
    alive: set[str] = field(default_factory=set)
    idle: set[str] = field(default_factory=set)  # alive, not draining, and with all of its chips free
    is_claimed: bool = True


def take_slices(
    held: contextlib.ExitStack, slice_type: SliceType, count: int, deadline: float
) -> list[SlicePlacementGroup] | None:
    """All or none, so that replicas which share too few slices don't each sit on a part of them."""
    with contextlib.ExitStack() as attempt:
        claim: PlacementGroup | None = None
        shunned: set[str] = set()
        while time.monotonic() < deadline:
            ours = _claimed_by(claim) if claim and is_granted(claim, _POLL_SECONDS) else []
            ready, unfit = _assess(slice_type, count, ours)
            if ours and ready.issuperset(ours):
                groups = [_request_chips(attempt, slice_type, name) for name in ours]
                if all(is_granted(group.slice_placement_group, _GRANT_SECONDS) for group in groups):
                    held.enter_context(attempt.pop_all())
                    return groups
                claim = None
            if claim is None or (unfit.intersection(ours) if ours else unfit != shunned):
                attempt.close()
                claim, shunned = _claim(attempt, slice_type, count, unfit), unfit
            elif ours:
                time.sleep(_POLL_SECONDS)
    return None


def _assess(slice_type: SliceType, count: int, ours: list[str]) -> tuple[set[str], set[str]]:
    """Of the slices that no other replica has claimed: those that are ready, and those not to wait for.

    One whose hosts are still joining is worth the wait, unless enough others are ready.
    """
    open_ = {
        name: each
        for name, each in _survey().items()
        if each.kind == slice_type.ray_name and (name in ours or not each.is_claimed)
    }
    ready = {name for name, each in open_.items() if len(each.idle) == slice_type.hosts}
    return ready, {
        name
        for name, each in open_.items()
        if name not in ready and (len(ready) >= count or each.seen > each.idle)
    }


def _claim(
    held: contextlib.ExitStack, slice_type: SliceType, count: int, shunned: set[str]
) -> PlacementGroup:
    selectors = [{SLICE_NAME.label: f"!in({','.join(sorted(shunned))})"}] * count if shunned else None
    return request(held, [{slice_type.head_resource: 1}] * count, bundle_label_selector=selectors)


def _claimed_by(claim: PlacementGroup) -> list[str]:
    """None of them, if it has just lost a node."""
    names = {node["NodeID"]: node["Labels"].get(SLICE_NAME.label) for node in ray.nodes()}
    node_ids = ray.util.placement_group_table(claim)["bundles_to_node_id"].values()
    if all(node_ids):
        return [names[node_id] for node_id in node_ids]
    time.sleep(_POLL_SECONDS)  # Ray still calls it ready, so nothing else has waited.
    return []


def _request_chips(held: contextlib.ExitStack, slice_type: SliceType, name: str) -> SlicePlacementGroup:
    """Bundle i lies on worker i."""
    group = SlicePlacementGroup(
        slice_type.topology,
        slice_type.generation.ray_name,
        resources_per_bundle={"CPU": 0},
        bundle_label_selector=[{SLICE_NAME.label: name}] * slice_type.hosts,
    )
    held.callback(group.shutdown)
    return group


def _survey() -> dict[str, _Slice]:
    state = ray._private.state.state
    free, draining = state.available_resources_per_node(), state.get_draining_nodes()
    slices: dict[str, _Slice] = defaultdict(_Slice)
    for node in ray.nodes():
        labels, node_id = node["Labels"], node["NodeID"]
        chips, available = node["Resources"].get("TPU"), free.get(node_id, {})
        if chips or SLICE_NAME.label in labels:  # A dead node has no resources.
            found, worker = slices[labels.get(SLICE_NAME.label, "a slice")], labels.get(WORKER_ID.label, "")
            found.kind = labels.get(SLICE_TYPE.label, found.kind)
            found.seen.add(worker)
            if node["Alive"]:
                found.alive.add(worker)
                if available.get("TPU") == chips and node_id not in draining:
                    found.idle.add(worker)
                if available.get(f"TPU-{found.kind}-head"):
                    found.is_claimed = False
    return {name: found for name, found in slices.items() if found.alive}


def describe_slices() -> str:
    def describe(name: str, found: _Slice) -> str:
        kind = found.kind
        with contextlib.suppress(SetupError):
            slice_type = SliceType.parse(kind)
            missing = [str(worker) for worker in range(slice_type.hosts) if str(worker) not in found.alive]
            kind = f"{slice_type}, without worker {', '.join(missing)}" if missing else str(slice_type)
        return f"{name} ({kind})"

    return ", ".join(describe(*each) for each in sorted(_survey().items())) or "no TPUs"
