"""The /metrics page: vLLM's series, and ours, each of which exists from start-up, at 0."""

import io
import time
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from podline.cluster.ingress.admission import AdmissionController
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.records import State
from podline.workers.protocol.wires import MetricsShare

_COUNTERS = {
    "compiles_after_warmup": "Programs that stages compiled while serving.",
    "requests_migrated": "Requests that were moved because their replica was lost or left.",
    "requests_rejected": "Requests that got a 429.",
    "prefills_skipped": "Long prompts that the prefill pool was down for, or failed to run.",
    "kv_transfers": "Prompts whose pages moved from a prefill replica to a decode replica.",
    "kv_transfer_bytes": "Bytes of KV pages that decode replicas received.",
    "kv_transfer_seconds": "Time from asking for a prompt's pages to having them, added up.",
    "kv_transfer_fallbacks": "Prompts that a decode replica computed because their pages could not be had.",
}
# The rest of ours describe the replicas, and are the same on every ingress.
_COUNTED_BY_EACH_INGRESS = ("requests_migrated", "requests_rejected", "prefills_skipped")


class Metrics(Collector):
    def __init__(self, replicas: ReplicaSet, dispatcher: Dispatcher, admission: AdmissionController) -> None:
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._admission = admission

    def page(self) -> bytes:
        return generate_latest(REGISTRY) + generate_latest(self)

    def share(self, ingress: str) -> MetricsShare:
        """For a page of several ingresses, on which a label tells their own series apart."""
        families: dict[str, list[str]] = {}
        for family in (*REGISTRY.collect(), *self.collect()):
            ours = family.name.removeprefix("podline:")
            if ours == family.name or ours in _COUNTED_BY_EACH_INGRESS:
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
        statuses = [replica.status for replica in list(self._replicas.connected.values())]
        leases = sum(status.leases for status in statuses)
        yield GaugeMetricFamily("podline:kv_leases_open", "Prompts whose pages wait to be pulled.", leases)
        slots = sum(status.slots_used for status in statuses)
        yield GaugeMetricFamily("podline:slots_used", "Slots that requests hold on the stages.", slots)
        replicas = GaugeMetricFamily("podline:replicas", "Replicas in each state.", labels=["state"])
        states = [replica["state"] for replica in self._replicas.describe(time.monotonic())]
        for state in State:
            replicas.add_metric([state], states.count(state))
        yield replicas


def merge_shares(shares: Sequence[MetricsShare]) -> bytes:
    """A line without an ingress's label comes from the first share that has its series."""
    families: dict[str, dict[str, str]] = {}
    for share in shares:
        for heading, lines in share.families.items():
            merged = families.setdefault(heading, {})
            for line in lines:
                merged.setdefault(line.rpartition(" ")[0], line)
    return "".join(heading + "".join(lines.values()) for heading, lines in families.items()).encode()
