"""Writes the RayService that deploys a config on GKE, which is the only way to a 7x."""

import textwrap
from importlib.metadata import version

from podline.cluster.config.serve import ServeConfig
from podline.cluster.planner.kuberay_templates import API_KEY, GRPC_PORT, RAY_SERVICE, WORKER_GROUP
from podline.cluster.planner.needs import Needs, Slices
from podline.cluster.tpu.slices import SliceType

FILE_STORE = "/var/lib/podline/files"  # On the volume, so that it outlasts the head and an upgrade.

# GKE's name for each generation, and the cores and GiB for each chip that its machines have room for.
_MACHINES = {
    "v4": ("tpu-v4-podslice", 25, 85),
    "v5e": ("tpu-v5-lite-podslice", 20, 40),
    "v5p": ("tpu-v5p-slice", 25, 85),
    "v6e": ("tpu-v6e-slice", 20, 100),
    "tpu7x": ("tpu7x", 25, 200),
}
_DASHBOARD_PORT = 8265


def ray_service(config: ServeConfig, needs: Needs, serve_file: str, node_labels: str) -> str:
    """`node_labels` is YAML, and says how the slices are bought."""
    ports = filter(None, (config.port, config.grpc_port, _DASHBOARD_PORT))
    return RAY_SERVICE.format(
        serve=textwrap.indent(serve_file.rstrip("\n"), " " * 4),
        ports=", ".join(f"{{port: {port}}}" for port in ports),
        port=config.port,
        grpc=GRPC_PORT.format(port=config.grpc_port) if config.grpc_port else "",
        ray=version("ray"),
        key=API_KEY * (not (config.no_api_key or config.tenants)),
        cores=needs.head_cores,
        gib=needs.head_gib,
        groups="".join(_worker_group(*each, node_labels) for each in needs.slices.items()),
    )


def _worker_group(slice_type: SliceType, counts: Slices, node_labels: str) -> str:
    """Its size is fixed, since Ray's autoscaler for KubeRay would round a wanted slice down to none."""
    (accelerator, cores, gib), chips = _MACHINES[slice_type.generation.name], slice_type.chips_per_host
    return WORKER_GROUP.format(
        name=slice_type,
        slices=counts.in_rollout,
        spare=counts.in_rollout - counts.most,
        hosts=slice_type.hosts,
        accelerator=accelerator,
        topology=slice_type.topology,
        purchase=textwrap.indent(node_labels, " " * 14),
        cores=cores * chips,
        gib=gib * chips,
        chips=chips,
    )
