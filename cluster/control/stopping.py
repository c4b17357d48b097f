"""Ends a server's requests, before the server itself ends."""

import time
from dataclasses import replace

from podline.cluster.state.registry import Registry

CLOSE_SECONDS = 5
_POLL_SECONDS = 0.25


def end_requests(registry: Registry, seconds: float) -> None:
    """Serve would answer new requests with 404, and cut running streams with no word."""
    stop_at, deadline = time.time() + seconds, time.monotonic() + seconds + CLOSE_SECONDS
    for model in registry.catalog.read().listings:
        registry.desired(model).amend(lambda now: replace(now, stop_at=min(now.stop_at or stop_at, stop_at)))
    while time.monotonic() < deadline:
        records = registry.read("")
        has_stopped = all(each.sync_status.stopped for record in records for each in record.reports.values())
        if has_stopped and not any(record.owes_usage for record in records):
            break
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # Their last events are still on their way through the proxy.
