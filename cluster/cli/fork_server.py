"""Starts an embedded Ray's workers as forks of two servers, which import what the workers need only once.

One has Ray Serve, for its controller and proxies. The other has vLLM and JAX too, which take each ingress,
engine and stage ten seconds of CPU and a gigabyte, and it imports them while Ray starts. As a script, this
file is those servers, and also Ray's launcher of workers, which lives for as long as its fork does.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import os
import runpy
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from podline.workers.host.environment import FORK_VARIABLE, MODEL_FORK, SERVE_FORK, VLLM_ENVIRONMENT
from podline.workers.host.heap import lasting_objects

# What each imports at once, and what it imports when it knows its workers' environment, which Ray reads.
_SERVERS = {
    SERVE_FORK: ((), ("ray.serve._private.controller", "ray.serve._private.proxy")),
    MODEL_FORK: (
        ("podline.workers.engine.preload", "podline.workers.stage.worker"),
        ("ray.serve._private.replica", "podline.cluster.application"),
    ),
}
# vLLM imports these wherever they are installed, for GPUs and for audio, and does without them elsewhere.
_UNUSED = "b12x", "triton", "triton_kernels", "scipy"
_FOLDER_VARIABLE = "PODLINE_FORK_SERVERS"
_ASK_SECONDS = 10


def start_fork_servers(folder: Path) -> str:
    """Returns the launcher's path. The folder is a reaped one, with which the servers and their forks end."""
    os.environ[_FOLDER_VARIABLE] = str(folder)
    for name in _SERVERS:
        with socket.create_server(str(folder / name), family=socket.AF_UNIX, backlog=256) as listening:
            subprocess.Popen(
                [sys.executable, "-P", __file__, "--serve", name, str(listening.fileno())],
                env=os.environ | VLLM_ENVIRONMENT,
                pass_fds=[listening.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # If it fails, the workers start by themselves and say why.
                start_new_session=True,  # A Ctrl-C is the command's to handle.
            )
    return __file__


def _launch(command: list[str], context: dict[str, Any]) -> None:
    """Ray's own launcher imports all of Ray, only to do what this does for a runtime env of variables."""
    os.environ.update(context.get("env_vars", {}))
    if (name := os.environ.get(FORK_VARIABLE)) in _SERVERS:
        script = list(itertools.dropwhile(lambda word: word.startswith("-"), command))
        with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
            server.connect(f"{os.environ[_FOLDER_VARIABLE]}/{name}")
            server.sendall(json.dumps([script, dict(os.environ)]).encode() + b"\n")
            if server.recv(1):
                server.recv(1)  # It returns when the fork has ended.
                return
    os.execv(sys.executable, [sys.executable, *command])


class _Fork(socketserver.BaseRequestHandler):
    server: "_Server"

    def handle(self) -> None:
        os.setpgid(0, 0)  # When a worker ends, Ray ends its whole process group.
        self.server.socket.close()
        self.request.settimeout(None)
        self.request.sendall(b"+")
        threading.Thread(target=self._end_with_the_launcher, name="launcher", daemon=True).start()
        runpy.run_path(sys.argv[0], run_name="__main__")

    def _end_with_the_launcher(self) -> None:
        with contextlib.suppress(OSError):
            self.request.recv(1)
        os._exit(1)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    """No module that it imports starts a thread, so a fork is safe."""

    max_children = sys.maxsize

    def __init__(self, name: str, descriptor: str) -> None:
        super().__init__("", _Fork, bind_and_activate=False)
        self.socket.close()
        self.socket = socket.socket(fileno=int(descriptor))
        self._ray_settings: dict[str, str] | None = None
        early, self._late = _SERVERS[name]
        _import(early, without=("ray", *_UNUSED))

    def process_request(self, request: Any, address: Any) -> None:
        """A worker whose settings differ from the first one's is refused, and starts by itself."""
        request.settimeout(_ASK_SECONDS)
        with request.makefile() as lines:
            sys.argv, environment = json.loads(lines.readline())
        os.environ.clear()
        os.environ.update(environment)
        settings = {name: value for name, value in environment.items() if name.startswith("RAY_")}
        if self._ray_settings is None:
            self._ray_settings = settings
            _import(self._late)
        if settings == self._ray_settings:
            super().process_request(request, address)
        else:
            self.shutdown_request(request)


def _import(modules: tuple[str, ...], without: tuple[str, ...] = ()) -> None:
    sys.modules.update(dict.fromkeys(without))  # type: ignore[arg-type]
    with lasting_objects():
        for module in modules:
            importlib.import_module(module)
    for module in without:
        del sys.modules[module]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serve", nargs=2, metavar=("NAME", "DESCRIPTOR"))
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    ours, worker = parser.parse_known_args()
    _Server(*ours.serve).serve_forever() if ours.serve else _launch(worker, ours.context)
