"""This process's end of `jax.experimental.transfer`."""

from typing import Any

import jax
from jax.experimental import transfer

from podline.workers.host.address import host_and_port

# A CPU is fastest with chunks that stay in its cache. Each of a TPU's has to be fetched from the chip first.
_CPU_CHUNK, _TPU_CHUNK = 4 << 20, 64 << 20


def start_server(ip: str, transports: int = 1, client: Any = None) -> transfer.TransferServer:
    address, client = host_and_port(ip, 0), client or jax.local_devices()[0].client
    chunk = _TPU_CHUNK if client.platform == "tpu" else _CPU_CHUNK
    return transfer.start_transfer_server(client, address, [address] * transports, transfer_size=chunk)
