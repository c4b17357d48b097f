"""Decides where each host of each stage runs, and holds those places for as long as a pipeline lives.

Every place is a bundle of a placement group, which Ray also frees if the replica's process dies.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from podline.cluster.config.pools import footprint_of
from podline.cluster.replica.slices import (
    SURVEY_SECONDS,
    describe_slices,
    request,
    resources_per_chip,
    take_slices,
)
from podline.cluster.tpu.discovery import SLICE_TYPE, discover
from podline.cluster.tpu.slices import Footprint, SliceType, alone_on
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.driver.pipeline import Placement
from podline.workers.host.environment import FORK_VARIABLE
from podline.workers.protocol.stage_messages import HostId

# Enough to keep a stage off a node that offers no CPUs, and too little to keep anything else off a node.
_NOMINAL_CPU = 0.001
_NEWS_SECONDS = 5  # for Ray to learn that a node has gone, after its processes have


@contextlib.contextmanager
def reserve(
    spec: ReplicaSpec, on_shortage: Callable[[str], None] | None = None
) -> Iterator[dict[HostId, Placement]]:
    """With `on_shortage` it waits for as long as one lasts, and says every few seconds what it lacks.

    After each placement timeout it then claims afresh. Without `on_shortage`, it gives up after the first.
    """
    while True:
        with contextlib.ExitStack() as held:
            try:
                placements = _Placer(held, spec.options.placement_timeout, on_shortage).place(spec)
            except _Shortage as shortage:
                if on_shortage is None:
                    raise SetupError(f"{shortage} Add slices, or raise --placement-timeout.") from None
                on_shortage(str(shortage))
            else:
                yield dict(zip(spec.hosts, placements, strict=True))
                return


class _Shortage(Exception):
    """The placement timeout has passed."""


class _Placer:
    """Whatever it reserves goes on `held` at once, so that a failure half-way releases it too."""

    def __init__(
        self, held: contextlib.ExitStack, seconds: float, on_shortage: Callable[[str], None] | None
    ) -> None:
        self._held = held
        self._on_shortage = on_shortage
        self._told_at = time.monotonic()
        self._deadline = self._told_at + seconds

    def place(self, spec: ReplicaSpec) -> list[Placement]:
        options, stages = spec.options, len(spec.stages)
        slice_type = (
            SliceType.parse(options.tpu) if options.tpu else _slice_type_of_cluster(options.startup_timeout)
        )
        if slice_type is None:
            return self._on_cpus(len(spec.hosts))
        if (footprint := footprint_of(spec, slice_type)).hosts == 1:
            return self._on_chips(footprint, stages, by_label=bool(options.tpu))
        return self._on_slices(slice_type, stages)

    def _on_cpus(self, hosts: int) -> list[Placement]:
        group = request(self._held, [{"CPU": _NOMINAL_CPU}] * hosts, strategy="SPREAD")
        self._await(group, lambda: "No node of the Ray cluster has a free CPU.")
        return [_placement(group, index, {}) for index in range(hosts)]

    def _on_chips(self, footprint: Footprint, stages: int, by_label: bool) -> list[Placement]:
        """Packed, so that neighbouring stages share a host and other hosts stay whole."""
        slice_type = footprint.slice_type
        chips = {"TPU": footprint.chips * resources_per_chip()}
        selectors = [{SLICE_TYPE.label: slice_type.ray_name}] * stages if by_label else None
        group = request(self._held, [chips] * stages, strategy="PACK", bundle_label_selector=selectors)
        self._await(
            group, partial(_shortage, f"{footprint.chips} chips for each of {stages} stages", slice_type)
        )
        environment = {} if footprint.is_whole_slice else alone_on(footprint.chips)
        return [_placement(group, index, environment) for index in range(stages)]

    def _on_slices(self, slice_type: SliceType, stages: int) -> list[Placement]:
        shortage = partial(_shortage, f"a whole slice for each of {stages} stages", slice_type)
        taken = take_slices(self._held, slice_type, stages, self._deadline, partial(self._tell, shortage))
        if taken is None:
            raise _Shortage(shortage())
        return [
            _placement(each.slice_placement_group, worker, each.get_jax_env_vars(worker))
            for each in taken
            for worker in range(slice_type.hosts)
        ]

    def _await(self, group: PlacementGroup, shortage: Callable[[], str]) -> None:
        granted = group.ready()
        while (left := self._deadline - time.monotonic()) > 0:
            if ray.wait([granted], timeout=min(left, SURVEY_SECONDS))[0]:
                return
            self._tell(shortage)
        raise _Shortage(shortage())

    def _tell(self, shortage: Callable[[], str]) -> None:
        if self._on_shortage and time.monotonic() >= self._told_at + SURVEY_SECONDS:
            self._on_shortage(shortage())
            self._told_at = time.monotonic()


def _shortage(needs: str, slice_type: SliceType) -> str:
    return f"Too few free {slice_type} slices: a replica needs {needs}. The cluster has {describe_slices()}."


def nodes_under(placements: Iterable[Placement]) -> set[str]:
    """Their ids. That of a node which has already gone is empty."""
    groups = {each.ray_options["scheduling_strategy"].placement_group for each in placements}
    tables = map(ray.util.placement_group_table, groups)
    return {node_id for table in tables for node_id in table["bundles_to_node_id"].values()}


def is_any_leaving(node_ids: set[str]) -> bool:
    """Whether one of the nodes has gone, or has had notice to. The caller's own is evidently there."""
    others, deadline = node_ids - {ray.get_runtime_context().get_node_id()}, time.monotonic() + _NEWS_SECONDS
    while others and time.monotonic() < deadline:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        if not others <= alive.difference(ray._private.state.state.get_draining_nodes()):
            return True
        time.sleep(1)
    return False


