"""Finds out which slice a host belongs to: from Ray's labels, the environment, or the metadata service."""

import http.client
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from podline.cluster.tpu.slices import SliceType
from podline.runner.errors import SetupError
from podline.workers.host.chips import PCI_DEVICES, count_tpu_chips
from podline.workers.host.metadata import metadata_url, read_metadata


class Fact(NamedTuple):
    label: str
    variable: str
    attribute: str


SLICE_TYPE = Fact("ray.io/tpu-pod-type", "TPU_ACCELERATOR_TYPE", "accelerator-type")
SLICE_NAME = Fact("ray.io/tpu-slice-name", "TPU_NAME", "instance-id")
WORKER_ID = Fact("ray.io/tpu-worker-id", "TPU_WORKER_ID", "agent-worker-number")


@dataclass(frozen=True)
class TpuHost:
    slice_type: SliceType
    slice_name: str
    worker: int

    def __str__(self) -> str:
        return f"worker {self.worker} of the {self.slice_type} named {self.slice_name}"

    @property
    def environment(self) -> dict[str, str]:
        """With all four of these Ray asks no metadata service, which it would do with no timeout."""
        return {
            SLICE_TYPE.variable: self.slice_type.cloud_name,
            SLICE_NAME.variable: self.slice_name,
            WORKER_ID.variable: str(self.worker),
            "TPU_TOPOLOGY": self.slice_type.topology,
        }


def _ask_metadata(fact: Fact) -> str:
    path = f"instance/attributes/{fact.attribute}"
    try:
        if answer := read_metadata(path):
            return answer
        reason = "the answer is empty"
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = str(error)
    url = metadata_url(path)
    raise SetupError(f"This host has TPU chips, but {url} can't be read: {reason}. Set {fact.variable}.")


def discover(labels: Mapping[str, str] | None = None, pci: Path = PCI_DEVICES) -> TpuHost | None:
    """This host's place in its slice, or None if it has no chips. `labels` are those of its Ray node."""
    labels = labels or {}
    has_chips = count_tpu_chips(pci) > 0
    if not has_chips and SLICE_TYPE.label not in labels:
        return None

    def look_up(fact: Fact) -> str:
        if known := labels.get(fact.label) or os.environ.get(fact.variable):
            return known
        if not has_chips:
            raise SetupError(f"A TPU node has neither the label {fact.label} nor {fact.variable}.")
        return _ask_metadata(fact)

    slice_type, name, worker = SliceType.parse(look_up(SLICE_TYPE)), look_up(SLICE_NAME), look_up(WORKER_ID)
    if not worker.isdecimal() or int(worker) >= slice_type.hosts:
        raise SetupError(f"A {slice_type} has workers 0 to {slice_type.hosts - 1}, and none is {worker!r}.")
    return TpuHost(slice_type, name, int(worker))
