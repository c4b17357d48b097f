"""Checks what it can, starts or joins Ray, and runs a server until a signal."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from podline.cluster.cli.embedded import embedded_ray
from podline.cluster.cli.fork_server import start_fork_servers
from podline.cluster.cli.progress import say
from podline.cluster.cli.reaper import reaped_folder
from podline.cluster.config.pools import Pools, require_room_on
from podline.cluster.config.serve import ServeConfig
from podline.cluster.config.vetting import vet_weights
from podline.cluster.control.launch import Launch, pools_of
from podline.cluster.tpu.discovery import discover
from podline.runner.errors import SetupError
from podline.workers.host.address import host_and_port, listen
from podline.workers.host.chips import note_local_chips
from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT
from podline.workers.host.heap import lasting_objects
from podline.workers.host.libtpu import require_libtpu_for_chips
from podline.workers.sources.source import ModelSource

Say = Callable[[str], None]


class _Stop(BaseException):
    """Raised in the main thread by the first Ctrl-C or SIGTERM."""


def serve_until_stopped(config: ServeConfig) -> int:
    if config.address is None:
        for port in filter(None, (config.port, config.grpc_port)):
            _require_free_port(config.host, port)

    def run(launch: Launch, models: list[Pools]) -> None:
        from podline.cluster.cli.console import run_application  # Ray reads its environment on import.

        run_application(launch)

    run_on_ray(config, run, say)
    return 0


def run_on_ray(
    config: ServeConfig,
    run: Callable[[Launch, list[Pools]], None],
    say: Say,
    on_pools: Callable[[list[Pools]], None] = lambda models: None,
) -> None:
    """Until a signal."""
    if config.address is None:
        os.environ.update(EMBEDDED_RAY_ENVIRONMENT)  # Ray reads it when it is first imported.
        note_local_chips()
    _stop_on_signals()
    with contextlib.suppress(_Stop), reaped_folder() as folder:
        launcher = start_fork_servers(folder) if config.address is None else None
        with lasting_objects():
            on_pools(models := pools_of(config))
            for each, pools in zip(config.each_model, models, strict=True):
                notes = pools.notes
                notes += [f"--max-model-len is {pools.generating.limits.max_model_len}"] * (
                    each.max_model_len == "auto"
                )
                for note in notes:
                    say(f"{each.names[0]}: {note}" if config.models else note)
            if config.tenants and config.api_key:
                say("With `tenants`, an API key gets in only if one of them has its digest.")
            if config.address is None:
                _use_local_chips(models, say)
            downloads = [_get_weights(config, pools, say) for pools in models]
            launch = Launch.of(config, models, is_commands=True)
            say("Starting Ray" if config.address is None else f"Joining Ray at {config.address}")
            import podline.cluster.application  # noqa: F401  Here, where no garbage is collected.

        with embedded_ray(config.host, launcher) if config.address is None else joined_ray(config.address):
            _stop_on_signals()  # Ray has installed a handler of its own.
            for await_weights in downloads:
                await_weights()
            run(launch, models)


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


def _use_local_chips(models: list[Pools], say: Say) -> None:
    require_libtpu_for_chips()
    host = discover()
    require_room_on(host.slice_type if host else None, models)
    if host:
        say(f"This is {host}")
        os.environ.update(host.environment)
        if (
            used := sum(pools.chips_on(host.slice_type) for pools in models)
        ) < host.slice_type.chips_per_host:
            say(f"Only {used} of its {host.slice_type.chips_per_host} chips are in use. -tp takes more.")


def _get_weights(config: ServeConfig, pools: Pools, say: Say) -> Callable[[], None]:
    """Weights that are here are checked at once. Others download while Ray starts; the result waits."""
    source = pools.generating.source
    if pools.generating.has_dummy_weights or (config.address is not None and source.is_on_hub):
        return lambda: None  # There are none, or each of the cluster's hosts downloads its own.
    if not (missing := source.missing_files()):
        vet_weights(pools.generating)
        return lambda: None
    say(f"Downloading {source.name}: {', '.join(missing)}")
    # If it fails, the check tries again and says why. It is a daemon, so that Ctrl-C needn't wait for it.
    download = threading.Thread(target=_download, args=(source,), name="download", daemon=True)
    download.start()

    def finish() -> None:
        download.join(config.startup_timeout)
        if download.is_alive():
            raise SetupError(f"{source.name} did not download within {config.startup_timeout:g} s.")
        vet_weights(pools.generating)

    return finish


def _download(source: ModelSource) -> None:
    with contextlib.suppress(SetupError):
        source.checkpoint()


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"Could not join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
