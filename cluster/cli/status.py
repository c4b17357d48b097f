"""`podline status`: a running server's /cluster, for people."""

import os
from collections.abc import Container, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from podline.cluster.cli.remote import Refused, Remote, printable
from podline.cluster.config.serve import key_in
from podline.runner.errors import SetupError

_FAILURES_SHOWN = 5
_ROLLOUT_LINES = {"progress": "Progress", "cause": "Cause", "refused": "A later config was refused"}


def show_status(url: str, api_key: str | None, model: str | None) -> int:
    """The exit code is 0 if /health answers 200, as it does for a degraded or a paused server too."""
    key = key_in(os.environ, "VLLM_API_KEY") if api_key is None else api_key.strip()
    url = (remote := Remote(url, key)).url
    try:
        cluster = remote.call(
            "GET", "/cluster" if model is None else f"/cluster?{urlencode({'model': model})}"
        )
    except Refused as error:
        if error.status == 404 and model is not None:
            raise
        hint = (" It refused the key." if key else " Give --api-key.") if error.status == 401 else ""
        raise SetupError(f"{url}/cluster answered {error.status} {error.reason}.{hint}") from None
    try:
        lines = list(_describe(cluster, url))
    except (LookupError, TypeError):
        raise SetupError(f"What answers at {url}/cluster is no server of this release of Podline.") from None
    print(*map(printable, lines), sep="\n")
    return 0 if cluster["healthy"] else 1


def _describe(cluster: dict[str, Any], url: str) -> Iterator[str]:
    is_sum = "model" not in cluster
    subject = f"The server of {len(cluster['models'])} models" if is_sum else cluster["model"]
    yield f"{subject} at {url} is {cluster['condition'].replace('_', ' ')}"
    yield from _describe_reasons(cluster, with_models=is_sum)
    for model in cluster["models"] if is_sum else ():
        name = model["served_model_name"]
        source = f" ({model['model']})" * (model["model"] != name)
        yield f"{name}{source} is {model['condition'].replace('_', ' ')}"
        yield from _describe_reasons(model, but=cluster["reasons"])
        yield from _describe_replicas(model, [each for each in cluster["replicas"] if each["model"] == name])
    if not is_sum:
        yield from _describe_replicas(cluster, cluster["replicas"])
    if cluster["rollout"] and cluster["rollout"]["summary"]:
        yield from _describe_rollout(cluster["rollout"])
    if failures := cluster["failures"]:
        yield "Latest failures:"
    for failure in failures[:_FAILURES_SHOWN]:
        age = timedelta(seconds=int(failure["seconds_ago"]))
        yield f"  {_model_of(failure)}{failure['replica']}, {age} ago: {failure['cause']}"


def _model_of(entry: dict[str, Any]) -> str:
    return f"{entry['model']}: " if entry.get("model") else ""


def _describe_reasons(
    judged: dict[str, Any], with_models: bool = False, but: Container[object] = ()
) -> Iterator[str]:
    for reason in (each for each in judged["reasons"] if each not in but):
        text = " ".join(filter(None, (reason["replica"], reason["text"])))
        yield f"  ! {_model_of(reason) * with_models}{text}"


def _describe_rollout(rollout: dict[str, Any]) -> Iterator[str]:
    yield rollout["summary"]
    if rollout["state"] != "done":
        yield from (f"  {line}" for line in rollout["changes"])
    for key, label in _ROLLOUT_LINES.items():
        if rollout[key]:
            first, *rest = rollout[key].split("\n")
            yield f"  {label}: {first}"
            yield from (f"    {line}" for line in rest)


def _describe_replicas(model: dict[str, Any], replicas: list[dict[str, Any]]) -> Iterator[str]:
    for replica in replicas:
        yield from _describe_replica(replica, bool(model["old_pools"] and replica["revision"]))


def _describe_replica(replica: dict[str, Any], with_revision: bool) -> Iterator[str]:
    load = f"{replica['running']} running, {replica['waiting']} waiting, KV {replica['kv_usage']:.0%} full"
    detail = load if replica["state"] in ("ready", "draining") else replica["detail"]
    revision = f", revision {replica['revision']}" * with_revision
    yield f"  {replica['id']} ({replica['role']}{revision}) {replica['state']}: {detail}"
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
