"""`build_app` under real Ray Serve."""

import functools
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from ray import serve

from benchmarks.resilience import crash
from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.server import podline_serve
from podline.cluster.application import build_app
from podline.cluster.cli.main import main
from podline.cluster.config.parsing import parse_config
from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse
from podline.cluster.state.registry import Registry
from podline.cluster.training import update_weights
from podline.workers.host.address import free_port
from support.adapters import comes_from, save_adapter
from support.clusters.checks import check_greedy_and_logprobs
from support.clusters.client import Client, eventually, together
from support.models import random_prompt, save_tiny_model

KEY = "for-admins"


@pytest.fixture
def ports(ray_cluster):
    http, rpc = free_port(), free_port()
    grpc_options = parse_config({"model": "any", "grpc_port": rpc}).grpc_options
    serve.start(proxy_location="HeadOnly", http_options={"port": http}, grpc_options=grpc_options)
    yield http, rpc
    serve.shutdown()


def test_an_application_of_ones_own_gives_the_models_answer(ports, tiny_settings, tiny_model):
    """Other tests have the same settings, so its programs are compiled only once."""
    serve.run(build_app(tiny_settings), name="own")
    client = Client(f"http://127.0.0.1:{ports[0]}")
    eventually(lambda: client.get("/health").ok)
    check_greedy_and_logprobs(client, tiny_model, random_prompt(0, 40))


@pytest.mark.slow
def test_changes_reach_both_ingresses_and_end_with_the_application(
    ports, tiny_settings, tiny_model, tmp_path, capsys
):
    adapter = save_adapter(tiny_model, tmp_path / "adapter", 4, ["q_proj", "lm_head"])
    versions, url = [tiny_model, save_tiny_model(tmp_path / "new", seed=1)], f"http://127.0.0.1:{ports[0]}"
    lora = {"enable_lora": True, "lora_modules": f"a={adapter}", "admin_key": KEY}
    settings = tiny_settings | lora | {"ingress_replicas": 2}
    serve.run(build_app(settings), name="administered")
    client, admin, prompt = Client(url), Client(url, KEY), random_prompt(0, 40)
    eventually(lambda: client.get("/health").ok)
    with ThreadPoolExecutor(1) as pool:
        ask = functools.partial(client.choices, prompt, logprobs=0)

        assert admin.post("/v1/load_lora_adapter", lora_name="b", lora_path=str(adapter)).ok
        for (choice,) in together(8 * [functools.partial(ask, model="b")]):
            assert comes_from(prompt, choice, tiny_model, adapter)
        with grpc.insecure_channel(f"127.0.0.1:{ports[1]}", [("grpc.enable_http_proxy", 0)]) as channel:
            codecs = GenerateRequest.SerializeToString, GenerateResponse.FromString
            sampling = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
            request = GenerateRequest(tokens={"ids": prompt}, model="a", sampling=sampling)
            answer = channel.unary_unary("/podline.v1.Podline/Generate", *codecs)(request, timeout=60)
        assert list(answer.choices[0].token_ids) == choice["token_ids"]

        def keep_asking():
            answers = [ask(n=3, temperature=1, max_tokens=40)]
            while not update.done():
                answers.append(ask(n=3, temperature=1, max_tokens=40))
            return [*answers, ask()]

        update = pool.submit(update_weights, url, versions[1], admin_key=KEY)
        for answers in together(6 * [keep_asking]):
            matches = [[all(comes_from(prompt, c, v) for c in each) for v in versions] for each in answers]
            assert all(sum(row) == 1 for row in matches) and matches[-1][1]
        assert update.result() == 1

    assert main(["status", url]) == 0
    assert "weights: version 1\n    adapters: a, b" in capsys.readouterr().out

    desired = Registry("administered").desired(tiny_settings["model"])
    assert desired.read().weights_version == 1
    serve.delete("administered")
    assert not desired.read().standing


@pytest.mark.slow
def test_300_streams_outlast_a_replica_and_serves_controller(tmp_path):
    with podline_serve(save_idle_model(tmp_path), *crash.FLAGS) as server:
        streams = crash.Streams(server)
        assert streams.lose_a_replica()
        assert streams.lose_the_controller()
