"""The load that a pool reports, and how pools and ingresses follow theirs."""

import math
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from ray import serve
from ray.experimental import internal_kv

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.server import podline_serve
from podline.cluster.config import autoscaling
from podline.cluster.config.autoscaling import LOAD, ingress_scaling, load_of, scale_to_load
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import Status
from support.clusters.client import Client, events, eventually
from support.models import random_prompt


@pytest.mark.parametrize(
    ("pool", "statuses", "wanted"),
    [
        (Role.DECODE, [Status(running=3)], 1),
        (Role.DECODE, [Status(running=4)], 2),
        (Role.DECODE, [Status(running=4, waiting=5), Status(running=1, kv_usage=0.9)], 5),
        (Role.DECODE, [Status(running=1), Status(running=1)], 1),
        (Role.PREFILL, [Status(running=4, waiting_tokens=128)], 1),
        (Role.PREFILL, [Status(waiting_tokens=129)], 2),
    ],
)
def test_a_pool_is_sized_by_its_slots_its_pages_or_its_prompts(tiny_settings, pool, statuses, wanted):
    spec = Pools.of(parse_config(tiny_settings | {"prefill": "pp=1", "decode": "pp=1"})).specs[pool]
    assert math.ceil(sum(load_of(status, spec) for status in statuses)) == wanted


def test_ingresses_are_sized_by_their_cpu_time_since_the_last_report(monkeypatch):
    clocks = SimpleNamespace(process_time=iter([7, 8.8, 9]).__next__, monotonic=iter([0, 2, 4]).__next__)
    monkeypatch.setattr(autoscaling, "time", clocks)
    load = autoscaling.CpuLoad()
    for wanted in (5, 1):
        context = SimpleNamespace(aggregated_metrics={LOAD: dict.fromkeys(range(3), load.measure())})
        assert scale_to_load(context)[0] == wanted


@pytest.mark.slow
def test_serve_grows_and_shrinks_the_ingresses_by_their_reported_load(ray_cluster):
    """With a deployment that only reports a load, which is quicker to start."""

    class Reporter:
        async def record_autoscaling_stats(self):
            return {LOAD: float(internal_kv._internal_kv_get(b"load"))}

    def settles_at(load, replicas):
        internal_kv._internal_kv_put(b"load", str(load))
        eventually(
            lambda: (
                serve.status().applications["pool"].deployments["Reporter"].replica_states
                == {"RUNNING": replicas}
            )
        )

    config = parse_config(
        {"model": "any", "ingress_replicas": "1:2", "upscale_delay": 0, "downscale_delay": 0}
    )
    pool = serve.deployment(Reporter, ray_actor_options={"num_cpus": 0}, **ingress_scaling(config))
    internal_kv._internal_kv_put(b"load", "0")
    serve.start(proxy_location="Disabled")
    try:
        serve.run(pool.bind(), name="pool", route_prefix=None)
        settles_at(load=30, replicas=2)
        settles_at(load=0, replicas=1)
    finally:
        serve.shutdown()


@pytest.mark.slow
def test_no_request_fails_while_a_pool_grows_loses_an_engine_and_shrinks(tiny_settings):
    flags = [f"--{name}={value}" for name, value in tiny_settings.items() if name != "model"]
    flags += ["--replicas=1:2", "--upscale-delay=1", "--downscale-delay=3"]
    with podline_serve(tiny_settings["model"], *flags) as server, ThreadPoolExecutor(8) as pool:
        client, calm, stop = Client(server.url), threading.Event(), threading.Event()

        def keep_asking(seed, until):
            prompt, options = random_prompt(seed, 20), {"max_tokens": 100, "temperature": 1, "seed": seed}
            expected, count = client.tokens(prompt, **options), 1
            while not until.is_set():
                assert client.tokens(prompt, **options) == expected
                count += 1
            return count

        clients = [pool.submit(keep_asking, seed, calm if seed else stop) for seed in range(8)]
        try:
            eventually(lambda: len(client.replicas(state="ready")) == 2, 300)
            victim = eventually(lambda: [r for r in client.replicas(state="ready") if r["running"] > 1])[0]
            os.kill(victim["pid"], signal.SIGKILL)
            eventually(lambda: client.metric("podline:requests_migrated_total") > 0)
            eventually(
                lambda: len([r for r in client.replicas(state="ready") if r["id"] != victim["id"]]) == 2, 300
            )
            calm.set()
            eventually(lambda: [replica["state"] for replica in client.replicas()] == ["ready"])
        finally:
            calm.set()
            stop.set()
        assert all(each.result() > 1 for each in clients)
        client.assert_clean()


@pytest.mark.slow
def test_a_stream_outlasts_the_growth_of_the_ingresses(tmp_path):
    """A new ingress makes Ray Serve start another HAProxy."""
    # While the second starts on the same cores, the first gets less CPU time, and so seems less loaded.
    flags = "--ingress-replicas=1:2", "--upscale-delay=1", "--downscale-delay=45"
    with podline_serve(save_idle_model(tmp_path), *flags) as server, ThreadPoolExecutor(9) as pool:
        client, calm = Client(server.url), threading.Event()

        def ingresses():
            return set(re.findall(r'ingress="(.*?)"', client.get("/metrics").text))

        def keep_asking():
            while not calm.is_set():
                assert client.post("/tokenize", prompt="w3 " * 2000).ok

        def keep_streaming():
            while not calm.is_set():
                choices = (event["choices"][0] for event in events(client.stream([3], max_tokens=2000)))
                assert sum(len(choice["token_ids"]) for choice in choices) == 2000

        clients = [pool.submit(work) for work in [keep_streaming] + 8 * [keep_asking]]
        try:
            eventually(lambda: len(ingresses()) == 2, 300)
        finally:
            calm.set()
        for each in clients:
            each.result()
        eventually(lambda: len(ingresses()) == 1)
