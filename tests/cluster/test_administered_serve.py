"""Administration under real Ray Serve, with two ingresses and gRPC."""

import functools
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from benchmarks.server import free_port, podline_serve
from podline.cluster.cli import main
from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse
from podline.cluster.training import update_weights
from support.adapters import comes_from, save_adapter
from support.client import Client, together
from support.models import random_prompt, save_tiny_model

KEY = "for-admins"


@pytest.mark.slow
def test_changes_reach_both_ingresses(tiny_settings, tiny_model, tmp_path, monkeypatch, capsys):
    adapter = save_adapter(tiny_model, tmp_path / "adapter", 4, ["q_proj", "lm_head"])
    versions, port = [tiny_model, save_tiny_model(tmp_path / "new", seed=1)], free_port()
    flags = [f"--{name}={value}" for name, value in tiny_settings.items() if name != "model"]
    flags += ["--ingress-replicas=2", f"--grpc-port={port}", "--enable-lora", f"--lora-modules=a={adapter}"]
    monkeypatch.setenv("PODLINE_ADMIN_KEY", KEY)
    with podline_serve(str(tiny_model), *flags) as server, ThreadPoolExecutor(8) as pool:
        client, admin, prompt = Client(server.url), Client(server.url, KEY), random_prompt(0, 40)
        ask = functools.partial(client.choices, prompt, logprobs=0)

        assert admin.post("/v1/load_lora_adapter", lora_name="b", lora_path=str(adapter)).ok
        for (choice,) in together(8 * [functools.partial(ask, model="b")]):
            assert comes_from(prompt, choice, tiny_model, adapter)
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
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

        update = pool.submit(update_weights, server.url, versions[1])
        for answers in together(6 * [keep_asking]):
            matches = [[all(comes_from(prompt, c, v) for c in each) for v in versions] for each in answers]
            assert all(sum(row) == 1 for row in matches) and matches[-1][1]
        assert update.result() == 1

        assert main(["status", server.url]) == 0
        assert "weights: version 1\n    adapters: a, b" in capsys.readouterr().out
        assert KEY not in (console := server.console.read_text()) and "Traceback" not in console
