"""Ray's node provider for Google Cloud, which also deletes this cluster's slices once they are of no use.

Ray's own stops counting a preempted slice and makes another, but the old one keeps its quota.
"""

import logging
import re
import time
from collections.abc import Iterator
from typing import Any

from googleapiclient.errors import HttpError
from ray.autoscaler import tags
from ray.autoscaler._private.gcp.node import GCPTPU, GCPNodeType, GCPTPUNode
from ray.autoscaler._private.gcp.node_provider import GCPNodeProvider
from ray.experimental import internal_kv

logger = logging.getLogger("ray.autoscaler")

_LOST = ("PREEMPTED", "TERMINATED", "UNKNOWN")  # The last follows a repair that has failed.
_GRACE_SECONDS = 600  # for a repair or a reboot, either of which may well succeed
_RAY_SECONDS = 10


class NodeProvider(GCPNodeProvider):
    """For a `ray up` file: `provider: {type: external, module: podline.cluster.gcp.NodeProvider, ...}`."""

    def _construct_clients(self) -> None:
        super()._construct_clients()
        if theirs := self.resources.get(GCPNodeType.TPU):
            place = theirs.project_id, theirs.availability_zone, theirs.cluster_name
            self.resources[GCPNodeType.TPU] = _Slices(theirs.resource, *place)


class _Slices(GCPTPU):
    """The autoscaler lists them every few seconds, and replaces one that the list no longer has."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._broken_since: dict[str, float] = {}

    def list_instances(
        self, label_filters: dict[str, str] | None = None, is_terminated: bool = False
    ) -> list[GCPTPUNode]:
        ours = [
            node
            for node in self._all()
            if node.get_labels().get(tags.TAG_RAY_CLUSTER_NAME) == self.cluster_name
        ]
        deleted = self._delete_useless(ours)
        return [
            node
            for node in ours
            if node["name"] not in deleted
            and not node.is_terminated()
            and node.get_labels().items() >= (label_filters or {}).items()
        ]

    def _all(self) -> Iterator[GCPTPUNode]:
        """Ray reads only the first page, and would buy again what is on the others."""
        nodes = self.resource.projects().locations().nodes()
        request = nodes.list(parent=self.path)
        while request:
            page = request.execute(http=self.get_new_authorized_http(self.resource._http))
            yield from (GCPTPUNode(node, self) for node in page.get("nodes", []))
            request = nodes.list_next(request, page)

    def _delete_useless(self, ours: list[GCPTPUNode]) -> set[str]:
        now, hosts = time.monotonic(), _hosts_in_ray()
        workers = list(filter(self._was_made_by_ray, ours))
        faults = {node["name"]: fault for node in workers if (fault := _fault_of(node, hosts))}
        self._broken_since = {name: self._broken_since.get(name, now) for name in faults}
        useless = {name for name, since in self._broken_since.items() if now - since >= _GRACE_SECONDS}
        useless |= {node["name"] for node in workers if node["state"] in _LOST}
        return {name for name in useless if self._delete(name, faults[name])}

    def _was_made_by_ray(self, node: GCPTPUNode) -> bool:
        """A label alone may have been copied to a slice of someone's own."""
        name = rf".*/ray-{re.escape(self.cluster_name)}-worker-[0-9a-f]{{8}}-tpu"
        is_worker = node.get_labels().get(tags.TAG_RAY_NODE_KIND) == tags.NODE_KIND_WORKER
        return is_worker and re.fullmatch(name, node["name"]) is not None

    def _delete(self, name: str, fault: str) -> bool:
        logger.warning("Deleting the slice %s, since %s.", name, fault)
        try:
            self.delete_instance(name, wait_for_operation=False)
        except HttpError as error:
            logger.warning("Could not delete %s, and will try again: %s", name, error)
            return False
        return True


def _fault_of(node: GCPTPUNode, hosts_in_ray: set[str] | None) -> str | None:
    """One that was stopped or hidden has none: somebody meant that."""
    if node["state"] in (*_LOST, "REPAIRING"):
        return f"it is {node['state']}"
    if node["state"] != "READY":
        return None
    if node.get("health") == "UNHEALTHY_MAINTENANCE":
        return "it is down for maintenance"
    # The autoscaler watches only worker 0.
    is_set_up = node.get_labels().get(tags.TAG_RAY_NODE_STATUS) == tags.STATUS_UP_TO_DATE
    addresses = {node.get_internal_ip(worker) for worker in range(node.num_workers)}
    if is_set_up and hosts_in_ray is not None and (absent := addresses - hosts_in_ray):
        return f"Ray is not running on {', '.join(sorted(absent))}"
    return None


def _hosts_in_ray() -> set[str] | None:
    """Known only in the autoscaler's process, and not in `ray up` or `ray down`."""
    if not internal_kv._internal_kv_initialized():
        return None
    nodes = internal_kv.internal_kv_get_gcs_client().get_all_node_info(timeout=_RAY_SECONDS).values()
    return {node.node_manager_address for node in nodes if node.state == node.ALIVE}
