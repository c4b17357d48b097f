"""A private Ray on this machine, which listens on loopback only and contacts nothing outside."""

import contextlib
import logging
import os
import random
import secrets
import shutil
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podline.cluster.cli.reaper import reaped_folder
from podline.runner.errors import SetupError
from podline.workers.host.address import free_port
from podline.workers.host.caches import cache_home

_OBJECT_STORE_BYTES = 200 << 20  # Tensors never pass through it.
_UNUSED_AGENT_PORTS = "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"
_IDLE_HELPERS = "monitor", "log_monitor", "api_server"  # for the autoscaler, the driver and the dashboard
_IDLE_AGENT = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]  # A raylet needs one alive.
_INGRESS_PORTS = 250
_CORES_PER_PROXY_THREAD = 16


@contextlib.contextmanager
def embedded_ray(host: str = "127.0.0.1", launcher: str | None = None) -> Iterator[None]:
    """`host` is where HAProxy listens for clients. `launcher` is a script that then starts the workers."""
    import ray

    from podline.workers.host import loopback

    os.environ[loopback.HOST_VARIABLE] = host
    with reaped_folder() as home, _keeping_logs_on_failure(home):
        os.environ.update(_private_proxies(home))
        try:
            with _local_provider(home), _lean_node(launcher), _as_setup_error():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env={"worker_process_setup_hook": f"{loopback.__name__}.confine"},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=None if "RAY_TMPDIR" in os.environ else str(home),
                )
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _keeping_logs_on_failure(home: Path) -> Iterator[None]:
    """Ray's logs end with its folder. Those of the last failed start are worth more."""
    try:
        yield
    except SetupError as error:
        logs, kept = home / "session_latest/logs", cache_home() / "failed-start"
        if not logs.is_dir():
            raise
        shutil.rmtree(kept, ignore_errors=True)
        try:
            kept.mkdir(0o700, parents=True)
            shutil.copytree(logs, kept / "logs", symlinks=True)
        except OSError:
            raise error from None
        raise SetupError(f"{error}\nLogs are in {kept / 'logs'}") from None


@contextlib.contextmanager
def _lean_node(launcher: str | None) -> Iterator[None]:
    """Each helper would take a second to import Ray, and then do nothing. `ray.init` has no options for this.

    A raylet also aborts if its agents take 15 s to report their ports. So the one that we need is given its
    port, and the others are reported as unused, as in a minimal install.
    """
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    start_raylet, python_for = Node.start_raylet, services._build_python_executable_command_memory_profileable

    def command_for(component: str, *arguments: Any, **options: Any) -> list[str]:
        return _IDLE_AGENT if component == "dashboard_agent" else python_for(component, *arguments, **options)

    def start_with_ports(node: Node, *arguments: Any, **options: Any) -> None:
        node._ray_params.update(runtime_env_agent_port=free_port())
        if launcher:
            node._ray_params.update(setup_worker_path=launcher)
        for name in _UNUSED_AGENT_PORTS:
            persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        start_raylet(node, *arguments, **options)

    changes: list[tuple[Any, str, Any]] = [
        *((Node, f"start_{helper}", lambda *_, **__: None) for helper in _IDLE_HELPERS),
        (Node, "start_raylet", start_with_ports),
        (services, python_for.__name__, command_for),
        (utils, "get_dashboard_dependency_error", ImportError),  # It would import all that a dashboard needs.
    ]
    with contextlib.ExitStack() as restore:
        for owner, name, replacement in changes:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _private_proxies(folder: Path) -> dict[str, str]:
    """By default, every Ray Serve on a machine would use the same files and ports."""
    first = random.SystemRandom().randrange(10_000, 20_000, 2 * _INGRESS_PORTS)
    settings = {
        "HAPROXY_CONFIG_FILE_LOC": folder / "haproxy.cfg",
        "HAPROXY_SOCKET_PATH": folder / "admin",
        "HAPROXY_EXPORTER_SOCKET_PATH": folder / "stats",
        "HAPROXY_SERVER_STATE_BASE": folder,
        "HAPROXY_SERVER_STATE_FILE": folder / "state",
        "HAPROXY_METRICS_PORT": 0,
        "HAPROXY_LOG_TARGET": "stderr local0 warning #",  # Ray ends this line with a level for every request.
        "HAPROXY_NBTHREAD": 1 + len(os.sched_getaffinity(0)) // _CORES_PER_PROXY_THREAD,
        "FALLBACK_PROXY_HTTP_PORT": free_port(),
        "FALLBACK_PROXY_GRPC_PORT": free_port(),
        "DIRECT_INGRESS_MIN_HTTP_PORT": first,
        "DIRECT_INGRESS_MAX_HTTP_PORT": first + _INGRESS_PORTS,
        "DIRECT_INGRESS_MIN_GRPC_PORT": first + _INGRESS_PORTS,
        "DIRECT_INGRESS_MAX_GRPC_PORT": first + 2 * _INGRESS_PORTS,
    }
    return {f"RAY_SERVE_{name}": str(value) for name, value in settings.items()}


@contextlib.contextmanager
def _as_setup_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises no narrower kind.
        raise SetupError(f"Ray could not start: {error}") from None


@contextlib.contextmanager
def _local_provider(home: Path) -> Iterator[None]:
    """Ray's head asks the clouds' metadata services where it is, unless a file in its HOME tells it."""
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    (home / ".ray").mkdir(0o700)
    (home / ".ray/auth_token").touch(0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))  # Only this Ray's own processes know it.
    real_home = str(Path.home())
    os.environ.setdefault("XDG_CACHE_HOME", f"{real_home}/.cache")
    os.environ.setdefault("XDG_STATE_HOME", f"{real_home}/.local/state")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = real_home
