"""Writes the `ray up` file, the Serve config and the RayService that deploy a config on Google Cloud."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from podline.cluster.config.parsing import YAML_BASE
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import OF_THE_SERVER, Scale, ServeConfig
from podline.cluster.config.tenants import as_written
from podline.cluster.planner.emit_templates import (
    CACHE,
    CLUSTER,
    DATABASE_CHECK,
    FOLDER_NOTE,
    KEY_CHECK,
    SERVE,
    SLICES,
)
from podline.cluster.planner.kuberay import FILE_STORE, ray_service
from podline.cluster.planner.needs import Needs
from podline.runner.errors import SetupError
from podline.workers.config.tenant import Tenant

# The TPU VM image of each generation that Ray's launcher can start.
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_HEAD_CORES = (16, 32, 48, 64, 80, 96, 128)  # of n2-standard
_GIB_PER_CORE = 4
_IDLE_MINUTES, _PIPELINE_IDLE_MINUTES = 10, 30
_NOT_ARGUMENTS = {"host", "port", "grpc_port", "address", "models"}
_OF_ONE_MODEL = {"model", "served-model-name"}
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

    def node_labels(self) -> str:
        """Of GKE's nodes that were bought so, as lines of YAML."""
        labels = {
            "cloud.google.com/gke-spot": self.spot and "true",
            "cloud.google.com/gke-flex-start": self.flex_start and "true",
            "cloud.google.com/reservation-name": self.reservation and self.reservation.rpartition("/")[2],
        }
        return "".join(f"{_to_yaml({name: value})}\n" for name, value in labels.items() if value)


def write_deployment(
    folder: Path, config: ServeConfig, models: Sequence[Pools], purchase: Purchase
) -> list[Path]:
    """Writes all files or none. The cluster is named after the folder."""
    needs, texts = Needs.of(models, config.ingress_replicas.most), {}
    if all(slice_type.generation.name in _RUNTIMES for slice_type in needs.slices):
        texts[folder / "cluster.yaml"] = _cluster_file(_cluster_name(folder), config, models, needs, purchase)
    elif purchase.queued:
        raise SetupError("--queued is for `ray up`, which can't start a tpu7x. Leave it out.")
    texts[folder / "serve.yaml"] = _serve_file(config)
    on_gke = config.model_copy(update={"file_store": config.file_store or FILE_STORE, "host": "0.0.0.0"})
    texts[folder / "rayservice.yaml"] = ray_service(
        config, needs, _serve_file(on_gke), purchase.node_labels()
    )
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


def _cluster_file(
    name: str, config: ServeConfig, models: Sequence[Pools], needs: Needs, purchase: Purchase
) -> str:
    node_types = (
        SLICES.format(
            name=slice_type,
            least=counts.least,
            most=counts.in_rollout,
            chips=slice_type.chips_per_host,
            accelerator=slice_type.cloud_name,
            runtime=_RUNTIMES[slice_type.generation.name],
            purchase=textwrap.indent(_to_yaml(purchase.node_config()), " " * 6),
        )
        for slice_type, counts in needs.slices.items()
    )
    wanted = max(needs.head_cores, needs.head_gib / _GIB_PER_CORE)
    cores = next((size for size in _HEAD_CORES if size >= wanted), _HEAD_CORES[-1])
    has_pipelines = any(len(spec.stages) > 1 for pools in models for spec in pools.specs.values())
    return CLUSTER.format(
        name=name,
        cores=cores,
        idle_minutes=_PIPELINE_IDLE_MINUTES if has_pipelines else _IDLE_MINUTES,
        workers=sum(counts.in_rollout for counts in needs.slices.values()),
        slices="".join(node_types),
        cache=CACHE,
        checks=KEY_CHECK * (not (config.no_api_key or config.tenants))
        + DATABASE_CHECK * bool(config.database),
    )


def _serve_file(config: ServeConfig) -> str:
    host = config.host if "host" in config.model_fields_set else "0.0.0.0"
    if config.api_key and not config.no_api_key:  # The file leaves the key out, even for loopback.
        config = config.model_copy(update={"require_api_key": True})
    served = config.model_copy(update={"address": "auto", "host": host})
    proxy: dict[str, Any] = {"proxy_location": "HeadOnly", "http_options": served.http_options}
    if config.grpc_port:
        proxy["grpc_options"] = config.grpc_options
    if controller := served.controller_options:
        proxy["controller_options"] = controller
    return SERVE.format(
        note=FOLDER_NOTE * any(Path(each.model).expanduser().is_dir() for each in config.each_model),
        proxy=_to_yaml(proxy),
        arguments=textwrap.indent(
            _to_yaml(_with_models(config) if config.models else _arguments(config)), " " * 6
        ),
    )


def _arguments(config: ServeConfig) -> dict[str, Any]:
    config = config.model_copy(update={"compile_cache": config.compile_cache or f"{CACHE}/xla"})
    return _without_passwords({"model": config.model} | _as_typed(config))


def _with_models(server: ServeConfig) -> dict[str, Any]:
    """What all models have in common goes beside `models`, as do the server's own keys."""
    own = {key: value for key, value in _without_passwords(_as_typed(server)).items() if key != "model"}
    entries = list(map(_arguments, server.models))
    for entry, model in zip(entries, server.models, strict=True):
        # A model would otherwise inherit a timeout of the server's that it has set back to the default.
        inherited = (key for key in own if key.replace("-", "_") not in {"tenants", *OF_THE_SERVER})
        entry |= {key: getattr(model, key.replace("-", "_")) for key in inherited}
    common = {
        key: value
        for key, value in entries[0].items()
        if key not in _OF_ONE_MODEL and all(each.get(key) == value for each in entries)
    }
    shared = common | own
    entries = [
        {key: value for key, value in each.items() if (key, value) not in shared.items()} for each in entries
    ]
    return shared | {"models": entries}


def _without_passwords(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, value in arguments.items():
        if isinstance(value, str) and _PASSWORD.match(value):
            raise SetupError(f"--{name} has a password, which serve.yaml would show. Leave it out.")
    return arguments


def _as_typed(value: Any) -> Any:
    """As a user would write it: with hyphens and without defaults. Fields kept out of reprs are secrets."""
    if isinstance(value, Scale):
        if value.least < value.most:
            return f"{value.least}:{value.most}"
        return value.least if value.least < YAML_BASE else str(value.least)
    if isinstance(value, list | tuple):
        return list(map(_as_typed, value))
    if isinstance(value, Tenant):
        return as_written(value)
    if not isinstance(value, BaseModel):
        return value
    return {
        name.replace("_", "-"): _as_typed(getattr(value, name))
        for name, field in type(value).model_fields.items()
        if field.repr and name not in _NOT_ARGUMENTS and getattr(value, name) != field.default
    }


def _to_yaml(settings: dict[str, Any]) -> str:
    return str(yaml.safe_dump(settings, sort_keys=False)).rstrip("\n")
