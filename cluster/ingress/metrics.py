"""The /metrics page: vLLM's series, and ours, each of which exists from start-up, at 0."""

import asyncio
import io
import time
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from prometheus_client import REGISTRY, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from podline.cluster.routing.admission import Admission
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.records import State
from podline.workers.protocol.kv_tiers import Tier, hit_counter
from podline.workers.protocol.replica_messages import Loss
from podline.workers.protocol.wires import MetricsShare

_COUNTERS = {
    "compiles_after_warmup": "Programs that stages compiled while serving.",
    "requests_migrated": "Requests that were moved because their replica was lost or left.",
    "requests_rejected": "Requests that got a 429.",
    "requests_poisonous": "Requests that were failed because they crash replicas.",
    "prefills_skipped": "Long prompts that the prefill pool was down for, or failed to run.",
    "kv_transfers": "Prompts whose pages moved from a prefill replica to a decode replica.",
    "kv_transfer_bytes": "Bytes of KV pages that decode replicas received.",
    "kv_transfer_seconds": "Time from asking for a prompt's pages to having them, added up.",
    "kv_transfer_fallbacks": "Prompts that a decode replica computed because their pages could not be had.",
    "requests_moved_with_pages": "Requests that took their pages along from a replica that drained.",
    "kv_load_failures": "Requests whose pages from a tier, a peer or a drained replica did not arrive.",
    "kv_store_failures": "Batches of pages that could not be written to a tier.",
}
# These describe the replicas, and are the same on every ingress.
_OF_THE_REPLICAS = (
    "podline:compiles",
    "podline:kv_",
    "podline:slots_used",
    "podline:replicas",
    "podline:requests_moved",
)
_LAG_BUCKETS = 0.005, 0.025, 0.1, 0.25, 1, 5
_QUEUE_BUCKETS = 0.001, 0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300
_LAG_PERIOD = 0.1


class Metrics(Collector):
    def __init__(self, replicas: ReplicaSet, dispatcher: Dispatcher, admission: Admission) -> None:
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._admission = admission
        self._lag = _histogram("event_loop_lag", "How late an ingress's event loop wakes.", _LAG_BUCKETS)
        self._waits = _histogram("queue_time", "Time in an ingress until a replica had room.", _QUEUE_BUCKETS)
        dispatcher.placer.note_wait = self._waits.observe

    async def measure_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_PERIOD
            await asyncio.sleep(_LAG_PERIOD)
            self._lag.observe(max(time.monotonic() - due, 0))

    def page(self) -> bytes:
        return generate_latest(REGISTRY) + generate_latest(self)

    def share(self, ingress: str) -> MetricsShare:
        """For a page of several ingresses, on which a label tells their own series apart."""
        families: dict[str, list[str]] = {}
        for family in (*REGISTRY.collect(), *self.collect()):
            if not family.name.startswith(_OF_THE_REPLICAS):
                family.samples = [s._replace(labels=s.labels | {"ingress": ingress}) for s in family.samples]
            text = generate_latest(SimpleNamespace(collect=[family].copy))
            for line in io.StringIO(text.decode()):
                if line.startswith("# HELP "):
                    lines = families[line] = []
                else:
                    lines.append(line)
        return MetricsShare(families)

    def collect(self) -> Iterator[Metric]:
        totals = {
            **self._replicas.counters,
            **self._dispatcher.counters,
            "requests_rejected": self._admission.rejected,
        }
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"podline:{name}", description, totals.get(name, 0))
        hits = CounterMetricFamily(
            "podline:kv_tier_hit_tokens", "Tokens whose pages came from beyond the devices.", labels=["tier"]
        )
        for tier in Tier.HOST, Tier.DIR, Tier.PEER:
            hits.add_metric([tier], totals.get(hit_counter(tier), 0))
        yield hits
        statuses = [replica.status for replica in list(self._replicas.connected.values())]
        leases = sum(status.leases for status in statuses)
        yield GaugeMetricFamily("podline:kv_leases_open", "Sequences whose pages wait to be pulled.", leases)
        slots = sum(status.slots_used for status in statuses)
        yield GaugeMetricFamily("podline:slots_used", "Slots that requests hold on the stages.", slots)
        replicas = GaugeMetricFamily("podline:replicas", "Replicas in each state.", labels=["state"])
        states = [replica["state"] for replica in self._replicas.describe(time.monotonic())]
        for state in State:
            replicas.add_metric([state], states.count(state))
        yield replicas
        restarts = CounterMetricFamily(
            "podline:replica_restarts", "Replicas lost, by cause.", labels=["cause"]
        )
        for loss in Loss:
            restarts.add_metric([loss], self._replicas.losses[loss])
        yield restarts
        queued = len(self._dispatcher.placer.waiting)
        yield GaugeMetricFamily("podline:requests_queued", "Sequences that wait in an ingress.", queued)
        yield from (*self._lag.collect(), *self._waits.collect())


def _histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
    return Histogram(f"podline:{name}_seconds", description, buckets=buckets, registry=None)


def merge_shares(shares: Sequence[MetricsShare]) -> bytes:
    """A line without an ingress's label comes from the first share that has its series."""
    families: dict[str, dict[str, str]] = {}
    for share in shares:
        for heading, lines in share.families.items():
            merged = families.setdefault(heading, {})
            for line in lines:
                merged.setdefault(line.rpartition(" ")[0], line)
    return "".join(heading + "".join(lines.values()) for heading, lines in families.items()).encode()
