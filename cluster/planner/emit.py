"""Writes the `ray up` file and the Serve config that deploy a config on Google Cloud."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from podline.cluster.config.parsing import YAML_BASE
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import Scale, ServeConfig
from podline.cluster.planner.emit_templates import CACHE, CLUSTER, FOLDER_NOTE, KEY_CHECK, SERVE, SLICES
from podline.cluster.tpu.slices import Footprint, SliceType
from podline.runner.errors import SetupError

# The TPU VM image of each generation that Ray's launcher can start.
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_HEAD_CORES = (16, 32, 48, 64, 80, 96, 128)  # of n2-standard. Each engine and ingress uses up to one.
_OTHER_CORES = 6  # for Ray, HAProxy and NFS
_IDLE_MINUTES, _PIPELINE_IDLE_MINUTES = 10, 30
_NOT_ARGUMENTS = {"host", "port", "grpc_port", "address"}
_LONGEST_NAME = 35  # Ray makes a VM's name of it, and Google Cloud allows that 63 characters.
_RESERVATION = r"(projects/[a-z0-9.:-]+/locations/[a-z0-9-]+/reservations/)?[a-z0-9-]+"
_FLEX_START = {"provisioningModel": "FLEX_START", "runDuration": {"maxRunDuration": "604800s"}}  # the longest
_PASSWORD = re.compile(r"\w+://[^/@\s]*:[^/@\s]+@")


@dataclass(frozen=True)
class Purchase:
    """How slices are bought. Each field is a flag, and with none they are bought on demand."""

    spot: bool = False
    reservation: str | None = None
    flex_start: bool = False
    queued: bool = False

    def __post_init__(self) -> None:
        if self.spot + (self.reservation is not None) + self.flex_start > 1:
            raise SetupError("Give only one of --spot, --reservation and --flex-start.")
        if self.reservation is not None and not re.fullmatch(_RESERVATION, self.reservation):
            raise SetupError(
                "--reservation takes a name, or projects/PROJECT/locations/ZONE/reservations/NAME, "
                f"and not {self.reservation!r}."
            )

    def node_config(self) -> dict[str, Any]:
        scheduling = {"reserved": True, "reservationName": self.reservation}
        config: dict[str, Any] = {"schedulingConfig": scheduling if self.reservation else {"spot": self.spot}}
        if self.flex_start or self.queued:
            config["queuedResource"] = _FLEX_START if self.flex_start else {}
        return config


def write_deployment(folder: Path, config: ServeConfig, pools: Pools, purchase: Purchase) -> list[Path]:
    """Writes both files or neither. The cluster is named after the folder."""
    texts = {
        folder / "cluster.yaml": _cluster_file(_cluster_name(folder), config, pools, purchase),
        folder / "serve.yaml": _serve_file(config),
    }
    try:
        for path, text in texts.items():
            if path.exists() and path.read_bytes() != text.encode():
                raise SetupError(f"{path} exists and would change. Remove it, or choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_bytes(text.encode())
    except OSError as error:
        raise SetupError(f"Could not write {error.filename or folder}: {error.strerror}.") from None
    return list(texts)


def _cluster_name(folder: Path) -> str:
    words = re.findall("[a-z0-9]+", folder.resolve().name.lower())
    return "-".join(["podline", *words])[:_LONGEST_NAME].rstrip("-")


def _cluster_file(name: str, config: ServeConfig, pools: Pools, purchase: Purchase) -> str:
    least, most = _count_slices(pools)
    node_types = (
        SLICES.format(
            name=slice_type,
            least=least[slice_type],
            most=most[slice_type],
            chips=slice_type.chips_per_host,
            accelerator=slice_type.cloud_name,
            runtime=_runtime(slice_type),
            purchase=textwrap.indent(_to_yaml(purchase.node_config()), " " * 6),
        )
        for slice_type in most
    )
    busy = pools.most_replicas + config.ingress_replicas.most + _OTHER_CORES
    cores = next((size for size in _HEAD_CORES if size >= busy), _HEAD_CORES[-1])
    has_pipelines = any(len(spec.stages) > 1 for spec in pools.specs.values())
    return CLUSTER.format(
        name=name,
        cores=cores,
        idle_minutes=_PIPELINE_IDLE_MINUTES if has_pipelines else _IDLE_MINUTES,
        workers=most.total(),
        slices="".join(node_types),
        cache=CACHE,
        key_check="" if config.no_api_key else KEY_CHECK,
    )


def _count_slices(pools: Pools) -> tuple[Counter[SliceType], Counter[SliceType]]:
    """How many slices of each type the pools need at their smallest, and at their largest."""
    least: Counter[SliceType] = Counter()
    most: Counter[SliceType] = Counter()
    for role, spec in pools.specs.items():
        if spec.options.tpu is None:
            raise SetupError("A deployment needs a type of slice for every pool, such as --tpu v6e-16.")
        slice_type, scale = SliceType.parse(spec.options.tpu), pools.scales[role]
        footprint = Footprint.of(slice_type, spec.last.tp * spec.last.dp)
        least[slice_type] += footprint.slices_for(len(spec.stages) * scale.least)
        most[slice_type] += footprint.slices_for(len(spec.stages) * scale.most)
    return least, most


def _runtime(slice_type: SliceType) -> str:
    if slice_type.generation.name not in _RUNTIMES:
        raise SetupError(f"`ray up` can't start a {slice_type}. Use KubeRay on GKE: see docs/deployment.md.")
    return _RUNTIMES[slice_type.generation.name]


def _serve_file(config: ServeConfig) -> str:
    config = config.model_copy(update={"compile_cache": config.compile_cache or f"{CACHE}/xla"})
    host = config.host if "host" in config.model_fields_set else "0.0.0.0"
    if config.api_key and not config.no_api_key:  # The file leaves the key out, even for loopback.
        config = config.model_copy(update={"require_api_key": True})
    arguments = {"model": config.model} | _as_typed(config)
    for name, value in arguments.items():
        if isinstance(value, str) and _PASSWORD.match(value):
            raise SetupError(f"--{name} has a password, which serve.yaml would show. Leave it out.")
    served = config.model_copy(update={"address": "auto", "host": host})
    proxy: dict[str, Any] = {"proxy_location": "HeadOnly", "http_options": served.http_options}
    if config.grpc_port:
        proxy["grpc_options"] = config.grpc_options
    if controller := served.controller_options:
        proxy["controller_options"] = controller
    return SERVE.format(
        note=FOLDER_NOTE if Path(config.model).expanduser().is_dir() else "",
        proxy=_to_yaml(proxy),
        arguments=textwrap.indent(_to_yaml(arguments), " " * 6),
    )


def _as_typed(value: Any) -> Any:
    """As a user would write it: with hyphens and without defaults. Fields kept out of reprs are secrets."""
    if isinstance(value, Scale):
        if value.least < value.most:
            return f"{value.least}:{value.most}"
        return value.least if value.least < YAML_BASE else str(value.least)
    if isinstance(value, list):
        return list(map(_as_typed, value))
    if not isinstance(value, BaseModel):
        return value
    return {
        name.replace("_", "-"): _as_typed(getattr(value, name))
        for name, field in type(value).model_fields.items()
        if field.repr and name not in _NOT_ARGUMENTS and getattr(value, name) != field.default
    }


def _to_yaml(settings: dict[str, Any]) -> str:
    return str(yaml.safe_dump(settings, sort_keys=False)).rstrip("\n")
