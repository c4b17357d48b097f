import os
import re
import signal
from importlib.metadata import distribution

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.server import podline_serve
from podline.cluster.ingress.metrics import (
    LoopLag,
    Metrics,
    as_share,
    cluster_counters,
    cluster_gauges,
    database_gauge,
    labelled,
    left_out_gauge,
    render_page,
)
from podline.cluster.ingress.overview import Condition
from podline.cluster.state.history import History
from support.clusters.client import Client, eventually, stage_pid
from support.clusters.deploy import dashboard_series
from support.clusters.made_up import View


def page_of(settings, rejected_by_ingress, history):
    view, shares = View(settings), []
    for name, rejected in rejected_by_ingress.items():
        view.dispatcher.gate.rejected = rejected
        shares.append(
            as_share(
                labelled([*Metrics(view.dispatcher).collect(), *LoopLag().histogram.collect()], ingress=name)
            )
        )
    series = [*cluster_gauges(view.replicas, Condition.STARTING), *cluster_counters(history)]
    series += left_out_gauge(0), database_gauge("")
    return list(text_string_to_metric_families(render_page(shares, series, True).decode()))


def test_a_page_has_each_ingresss_own_counts_and_the_clusters_once(tiny_settings):
    history = History(totals={"kv_transfers": 6}, losses={"hang": 2})
    families = page_of(tiny_settings, {"a": 1, 'b "\n': 2}, history)
    page = {family.name: [(s.labels, s.value) for s in family.samples] for family in families}
    assert len(page) == len(families)
    assert page["podline:requests_rejected"] == [({"ingress": "a"}, 1), ({"ingress": 'b "\n'}, 2)]
    assert page["podline:kv_transfers"] == [({}, 6)]
    assert [each for each in page["podline:replica_restarts"] if each[1]] == [({"cause": "hang"}, 2)]
    assert [each for each in page["podline:condition"] if each[1]] == [({"condition": "starting"}, 1)]


def test_the_dashboard_asks_only_for_series_that_exist(tiny_settings):
    names = {sample.name for each in page_of(tiny_settings, {None: 0}, History()) for sample in each.samples}
    ours = {name for name in names if name.startswith("podline:")}
    source = distribution("vllm").locate_file("vllm/v1/metrics/loggers.py").read_text()  # Slow to import.
    suffixes = {"gauge": "", "counter": "_total", "histogram": "_bucket"}
    vllms = {name + suffixes[kind] for kind, name in re.findall(r'_(\w+)_cls\(\s*name="(vllm:\w+)"', source)}
    assert dashboard_series() & ours
    assert dashboard_series() & vllms
    assert dashboard_series() <= ours | vllms


@pytest.mark.slow
def test_counters_and_failures_outlast_a_killed_ingress(tmp_path):
    flags = "--ingress-replicas=2", "--enforce-eager"  # Without warm-up, a replica has compiles to count.
    with podline_serve(save_idle_model(tmp_path), *flags) as server:
        client, highest = Client(server.url), {}

        def look():
            """Gives /cluster, if the proxy has chosen an ingress that lives."""
            try:
                page, cluster = client.get("/metrics"), client.get("/cluster")
            except requests.ConnectionError:
                return None
            for family in text_string_to_metric_families(page.text if page.ok else ""):
                for sample in family.samples if family.type in ("counter", "histogram") else ():
                    series = sample.name, *sample.labels.values()
                    assert sample.value >= highest.get(series, 0), series
                    highest[series] = sample.value
            return cluster.json() if cluster.ok else None

        def is_healthy_after(failures):
            cluster = look()
            return cluster and (cluster["condition"], len(cluster["failures"])) == ("healthy", failures)

        client.tokens([3])
        eventually(lambda: is_healthy_after(0) and highest["podline:compiles_after_warmup_total",])
        (replica,) = client.replicas()
        os.kill(stage_pid(replica, 0), signal.SIGKILL)
        eventually(lambda: is_healthy_after(1))

        family = psutil.Process(server.process.pid).children(recursive=True)
        next(each for each in family if ":podline:ingress" in " ".join(each.cmdline())).kill()
        eventually(lambda: is_healthy_after(2), 300)
        for cluster in (look() for _ in range(10)):
            dead, first = (each["replica"] for each in cluster["failures"])
            assert first == replica["id"] and dead.startswith("ingress-")
            assert dead not in [each["id"] for each in cluster["ingresses"]]
            assert client.metric("podline:replica_restarts_total") == 1
