"""Who may come in, and how many at once."""

import asyncio
import contextlib
import hmac
import os
from collections.abc import AsyncIterator

from podline.cluster.config.serve import ServeConfig
from podline.cluster.routing.replica_set import ReplicaSet
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import Refusal

STOPPING = "The server is stopping."


class AdmissionController:
    def __init__(self, config: ServeConfig, role: Role, replicas: ReplicaSet) -> None:
        config = config.with_keys_from(os.environ)
        if config.require_api_key and not config.api_key:
            raise SetupError(
                "There is no API key, and require-api-key is set. Set VLLM_API_KEY where Ray starts."
            )
        self._keys = [os.fsencode(key) for key in config.api_key]
        self._admin_key = os.fsencode(config.admin_key or "")
        self._config = config
        self._role = role
        self._replicas = replicas
        self._open = asyncio.Event()
        self._open.set()
        self._held = 0
        self.sequences = 0
        self.rejected = 0

    @property
    def has_admin_key(self) -> bool:
        return bool(self._admin_key)

    def check_key(self, offered: bytes) -> None:
        if self._keys and not _is_among(offered, [*self._keys, self._admin_key]):
            raise Refusal("This route needs a valid API key.", status=401)

    def check_admin_key(self, offered: bytes) -> None:
        if not _is_among(offered, [self._admin_key]):
            raise Refusal("This route needs the admin key.", status=401)

    def hold(self, held: bool) -> None:
        """Whole requests wait here, so that all of one's prompts, choices and beams get the same weights."""
        if held:
            self._open.clear()
        else:
            self._open.set()

    @property
    def quiet(self) -> bool:
        return not self._open.is_set() and self.sequences == self._held

    @contextlib.asynccontextmanager
    async def enter(self, sequences: int) -> AsyncIterator[None]:
        """A request that is larger than the whole queue gets in when nothing else is there."""
        if sequences and self._replicas.desired.stop_at is not None:
            raise Refusal(STOPPING, status=503)
        slots = sum(replica.slots for replica in self._replicas.ready(self._role))
        room = -(-slots // max(len(self._replicas.ingresses), 1)) + self._config.max_queued_requests
        if sequences and self.sequences and self.sequences + sequences > room:
            self.rejected += 1
            raise Refusal("The server's queue is full. Try again shortly.", status=429)
        self.sequences += sequences
        try:
            await self._wait_out_hold(sequences)
            yield
        finally:
            self.sequences -= sequences

    async def _wait_out_hold(self, sequences: int) -> None:
        self._held += sequences
        try:
            while sequences and not self._open.is_set():
                await self._open.wait()
        finally:
            self._held -= sequences


def _is_among(offered: bytes, keys: list[bytes]) -> bool:
    return any(key and hmac.compare_digest(offered, key) for key in keys)
