"""Turns Google Cloud's notice that this host is about to go into a drain of its Ray node.

A replica hears of that from Ray, lets its requests finish or move, and builds its pipeline elsewhere.
"""

import http.client
import logging
import os
import threading
import time
from collections.abc import Callable

from podline.workers.host.chips import count_tpu_chips
from podline.workers.host.metadata import HOST_VARIABLE, read_metadata

logger = logging.getLogger(__name__)

_POLL_SECONDS, _RETRY_SECONDS = 1, 10
# By the metadata's key: the value that is a notice, and the least time that is left after it.
_NOTICES = {"preempted": ("TRUE", 30), "maintenance-event": ("TERMINATE_ON_HOST_MAINTENANCE", 60)}


def heed_preemption_notices() -> None:
    """A host without chips may not be on Google Cloud, so it asks only a service that it has been told of."""
    if count_tpu_chips() or os.environ.get(HOST_VARIABLE):
        for key in _NOTICES:
            threading.Thread(target=await_notice, args=(key, _drain), name=key, daemon=True).start()


def await_notice(key: str, act: Callable[[str, float], None]) -> None:
    """Ends once `act` has been given the reason and the deadline, and has not failed."""
    notice, seconds = _NOTICES[key]
    deadline, has_warned = None, False
    while True:
        try:
            if deadline or read_metadata(f"instance/{key}") == notice:
                deadline = deadline or time.time() + seconds - _POLL_SECONDS
                return act(f"Google Cloud says that {key} is {notice}", deadline)
        except (OSError, http.client.HTTPException, RuntimeError) as error:
            if not has_warned:
                logger.warning("Could not heed the metadata's %s, and will keep trying: %r", key, error)
            has_warned = True
            time.sleep(0 if deadline else _RETRY_SECONDS)
        time.sleep(_POLL_SECONDS)


def _drain(reason: str, deadline: float) -> None:
    import ray
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    node_id, gcs = ray.get_runtime_context().get_node_id(), ray._private.worker.global_worker.gcs_client
    try:
        gcs.drain_node(
            node_id, DRAIN_NODE_REASON_PREEMPTION, reason, int(deadline * 1000), timeout=_RETRY_SECONDS
        )
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"Ray did not drain the node: {error}") from None
