"""A private Ray on this machine, which listens on loopback only and contacts nothing outside."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from podline.runner.errors import SetupError
from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT

_OBJECT_STORE_BYTES = 200 << 20  # Tensors never pass through it.
_EXIT_SECONDS = 5


def prepare_environment() -> None:
    """Call before Ray is first imported."""
    os.environ.update(EMBEDDED_RAY_ENVIRONMENT)


@contextlib.contextmanager
def embedded_ray(host: str = "127.0.0.1") -> Iterator[None]:
    """`host` is where the gRPC port for clients goes."""
    import ray

    from podline.cluster.cli import loopback

    os.environ[loopback.HOST_VARIABLE] = host
    with tempfile.TemporaryDirectory(prefix="podline-") as home:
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
