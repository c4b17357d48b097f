"""The Ray actor that stands in a stage's place on one host, and checks it."""

import hashlib
import importlib.metadata
import platform
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from podline.cluster.selftest.report import Finding
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.address import spare_port
from podline.workers.host.chips import count_tpu_chips, prepare_for_jax
from podline.workers.host.libtpu import require_libtpu_for_chips
from podline.workers.protocol.stage_messages import HostId
from podline.workers.sources.source import ModelSource

if TYPE_CHECKING:
    from podline.cluster.selftest.probe import Probe

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LARGE_MTU = 8896  # Google Cloud's largest


def versions() -> dict[str, str]:
    """Of what is imported, which need not be what a package's records say."""
    found = {
        name: importlib.import_module(name).__version__ for name in ("jax", "jaxlib", "flax", "numpy", "ray")
    }
    libtpu = next((each.version for each in importlib.metadata.distributions(name="libtpu")), "none")
    code = hashlib.sha256()
    for folder in ("kernels", "runner", "workers"):
        for path in sorted((Path(__file__).parents[2] / folder).rglob("*.py")):
            code.update(path.read_bytes())
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "Podline's code": code.hexdigest()[:12], **found, "libtpu": libtpu}


def check_model(source: ModelSource) -> Finding:
    """Opens it as a stage does, with this host's own credentials, but downloads no weights from the Hub."""
    try:
        source.read_config()
        if source.missing_files():
            return Finding("model", True, f"{source.name} gives its config. Its weights were not fetched.")
        return Finding("model", True, f"{source.name} has {len(source.checkpoint().names)} tensors")
    except SetupError as error:
        return Finding("model", False, str(error))


class HostActor:
    def __init__(self) -> None:
        self._probe: Probe | None = None  # It can be made only once all hosts have been located.

    def locate(self) -> tuple[str, int]:
        return (ip := ray.util.get_node_ip_address()), spare_port(ip)

    def prepare(self, spec: ReplicaSpec, host: HostId, environment: dict[str, str]) -> dict[str, str]:
        require_libtpu_for_chips()
        prepare_for_jax(environment)
        return versions()

    def check_model(self, source: ModelSource) -> list[Finding]:
        return [check_model(source)]

    def start(self, spec: ReplicaSpec, host: HostId, coordinator: str) -> list[Finding]:
        from podline.cluster.selftest.probe import Probe  # JAX reads the environment on import.

        self._probe = Probe(spec, host, ip := ray.util.get_node_ip_address(), coordinator)
        return [self._probe.describe_devices(), *(advice(ip) if count_tpu_chips() else [])]

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._probe, method)(*arguments)


def advice(ip: str, huge_pages: Path = _HUGE_PAGES) -> list[Finding]:
    """Settings that cost a TPU host speed, and change no answer."""
    notes = []
    if huge_pages.exists() and (mode := re.findall(r"\[(\w+)", huge_pages.read_text())) != ["always"]:
        notes.append(Finding("huge pages", None, f"are {mode[0]}. Write `always` to {huge_pages}."))
    for name, addresses in psutil.net_if_addrs().items():
        has_ip = any(each.address == ip for each in addresses)
        if has_ip and (mtu := psutil.net_if_stats()[name].mtu) < _LARGE_MTU:
            notes.append(Finding("MTU", None, f"is {mtu} on {name}. Transfers are faster at {_LARGE_MTU}."))
    return notes
