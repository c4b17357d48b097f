"""A private Ray on this machine, which listens on loopback only and contacts nothing outside."""

import contextlib
import logging
import os
import random
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from podline.runner.errors import SetupError
from podline.workers.host.address import free_port
from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT

_OBJECT_STORE_BYTES = 200 << 20  # Tensors never pass through it.
_EXIT_SECONDS = 5
_INGRESS_PORTS = 250
_CORES_PER_PROXY_THREAD = 16


def prepare_environment() -> None:
    """Call before Ray is first imported."""
    os.environ.update(EMBEDDED_RAY_ENVIRONMENT)


@contextlib.contextmanager
def embedded_ray(host: str = "127.0.0.1") -> Iterator[None]:
    """`host` is where HAProxy listens for clients."""
    import ray

    from podline.cluster.cli import loopback

    os.environ[loopback.HOST_VARIABLE] = host
    # Not in TMPDIR, which may be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="podline-", dir="/tmp") as home:
        os.environ.update(_private_proxies(Path(home)))
        strangers = set(psutil.Process().children(recursive=True))
        try:
            with _local_provider(Path(home)), _as_setup_error():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env={"worker_process_setup_hook": f"{loopback.__name__}.confine"},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            # It would scan the logs ten times a second, for a driver that doesn't want them.
            ray._private.worker.global_worker.node.kill_log_monitor(check_alive=False)
            yield
        finally:
            ours = set(psutil.Process().children(recursive=True)) - strangers
            ray.shutdown()
            for process in ours:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(list(ours), timeout=_EXIT_SECONDS)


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
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = real_home
