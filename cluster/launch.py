"""`podline serve`: checks what it can, starts Ray and the application, and tells how they are doing."""

import contextlib
import json
import logging
import os
import shlex
import signal
import socket
import time
import urllib.request
from collections.abc import Iterator
from types import FrameType

from podline.cluster.config import ServeConfig
from podline.cluster.embedded import embedded_ray, prepare_environment
from podline.cluster.topology import Topology
from podline.cluster.tpu_discovery import discover
from podline.runner.errors import SetupError

APPLICATION = "podline"
_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 5


class _Stop(BaseException):
    """Raised in the main thread by the first Ctrl-C or SIGTERM."""


def say(text: str) -> None:
    print(text, flush=True)


def serve_until_stopped(config: ServeConfig) -> int:
    if config.address is None:
        prepare_environment()
        for port in filter(None, (config.port, config.grpc_port)):
            _require_free_port(config.host, port)
    _stop_on_signals()
    with contextlib.suppress(_Stop):
        topology = Topology.of(config)
        if config.address is None:
            _use_local_chips(topology)
        if config.address is None or topology.generating.source.commit is None:
            _check_weights(topology)
        say("Starting Ray" if config.address is None else f"Joining Ray at {config.address}")
        with embedded_ray(config.host) if config.address is None else _joined_ray(config.address):
            _stop_on_signals()  # Ray has installed a handler of its own.
            _run(config, topology)
    return 0


def _stop_on_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, signal.SIG_IGN)  # Cleaning up must not be cut short.
        raise _Stop

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, stop)


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(
            f"Can't listen on {host}:{port}: {reason}. Choose another --host or --port."
        ) from None


def _use_local_chips(topology: Topology) -> None:
    host = discover()
    topology.require_room_on(host.slice_type if host else None)
    if host:
        say(f"This is {host}")
        os.environ.update(host.environment)


def _check_weights(topology: Topology) -> None:
    from podline.runner.models.audit import audit, audit_draft

    blueprint = topology.generating
    if missing := blueprint.source.missing_files():
        say(f"Downloading {blueprint.source.name}: {', '.join(missing)}")
    audit(blueprint.source.checkpoint(), blueprint.last.model)
    if blueprint.draft_source and blueprint.last.eagle:
        audit_draft(blueprint.draft_source.checkpoint(), blueprint.last.eagle)


@contextlib.contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    import ray
    from ray import serve

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"Could not join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        with contextlib.suppress(serve.exceptions.RayServeException):  # Serve may never have started.
            serve.delete(APPLICATION, _blocking=False)
        ray.shutdown()


def _run(config: ServeConfig, topology: Topology) -> None:
    import ray
    from ray import serve

    from podline.cluster.application import assemble
    from podline.cluster.progress import Progress
    from podline.cluster.registry import Registry

    registry = Registry(APPLICATION, topology.fingerprint)
    registry.clear()
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    try:
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": config.host, "port": config.port},
            grpc_options=config.grpc_options,
        )
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        raise SetupError(f"Ray Serve could not start: {getattr(error, 'cause', error)}") from None
    target = serve.RunTarget(assemble(config, topology), name=APPLICATION)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)

    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(config.host, config.host)
    url = (
        f"http://[{host}]:{config.port}"
        if ":" in host and "[" not in host
        else f"http://{host}:{config.port}"
    )
    progress = Progress(registry, say)
    deadline = time.monotonic() + config.placement_timeout + config.startup_timeout
    while not progress.all_ready(topology) or not _healthy(url):
        progress.update(starting=True)
        if time.monotonic() > deadline:
            raise SetupError(f"The server did not start in time: {serve.status().applications[APPLICATION]}")
        time.sleep(_POLL_SECONDS)
    say(_welcome(config, url, ray._private.worker.global_worker.node.get_logs_dir_path()))
    try:
        while True:
            progress.update(starting=False)
            time.sleep(2 * _POLL_SECONDS)
    except _Stop:
        say("Stopping")
        _delete_application(config.drain_timeout + _CLOSE_SECONDS)
        raise


def _delete_application(seconds: float) -> None:
    """New requests are refused at once, and running ones have `seconds` to finish."""
    from ray import serve

    serve.delete(APPLICATION, _blocking=False)
    deadline = time.monotonic() + seconds
    while APPLICATION in serve.status().applications and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _healthy(url: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=2).close()
    except OSError:
        return False
    return True


def _welcome(config: ServeConfig, url: str, logs: str) -> str:
    model = (config.served_model_name or [config.model])[0]
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $KEY"' if config.api_key or os.environ.get("VLLM_API_KEY") else ""
    return (
        f"\nServing {config.model} at {url}\nLogs are in {logs}\nTry:\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}\n"
    )
