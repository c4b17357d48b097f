"""The process: reads its settings from stdin, reports on a pipe, and ends when its caller does."""

import contextlib
import os
import select
import signal
import sys
import threading
import time

import msgspec

from podline.cluster.cli.flags import config_from
from podline.cluster.cli.main import do_without_torch
from podline.cluster.cli.reaper import reaped_folder
from podline.cluster.config.parsing import flag_of, parse_config
from podline.cluster.config.serve import ServeConfig
from podline.cluster.offline.messages import Description, Event, Invocation, LaunchFailed, Note
from podline.runner.errors import SetupError

_POLL_SECONDS = 0.2
_ORPHAN_SECONDS = 10


def main(pipe: int, caller: int) -> int:
    def report(event: Event) -> None:
        with contextlib.suppress(BrokenPipeError):  # The caller has gone, and there is still cleaning to do.
            os.write(pipe, msgspec.json.encode(event) + b"\n")

    def say(text: str) -> None:
        report(Note(text))

    os.set_inheritable(pipe, False)
    if not (line := sys.stdin.buffer.readline()):
        return 1
    invocation = msgspec.json.decode(line, type=Invocation)
    threading.Thread(target=_end_with, args=(caller,), name="caller", daemon=True).start()
    try:
        words, keys = invocation.words or [], invocation.keys
        config = _made_private(config_from(words, say) if keys is None else parse_config(keys, say))
        do_without_torch()
        from podline.cluster.cli.launch import run_on_ray
        from podline.cluster.config.made_with import made_with
        from podline.cluster.config.pools import Pools
        from podline.cluster.control.launch import Launch, pools_of

        def run(launch: Launch, models: list[Pools]) -> None:
            from podline.cluster.offline.server.private import PrivateServer  # It imports Ray.

            with reaped_folder() as folder:
                private = PrivateServer(launch, folder, report, is_for_llm=keys is not None)
                private.run(models[0].generating)

        def describe(models: list[Pools]) -> None:
            report(Description(made_with(config, models)))

        if keys and config.models:
            raise SetupError("An LLM has one model. For several, use `podline run-batch` or a server.")
        if invocation.describe_only:
            describe(pools_of(config))
        else:
            run_on_ray(config, run, say, describe)
    except SetupError as error:
        report(LaunchFailed(str(error)))
        return 1
    return 0


def _made_private(config: ServeConfig) -> ServeConfig:
    if given := sorted(config.model_fields_set & {"host", "port", "grpc_port"}):
        raise SetupError(f"Offline work opens no port, so leave out {', '.join(map(flag_of, given))}.")
    if given := sorted(config.model_fields_set & {"database", "fresh", "file_store", "response_retention"}):
        raise SetupError(f"Offline work keeps no state, so leave out {', '.join(map(flag_of, given))}.")
    if config.tenants:
        raise SetupError("Offline work has one user, so leave out `tenants`.")
    return config.with_private_keys()


def _end_with(caller: int) -> None:
    """Its end closes stdin, unless it has left a fork that holds the pipe. Hence the second test."""
    while os.getppid() == caller and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)  # Its reapers see to the rest.


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
