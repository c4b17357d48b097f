"""Decides where each host of each stage runs, and holds those places for as long as a pipeline lives.

Every place is a bundle of a placement group, which Ray also frees if the replica's process dies.
"""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from podline.cluster.config.pools import footprint_of
from podline.cluster.replica.slices import describe_slices, is_granted, request, take_slices
from podline.cluster.tpu.discovery import SLICE_TYPE, discover
from podline.cluster.tpu.slices import Footprint, SliceType, alone_on
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.driver.pipeline import Placement
from podline.workers.host.environment import FORKED_VARIABLE
from podline.workers.protocol.stage_messages import HostId

# Enough to keep a stage off a node that offers no CPUs, and too little to keep anything else off a node.
_NOMINAL_CPU = 0.001


@contextlib.contextmanager
def reserve(spec: ReplicaSpec) -> Iterator[dict[HostId, Placement]]:
    options, stages = spec.options, len(spec.stages)
    with contextlib.ExitStack() as held:
        placer = _Placer(held, options.placement_timeout)
        slice_type = SliceType.parse(options.tpu) if options.tpu else _slice_type_of_cluster(placer.seconds)
        if slice_type is None:
            placements = placer.on_cpus(len(spec.hosts))
        elif (footprint := footprint_of(spec, slice_type)).hosts == 1:
            placements = placer.on_chips(footprint, stages, by_label=bool(options.tpu))
        else:
            placements = placer.on_slices(slice_type, stages)
        yield dict(zip(spec.hosts, placements, strict=True))


class _Placer:
    """Whatever it reserves goes on `held` at once, so that a failure half-way releases it too."""

    def __init__(self, held: contextlib.ExitStack, seconds: float) -> None:
        self.seconds = seconds
        self._held = held
        self._deadline = time.monotonic() + seconds

    def on_cpus(self, hosts: int) -> list[Placement]:
        group = request(self._held, [{"CPU": _NOMINAL_CPU}] * hosts, strategy="SPREAD")
        if not self._granted(group):
            raise SetupError(f"No node of the Ray cluster had a free CPU within {self.seconds:g} s.")
        return [_placement(group, index, {}) for index in range(hosts)]

    def on_chips(self, footprint: Footprint, stages: int, by_label: bool) -> list[Placement]:
        """Packed, so that neighbouring stages share a host and other hosts stay whole."""
        slice_type = footprint.slice_type
        chips = {"TPU": footprint.chips * int(os.environ.get("RAY_TPU_RESOURCE_PER_CHIP", 1))}
        selectors = [{SLICE_TYPE.label: slice_type.ray_name}] * stages if by_label else None
        group = request(self._held, [chips] * stages, strategy="PACK", bundle_label_selector=selectors)
        if not self._granted(group):
            raise self._shortage(f"{footprint.chips} chips for each of {stages} stages", slice_type)
        environment = {} if footprint.is_whole_slice else alone_on(footprint.chips)
        return [_placement(group, index, environment) for index in range(stages)]

    def on_slices(self, slice_type: SliceType, stages: int) -> list[Placement]:
        if (taken := take_slices(self._held, slice_type, stages, self._deadline)) is None:
            raise self._shortage(f"a whole slice for each of {stages} stages", slice_type)
        return [
            _placement(each.slice_placement_group, worker, each.get_jax_env_vars(worker))
            for each in taken
            for worker in range(slice_type.hosts)
        ]

    def _granted(self, group: PlacementGroup) -> bool:
        return is_granted(group, self._deadline - time.monotonic())

    def _shortage(self, needs: str, slice_type: SliceType) -> SetupError:
        return SetupError(
            f"Too few free {slice_type} slices after {self.seconds:g} s: a replica needs {needs}. "
            f"The cluster has {describe_slices()}. Add slices, use fewer stages or replicas, or raise "
            "--placement-timeout if slices are still starting."
        )


def _placement(group: PlacementGroup, bundle: int, environment: dict[str, str]) -> Placement:
    """An actor that holds chips is shown only those, by Ray's TPU_VISIBLE_CHIPS."""
    options: dict[str, Any] = {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
    if chips := group.bundle_specs[bundle].get("TPU"):
        options["resources"] = {"TPU": chips}
    if FORKED_VARIABLE in os.environ:  # A stage would inherit the way in which its replica was started.
        options["runtime_env"] = {"py_executable": shlex.quote(sys.executable)}
    return Placement(options, environment)


def _tpu_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("TPU")]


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
