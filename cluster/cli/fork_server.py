"""Imports vLLM and JAX once, while an embedded Ray starts, and forks ingresses, engines and stages from that.

Each would take ten seconds of CPU and a gigabyte to do it for itself. Ray starts their processes by the
command in `py_executable`, which here only asks for a fork, and then lives for as long as the fork does.
As a script, this file is both of those.
"""

import contextlib
import json
import os
import runpy
import shlex
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path


def start_fork_server(folder: Path, environment: Mapping[str, str]) -> str:
    """Returns the `py_executable`. The folder is a reaped one, with which the server and its forks end."""
    with socket.create_server(path := f"{folder}/forks", family=socket.AF_UNIX, backlog=256) as listening:
        subprocess.Popen(
            [sys.executable, "-P", __file__, "serve", str(listening.fileno())],
            env=os.environ | environment,
            pass_fds=[listening.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # If it fails, the workers start by themselves and say why.
            start_new_session=True,  # A Ctrl-C is the command's to handle.
        )
    return shlex.join([sys.executable, "-P", "-S", __file__, "ask", path])


def _ask(path: str, *command: str) -> None:
    with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
        server.connect(path)
        server.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
        if server.recv(1):
            server.recv(1)  # It returns when the fork has ended.
            return
    os.execv(sys.executable, [sys.executable, *command])


class _Fork(socketserver.StreamRequestHandler):
    server: "_Server"

    def handle(self) -> None:
        os.setpgid(0, 0)  # When a worker ends, Ray ends its whole process group.
        self.server.socket.close()
        sys.argv, environment = json.loads(self.rfile.readline())
        os.environ.clear()
        os.environ.update(environment)
        self.wfile.write(b"+")
        threading.Thread(target=self._end_with_the_asker, name="asker", daemon=True).start()
        runpy.run_path(sys.argv[0], run_name="__main__")

    def _end_with_the_asker(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.recv(1)
        os._exit(1)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = sys.maxsize

    def __init__(self, descriptor: int) -> None:
        super().__init__("", _Fork, bind_and_activate=False)
        self.socket.close()
        self.socket = socket.socket(fileno=descriptor)


def _serve(descriptor: str) -> None:
    from podline.workers.host.heap import lasting_objects

    # Ray reads the environment on import, and so has to wait for a worker's. vLLM does without it.
    sys.modules["ray"] = None  # type: ignore[assignment]
    with lasting_objects():
        import podline.workers.engine.preload
        import podline.workers.stage.worker  # noqa: F401  JAX starts no thread until it is first used.
    del sys.modules["ray"]
    _Server(int(descriptor)).serve_forever()


if __name__ == "__main__":
    (_ask if sys.argv[1] == "ask" else _serve)(*sys.argv[2:])
