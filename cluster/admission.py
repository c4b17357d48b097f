"""Who may come in, and how many at once."""

import contextlib
import hmac
import os
from collections.abc import Iterator

from podline.cluster.config import ServeConfig
from podline.cluster.fleet import Fleet
from podline.cluster.metrics import Metrics
from podline.workers.blueprint import Role
from podline.workers.protocol import Refusal


class Door:
    def __init__(self, config: ServeConfig, role: Role, fleet: Fleet, metrics: Metrics) -> None:
        keys = config.api_key or [os.environ.get("VLLM_API_KEY", "")]
        self._keys = [key.encode() for key in keys if key]
        self._config = config
        self._role = role
        self._fleet = fleet
        self._metrics = metrics
        self.sequences = 0

    def check_key(self, offered: bytes | None) -> None:
        if self._keys and not any(hmac.compare_digest(offered or b"", key) for key in self._keys):
            raise Refusal("This route needs a valid API key.", status=401)

    @contextlib.contextmanager
    def enter(self, sequences: int) -> Iterator[None]:
        """A request that is larger than the whole queue gets in when nothing else is there."""
        slots = sum(member.slots for member in self._fleet.ready(self._role))
        room = -(-slots // self._config.ingress_replicas) + self._config.max_queued_requests
        if sequences and self.sequences and self.sequences + sequences > room:
            self._metrics.count("requests_rejected")
            raise Refusal("The server's queue is full. Try again shortly.", status=429)
        self.sequences += sequences
        try:
            yield
        finally:
            self.sequences -= sequences