def _placement(group: PlacementGroup, bundle: int, environment: dict[str, str]) -> Placement:
    """An actor that holds chips is shown only those, by Ray's TPU_VISIBLE_CHIPS."""
    options: dict[str, Any] = {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
    if chips := group.bundle_specs[bundle].get("TPU"):
        options["resources"] = {"TPU": chips}
        # A fork would have imported JAX before its chips were chosen.
        options["runtime_env"] = {"env_vars": {FORK_VARIABLE: "none"}}
    return Placement(options, environment)


def _tpu_nodes() -> list[dict[str, Any]]:
    """A cluster that has lost all its slices is short of them, and must not be taken for one of CPUs."""
    nodes = ray.nodes()
    alive = [node for node in nodes if node["Alive"] and node["Resources"].get("TPU")]
    return alive or [node for node in nodes if not node["Alive"] and SLICE_TYPE.label in node["Labels"]][-1:]


def _slice_type_of_cluster(seconds: float) -> SliceType | None:
    found = {_slice_type_of(node, seconds) for node in _tpu_nodes()}
    if len(found) > 1:
        names = ", ".join(sorted(map(str, found)))
        raise SetupError(f"The cluster has slices of several types: {names}. Choose one with --tpu.")
    return found.pop() if found else None


def _slice_type_of(node: dict[str, Any], seconds: float) -> SliceType:
    """A node without Ray's label is asked, since its environment and metadata can be read only there."""
    if name := node["Labels"].get(SLICE_TYPE.label):
        return SliceType.parse(name)
    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    asking = ray.remote(num_cpus=0, scheduling_strategy=there)(discover).remote(node["Labels"])
    try:
        if host := ray.get(asking, timeout=seconds):
            return host.slice_type
        reason = "it has no chips"
    except ray.exceptions.RayError as error:
        reason = str(getattr(error, "cause", error))
    raise SetupError(f"The node {node['NodeManagerAddress']} offers TPUs of no known type: {reason}")
