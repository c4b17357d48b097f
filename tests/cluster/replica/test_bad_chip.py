"""Under `podline serve` and with the default interval, the controller replaces a replica on a bad chip."""

import time

import pytest

from benchmarks.tools.server import podline_serve
from podline.cluster.state.records import TAKEN_OUT
from support.clusters.client import Client, eventually, stage_pid
from support.models import random_prompt


@pytest.mark.slow
def test_a_faulty_replica_is_out_within_a_minute_and_is_replaced(tiny_model, compile_cache, bad_chips):
    flags = "--replicas 3 -tp 2 --dtype float32 --max-num-seqs 4 --max-num-batched-tokens 32 --no-api-key"
    with podline_serve(str(tiny_model), *flags.split(), "--compile-cache", compile_cache) as server:
        client, prompt = Client(server.url), random_prompt(0, 20)
        eventually(lambda: len(client.replicas(state="ready")) == 3)
        expected, victim, planted_at = client.tokens(prompt), client.replicas()[0], time.monotonic()
        (bad_chips / str(stage_pid(victim, 0))).touch()
        (out,) = eventually(lambda: client.replicas(id=victim["id"], state="failed", epoch=1), 60)
        print(f"taken out after {time.monotonic() - planted_at:.0f} s: {out['detail']}")
        assert out["detail"].startswith(TAKEN_OUT)
        eventually(lambda: len(client.replicas(state="ready", epoch=0)) == 3)
        print(f"replaced after {time.monotonic() - planted_at:.0f} s")
        assert [client.tokens(prompt, cache_salt=str(salt)) for salt in range(6)] == [expected] * 6
        assert client.metric("podline:replica_restarts_total", cause="probe") == 1
