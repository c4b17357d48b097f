"""A replica's view of its model's other replicas."""

import logging
import time

from podline.cluster.state.records import Record
from podline.cluster.state.registry import Registry

logger = logging.getLogger("ray.serve")


class Peers:
    """For one thread."""

    def __init__(self, registry: Registry, own: Record, timeout: float) -> None:
        self._registry, self._own, self._timeout = registry, own, timeout
        self._beats: dict[str, tuple[int, float]] = {}  # each peer's last, and when it was first seen

    def living(self) -> list[Record] | None:
        """None if the store doesn't answer."""
        own, now, known = self._own, time.monotonic(), self._beats
        try:
            peers = [each for each in self._registry.read(own.model) if each.role and each.id != own.id]
        except Exception as error:
            logger.warning("Could not read the peers' records: %r", error)
            return None
        self._beats = {
            each.id: last if (last := known.get(each.id)) and last[0] == each.beat else (each.beat, now)
            for each in peers
        }
        return [each for each in peers if now - self._beats[each.id][1] <= self._timeout]
