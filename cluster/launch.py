"""`podline serve`: checks what it can, starts or joins Ray, and runs the application until a signal."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from types import FrameType

from podline.cluster.config import ServeConfig
from podline.cluster.embedded import embedded_ray, prepare_environment
from podline.cluster.progress import say
from podline.cluster.topology import Topology
from podline.cluster.tpu_discovery import discover
from podline.cluster.vetting import vet_adapter
from podline.runner.errors import SetupError
from podline.workers.address import host_and_port, listen


class _Stop(BaseException):
    """Raised in the main thread by the first Ctrl-C or SIGTERM."""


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
        if config.address is None:
            for module in config.lora_modules:
                vet_adapter(module, topology.generating)
        say("Starting Ray" if config.address is None else f"Joining Ray at {config.address}")
        from podline.cluster.console import run_application  # Ray reads its environment on import.

        with embedded_ray(config.host) if config.address is None else _joined_ray(config.address):
            _stop_on_signals()  # Ray has installed a handler of its own.
            run_application(config, topology)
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
        listen(host, port).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(
            f"Can't listen on {host_and_port(host, port)}: {reason}. Choose another --host or --port."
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

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"Could not join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
