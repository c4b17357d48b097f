"""Reserves whole slices of several hosts, without making Ray's autoscaler buy more of them than are needed.

The autoscaler buys a slice for every bundle that waits, and takes no account of labels. So all that ever
waits is one claim, with a bundle for worker 0 of each slice. Chips are asked for only once they are free.
"""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.tpu import SlicePlacementGroup

from podline.cluster.tpu.discovery import SLICE_NAME, SLICE_TYPE, WORKER_ID
from podline.cluster.tpu.slices import SliceType
from podline.runner.errors import SetupError

_POLL_SECONDS, SURVEY_SECONDS = 0.5, 3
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


class _Claim:
    """On worker 0 of `count` slices, other than the `unfit` ones."""

    def __init__(
        self, held: contextlib.ExitStack, slice_type: SliceType, count: int, unfit: set[str]
    ) -> None:
        head = {slice_type.head_resource: 1}
        self.unfit = unfit
        self._aside = held.enter_context(contextlib.ExitStack())
        self.set_aside = []  # The autoscaler would count on them, and buy too few.
        for name in unfit:
            with contextlib.ExitStack() as trial:
                group = request(trial, [head], bundle_label_selector=[{SLICE_NAME.label: name}])
                if is_granted(group, _POLL_SECONDS):
                    self._aside.enter_context(trial.pop_all())
                    self.set_aside.append(name)
        selectors = [{SLICE_NAME.label: f"!in({','.join(sorted(unfit))})"}] * count if unfit else None
        self._group = request(held, [head] * count, bundle_label_selector=selectors)
        self._granted = self._group.ready()

    def free_the_unfit(self) -> None:
        self._aside.close()

    def await_slices(self, seconds: float) -> list[str]:
        """Their names, or none."""
        if not ray.wait([self._granted], timeout=max(seconds, 0))[0]:
            return []
        node_ids = ray.util.placement_group_table(self._group)["bundles_to_node_id"].values()
        if not all(node_ids):  # It has lost a node, and Ray is looking for another.
            time.sleep(max(seconds, 0))
            return []
        names = {node["NodeID"]: node["Labels"].get(SLICE_NAME.label) for node in ray.nodes()}
        return [names[node_id] for node_id in node_ids]


def take_slices(
    held: contextlib.ExitStack,
    slice_type: SliceType,
    count: int,
    deadline: float,
    on_wait: Callable[[], None],
) -> list[SlicePlacementGroup] | None:
    """All or none, so that replicas which share too few slices don't each sit on a part of them."""
    with contextlib.ExitStack() as attempt:
        claim = _Claim(attempt, slice_type, count, _assess(slice_type, count, [])[1])
        while (left := deadline - time.monotonic()) > 0:
            ours = claim.await_slices(min(left, SURVEY_SECONDS))
            ready, unfit = _assess(slice_type, count, ours + claim.set_aside)
            if is_ready := ours and ready.issuperset(ours):
                groups = [_request_chips(attempt, slice_type, name) for name in ours]
                if all(is_granted(group.slice_placement_group, _GRANT_SECONDS) for group in groups):
                    claim.free_the_unfit()
                    held.enter_context(attempt.pop_all())
                    return groups
            if is_ready or (unfit.intersection(ours) if ours else unfit != claim.unfit):
                attempt.close()
                claim = _Claim(attempt, slice_type, count, unfit)
            elif ours:
                time.sleep(_POLL_SECONDS)
            on_wait()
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


def free_chips() -> Counter[str]:
    """By type of slice, and in all under an empty name."""
    state, chips = ray._private.state.state, Counter[str]()
    free, draining = state.available_resources_per_node(), state.get_draining_nodes()
    for node in (each for each in ray.nodes() if each["Alive"] and each["NodeID"] not in draining):
        count = int(free.get(node["NodeID"], {}).get("TPU", 0)) // resources_per_chip()
        chips[""] += count
        with contextlib.suppress(SetupError):
            chips[str(SliceType.parse(node["Labels"].get(SLICE_TYPE.label, "")))] += count
    return chips


def resources_per_chip() -> int:
    return int(os.environ.get("RAY_TPU_RESOURCE_PER_CHIP", 1))


def describe_slices() -> str:
    def describe(name: str, found: _Slice) -> str:
        kind = found.kind
        with contextlib.suppress(SetupError):
            slice_type = SliceType.parse(kind)
            missing = [str(worker) for worker in range(slice_type.hosts) if str(worker) not in found.alive]
            kind = f"{slice_type}, without worker {', '.join(missing)}" if missing else str(slice_type)
        return f"{name} ({kind})"

    return ", ".join(describe(*each) for each in sorted(_survey().items())) or "no TPUs"
