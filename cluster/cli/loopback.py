"""Keeps an embedded Ray's servers off the network. Ray runs `confine` as each of its workers starts."""

import os
from typing import Any

from grpc.aio._server import Server

from podline.workers.host.address import host_and_port

HOST_VARIABLE = "PODLINE_HOST"


def confine() -> None:
    """Ray Serve opens its gRPC ports on every interface, and has no option for it.

    A replica's private port goes on loopback, and the public one wherever the HTTP port is.
    """
    add_port = Server.add_insecure_port

    def add_confined_port(server: Any, address: str) -> int:
        port = address.rpartition(":")[2]
        host = "127.0.0.1" if port == "0" else os.environ[HOST_VARIABLE]
        return add_port(server, host_and_port(host, port))

    Server.add_insecure_port = add_confined_port
