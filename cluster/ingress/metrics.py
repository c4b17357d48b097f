"""The /metrics page: vLLM's series, and ours, which exist from start-up, at 0. A tenant's come with it.

A scrape reaches any one ingress, so each counter has one source: its own ingress, or the cluster's history.
"""

import asyncio
import io
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from podline.cluster.ingress.condition import Condition
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.history import History
from podline.cluster.state.records import State
from podline.workers.protocol.kv_tiers import Tier, hit_counter
from podline.workers.protocol.replica_messages import Loss
from podline.workers.protocol.wires import MetricsShare

_INGRESS_COUNTERS = {
    "requests_migrated": "Requests that were moved because their replica was lost or left.",
    "requests_rejected": "Requests that got a 429.",
    "requests_poisonous": "Requests that were failed because they crash replicas.",
    "prefills_skipped": "Long prompts that the prefill pool was down for, or failed to run.",
}
_OF_A_TENANT = "podline:tenant_"
_TENANT_COUNTERS = {
    "requests": "A tenant's requests whose prompts were read.",
    "input_tokens": "The tokens of those prompts.",
    "cached_tokens": "Of those, the ones that were cached.",
    "output_tokens": "The tokens that were made for it.",
}
_REPLICA_COUNTERS = {
    "compiles_after_warmup": "Programs that stages compiled while serving.",
    "kv_transfers": "Prompts whose pages moved from a prefill replica to a decode replica.",
    "kv_transfer_bytes": "Bytes of KV pages that decode replicas received.",
    "kv_transfer_seconds": "Time from asking for a prompt's pages to having them, added up.",
    "kv_transfer_fallbacks": "Prompts that a decode replica computed because their pages could not be had.",
    "requests_moved_with_pages": "Requests that took their pages along from a replica that drained.",
    "kv_load_failures": "Requests whose pages from a tier, a peer or a drained replica did not arrive.",
    "kv_store_failures": "Batches of pages that could not be written to a tier.",
}
_LAG_BUCKETS = 0.005, 0.025, 0.1, 0.25, 1, 5
_QUEUE_BUCKETS = 0.001, 0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300
_LAG_PERIOD = 0.1


class LoopLag:
    def __init__(self) -> None:
        self.histogram = _histogram("event_loop_lag", "How late an ingress's event loop wakes.", _LAG_BUCKETS)

    async def measure(self) -> None:
        while True:
            due = time.monotonic() + _LAG_PERIOD
            await asyncio.sleep(_LAG_PERIOD)
            self.histogram.observe(max(time.monotonic() - due, 0))


