"""`podline status`: a running server's /cluster, for people."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from podline.cluster.cli.remote import Refused, Remote, printable
from podline.cluster.config.serve import key_in
from podline.runner.errors import SetupError

_FAILURES_SHOWN = 5


def show_status(url: str, api_key: str | None) -> int:
    """The exit code is 0 if /health answers 200, as it does for a degraded or a paused server too."""
    key = key_in(os.environ, "VLLM_API_KEY") if api_key is None else api_key.strip()
    url = (remote := Remote(url, key)).url
    try:
        cluster = remote.call("GET", "/cluster")
    except Refused as error:
        hint = (" It refused the key." if key else " Give --api-key.") if error.status == 401 else ""
        raise SetupError(f"{url}/cluster answered {error.status} {error.reason}.{hint}") from None
    try:
        lines = list(_describe(cluster, url))
    except (LookupError, TypeError):
        raise SetupError(f"What answers at {url}/cluster is no server of this release of Podline.") from None
    print(*map(printable, lines), sep="\n")
    return 0 if cluster["healthy"] else 1


def _describe(cluster: dict[str, Any], url: str) -> Iterator[str]:
    yield f"{cluster['model']} at {url} is {cluster['condition'].replace('_', ' ')}"
    for reason in cluster["reasons"]:
        yield "  ! " + " ".join(filter(None, (reason["replica"], reason["text"])))
    for replica in cluster["replicas"]:
        yield from _describe_replica(replica)
    if failures := cluster["failures"]:
        yield "Latest failures:"
    for failure in failures[:_FAILURES_SHOWN]:
        age = timedelta(seconds=int(failure["seconds_ago"]))
        yield f"  {failure['replica']}, {age} ago: {failure['cause']}"


def _describe_replica(replica: dict[str, Any]) -> Iterator[str]:
    load = f"{replica['running']} running, {replica['waiting']} waiting, KV {replica['kv_usage']:.0%} full"
    detail = load if replica["state"] in ("ready", "draining") else replica["detail"]
    yield f"  {replica['id']} ({replica['role']}) {replica['state']}: {detail}"
    if replica["state"] == "starting" and replica["last_failure"]:
        yield f"    after a failure: {replica['last_failure']}"
    if replica["weights_version"]:
        yield f"    weights: version {replica['weights_version']}"
    if replica["adapters"]:
        yield f"    adapters: {', '.join(replica['adapters'])}"
    for name, cause in replica["adapter_errors"].items():
        yield f"    lacks the adapter {name}: {cause}"
    for stage in replica["stages"]:
        first, end = stage["layers"]
        hosts = (f"pid {h['pid']} on {h['node']} ({' '.join(h['devices'])})" for h in stage["hosts"])
        yield f"    layers {first}-{end - 1}  {', '.join(hosts)}"