class Metrics(Collector):
    """The series that each ingress has for itself, of one model."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._waits = _histogram("queue_time", "Time in an ingress until a replica had room.", _QUEUE_BUCKETS)
        dispatcher.placer.note_wait = self._waits.observe

    def collect(self) -> Iterator[Metric]:
        totals = {**self._dispatcher.counters, "requests_rejected": self._dispatcher.gate.rejected}
        for name, description in _INGRESS_COUNTERS.items():
            yield CounterMetricFamily(f"podline:{name}", description, totals.get(name, 0))
        queued = self._dispatcher.placer.waiting.live
        yield GaugeMetricFamily("podline:requests_queued", "Sequences that wait in an ingress.", queued)
        yield from self._waits.collect()
        accounts = dict(self._dispatcher.shares.accounts)
        batched = dict(self._dispatcher.batch_shares.accounts)
        for name, description in _TENANT_COUNTERS.items():
            counts = Counter[str]()
            for tenant, account in *accounts.items(), *batched.items():
                counts[tenant] += getattr(account.usage, name)
            yield _filled(
                CounterMetricFamily(f"{_OF_A_TENANT}{name}", description, labels=["tenant"]), counts
            )
        waiting = GaugeMetricFamily(
            f"{_OF_A_TENANT}queued", "Its sequences in an ingress.", labels=["tenant"]
        )
        yield _filled(waiting, {tenant: each.queued for tenant, each in accounts.items()})


def _histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
    return Histogram(f"podline:{name}_seconds", description, buckets=buckets, registry=None)


def labelled(families: Iterable[Metric], **labels: str | None) -> list[Metric]:
    """A label that is None is left out."""
    families, given = list(families), {name: value for name, value in labels.items() if value}
    for family in families if given else ():
        family.samples = [sample._replace(labels=given | sample.labels) for sample in family.samples]
    return families


def left_out_gauge(ingresses: int) -> Metric:
    return GaugeMetricFamily(
        "podline:ingresses_left_out", "Ingresses whose series this page lacks.", ingresses
    )


def database_gauge(fault: str) -> Metric:
    return GaugeMetricFamily("podline:database_up", "1 while changes can be stored.", not fault)


def cluster_gauges(replicas: ReplicaSet, condition: Condition) -> Iterator[Metric]:
    statuses = [replica.status for replica in replicas.connected.values()]
    leases, slots = sum(each.leases for each in statuses), sum(each.slots_used for each in statuses)
    yield GaugeMetricFamily("podline:kv_leases_open", "Sequences whose pages wait to be pulled.", leases)
    yield GaugeMetricFamily("podline:slots_used", "Slots that requests hold on the stages.", slots)
    states = [replica["state"] for replica in replicas.describe(time.monotonic())]
    counts = GaugeMetricFamily("podline:replicas", "Replicas in each state.", labels=["state"])
    yield _filled(counts, {state: states.count(state) for state in State})
    yield condition_gauge(condition)
    desired = replicas.desired
    versions = GaugeMetricFamily(
        "podline:weights_version", "The number of the current weights.", labels=["label"]
    )
    yield _filled(versions, {desired.weights.label if desired.weights else "": desired.weights_version})
    adapters = GaugeMetricFamily("podline:adapter_info", "1 for each adapter.", labels=["adapter", "label"])
    for name, each in desired.adapters.items():
        adapters.add_metric([name, each.label], 1)
    yield adapters


def condition_gauge(condition: Condition) -> Metric:
    verdict = GaugeMetricFamily("podline:condition", "1 for the model's condition.", labels=["condition"])
    return _filled(verdict, {each: each == condition for each in Condition})


def cluster_counters(history: History) -> Iterator[Metric]:
    for name, description in _REPLICA_COUNTERS.items():
        yield CounterMetricFamily(f"podline:{name}", description, history.totals.get(name, 0))
    hits = CounterMetricFamily(
        "podline:kv_tier_hit_tokens", "Tokens whose pages came from beyond the devices.", labels=["tier"]
    )
    tiers = Tier.HOST, Tier.DIR, Tier.PEER
    yield _filled(hits, {tier: history.totals.get(hit_counter(tier), 0) for tier in tiers})
    restarts = CounterMetricFamily("podline:replica_restarts", "Replicas lost, by cause.", labels=["cause"])
    yield _filled(restarts, {loss: history.losses.get(loss, 0) for loss in Loss})


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


def as_share(families: list[Metric]) -> MetricsShare:
    lines_under: dict[str, list[str]] = {}
    for line in io.StringIO(generate_latest(SimpleNamespace(collect=families.copy)).decode()):
        if line.startswith("# HELP "):
            lines = lines_under.setdefault(line, [])
        else:
            lines.append(line)
    return MetricsShare(lines_under)


def render_page(
    shares: Iterable[MetricsShare], of_the_cluster: Iterable[Metric], with_tenants: bool
) -> bytes:
    """Prometheus wants the lines of a family together, under one heading."""
    families: dict[str, dict[str, None]] = {}
    for share in (*shares, as_share(list(of_the_cluster))):
        for heading, lines in share.families.items():
            if with_tenants or not heading.startswith(f"# HELP {_OF_A_TENANT}"):
                families.setdefault(heading, {}).update(dict.fromkeys(lines))
    return "".join(heading + "".join(lines) for heading, lines in families.items()).encode()
