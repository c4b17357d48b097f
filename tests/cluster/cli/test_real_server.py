"""`podline serve` as users run it: the real model, real Ray Serve, two stages, HTTP and gRPC."""

import ipaddress
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import openai
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.tools.server import podline_serve
from podline.cluster.cli.main import main
from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse
from podline.workers.host.address import free_port
from support.clusters.client import Client, events, eventually
from support.clusters.deploy import dashboard_series
from support.models import REAL_MODEL, assert_greedy

KEY, GRPC_PORT = "s3cret-key", free_port()
AUTHORIZED = [("authorization", f"Bearer {KEY}")]
PROMPT = "The three primary colours are"


@pytest.fixture(scope="module")
def server(compile_cache):
    """RAY_TMPDIR keeps its logs for the last test. Pytest's own folders are too deep for Ray's sockets."""
    limits = "--max-num-seqs", "4", "--max-num-batched-tokens", "16", "--max-model-len", "4096"
    flags = "-pp", "2", "--dtype", "float32", "--api-key", KEY, "--grpc-port", str(GRPC_PORT)
    flags += "--enable-request-id-headers", "--drain-timeout", "3", "--compile-cache", compile_cache
    with tempfile.TemporaryDirectory(dir="/tmp") as logs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", logs)
        with podline_serve(REAL_MODEL, *flags, *limits) as server:
            yield server


@pytest.fixture(scope="module")
def client(server):
    return Client(server.url, KEY)


@pytest.fixture(scope="module")
def rpc(server):
    codecs = GenerateRequest.SerializeToString, GenerateResponse.FromString
    with grpc.insecure_channel(f"127.0.0.1:{GRPC_PORT}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield (
            channel.unary_unary("/podline.v1.Podline/Generate", *codecs),
            channel.unary_stream("/podline.v1.Podline/GenerateStream", *codecs),
        )


def test_vllm_is_imported_once_and_not_by_the_command(server):
    command = psutil.Process(server.process.pid)
    processes = [command, *command.children(recursive=True)]
    with_torch = [each for each in processes if any("libtorch" in m.path for m in each.memory_maps())]
    (origin,) = (each for each in with_torch if each.parent() == command)
    forks = origin.children()  # the ingress, the engine and two stages
    assert len(forks) == 4 and set(forks) == set(with_torch) - {origin}
    assert len({os.getpgid(each.pid) for each in with_torch}) == 5  # or Ray would end them together
    assert origin.num_threads() == 1  # or it would not be safe to fork


def test_the_openai_client_gets_the_models_own_answer(server, client):
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).chat.completions
    request = {
        "model": REAL_MODEL,
        "messages": [{"role": "user", "content": "Name a colour."}],
        "temperature": 0,
    }
    whole = chat.create(**request, max_tokens=16, extra_body={"return_token_ids": True})
    assert_greedy(REAL_MODEL, whole.prompt_token_ids, whole.choices[0].token_ids)
    pieces = [
        chunk.choices[0].delta.content or "" for chunk in chat.create(**request, max_tokens=16, stream=True)
    ]
    assert "".join(pieces) == whole.choices[0].message.content
    client.assert_clean()


def test_the_console_shows_progress_and_a_line_to_try(server):
    console = server.console.read_text()
    assert "compiling" in console and f"curl {server.url}/v1/chat/completions" in console
    assert KEY not in console and "Traceback" not in console


def test_what_clients_and_monitors_expect(client):
    response = client.get(f"/v1/models/{REAL_MODEL}")
    assert response.json()["id"] == REAL_MODEL and len(response.raw.headers.getlist("X-Request-Id")) == 1
    assert client.metric("http_requests_total", handler="/v1/models/{name:path}", status="2xx") == 1
    with grpc.insecure_channel(f"127.0.0.1:{GRPC_PORT}", [("grpc.enable_http_proxy", 0)]) as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest(), timeout=60).status == HealthCheckResponse.SERVING
        watch = health.Watch(HealthCheckRequest(service="podline.v1.Podline"), timeout=60)
        assert next(watch).status == HealthCheckResponse.SERVING and watch.cancel()


def test_without_an_admin_key_there_are_no_admin_routes(client):
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/admin/weights", "/admin/profile"):
        assert client.post(route).status_code == 404


def test_status(server, capsys):
    assert main(["status", server.url, "--api-key", KEY]) == 0
    assert "layers 19-29" in capsys.readouterr().out
    assert main(["status", server.url]) == 1
    assert "--api-key" in capsys.readouterr().err


def test_everything_listens_and_connects_on_loopback_only(server):
    def is_loopback(address):
        ip = ipaddress.ip_address(address.ip)
        return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback

    for process in psutil.Process(server.process.pid).children(recursive=True):
        for connection in process.net_connections("inet"):
            assert all(map(is_loopback, filter(None, [connection.laddr, connection.raddr]))), (
                process.cmdline()
            )


def test_haproxy_holds_both_ports_and_keeps_its_files_to_itself(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    proxy = max((each for each in family if each.name() == "haproxy"), key=psutil.Process.create_time)
    ports = {each.laddr.port for each in proxy.net_connections() if each.status == psutil.CONN_LISTEN}
    assert ports == {int(server.url.rpartition(":")[2]), GRPC_PORT}
    sockets = {each.laddr for each in proxy.net_connections("unix") if each.laddr}
    assert sockets and all(path.startswith("/tmp/podline-") for path in sockets)


def test_idle_connections_outlast_a_load_balancers_600_seconds(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    words = next(each for each in family if each.name() == "haproxy").cmdline()
    seconds = re.findall(
        r"timeout (?:http-keep-alive|client) (\d+)s", Path(words[words.index("-f") + 1]).read_text()
    )
    assert len(seconds) >= 2 and min(map(int, seconds)) > 600


def test_the_dashboards_series_exist(client):
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    assert dashboard_series() <= {sample.name for family in families for sample in family.samples}


def test_grpc_gives_the_same_tokens_as_http(client, rpc):
    sampling = {"max_tokens": 10, "temperature": 0.8, "seed": 4, "logprobs": 2, "logit_bias": {28: -5.0}}
    expected = client.complete(PROMPT, **sampling)
    unary, streaming = rpc
    events = list(streaming(GenerateRequest(text=PROMPT, sampling=sampling), metadata=AUTHORIZED, timeout=60))
    choices = [choice for event in events for choice in event.choices]
    assert [token for choice in choices for token in choice.token_ids] == expected["token_ids"]
    assert (events[-1].usage.completion_tokens, choices[-1].finish_reason) == (10, "length")

    request = GenerateRequest(tokens={"ids": expected["prompt_token_ids"]}, sampling=sampling)
    (choice,) = unary(request, metadata=AUTHORIZED, timeout=60).choices
    assert choice.text == expected["text"]
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(
        expected["logprobs"]["token_logprobs"], abs=1e-3
    )


@pytest.mark.parametrize(
    ("request_fields", "metadata", "code"),
    [
        ({"text": "a"}, [], grpc.StatusCode.UNAUTHENTICATED),
        ({}, AUTHORIZED, grpc.StatusCode.INVALID_ARGUMENT),
        ({"tokens": {"ids": [10**7]}}, AUTHORIZED, grpc.StatusCode.INVALID_ARGUMENT),
        ({"text": "a", "sampling": {"n": 9999}}, AUTHORIZED, grpc.StatusCode.INVALID_ARGUMENT),
        ({"text": "a", "model": "another"}, AUTHORIZED, grpc.StatusCode.NOT_FOUND),
    ],
)
def test_grpc_status_codes(rpc, request_fields, metadata, code):
    unary, streaming = rpc
    for call in (unary, lambda *arguments, **options: list(streaming(*arguments, **options))):
        with pytest.raises(grpc.RpcError) as raised:
            call(GenerateRequest(**request_fields), metadata=metadata, timeout=60)
        assert raised.value.code() == code


def test_cancelling_a_deadline_and_a_disconnect_each_free_the_request(client, rpc):
    unary, streaming = rpc
    endless = GenerateRequest(text=PROMPT, sampling={"max_tokens": 4000, "ignore_eos": True})
    before = client.metric("vllm:generation_tokens_total")
    for _ in range(20):  # Now and then, the cancel comes while a message is being written.
        stream = streaming(endless, metadata=AUTHORIZED)
        next(stream)
        stream.cancel()
    client.assert_clean()
    with pytest.raises(grpc.RpcError) as raised:
        unary(endless, metadata=AUTHORIZED, timeout=1)
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    client.assert_clean()
    for stream in (False, True):
        with client.abandon(PROMPT, max_tokens=4000, stream=stream):
            eventually(lambda: client.metric("podline:slots_used"))
        client.assert_clean()
    assert client.metric("vllm:generation_tokens_total") - before < 4000


def test_the_example_client(client):
    example = Path(__file__).parents[3] / "examples/grpc_client.py"
    command = [sys.executable, example, f"127.0.0.1:{GRPC_PORT}", PROMPT]
    printed = subprocess.check_output(command, env=os.environ | {"VLLM_API_KEY": KEY}, text=True, timeout=60)
    assert printed.startswith(client.complete(PROMPT)["text"])


def test_ctrl_c_ends_requests_with_a_word_and_leaves_no_process_nor_a_prompt_or_key_in_the_logs(
    server, client
):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    next(stream := events(client.stream(PROMPT, max_tokens=4000)))
    server.process.send_signal(signal.SIGINT)
    eventually(lambda: client.get("/health").status_code == 503)
    assert client.post("/v1/completions", prompt=PROMPT).status_code == 503
    error = list(stream)[-1]["error"]
    assert (error["code"], error["message"]) == (503, "The server is stopping.")
    assert server.process.wait(90) == 0
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    logs = Path(server.console.read_text().partition("Logs are in ")[2].splitlines()[0])
    assert (logs / "raylet.out").exists()
    for log in filter(Path.is_file, logs.rglob("*")):
        assert KEY.encode() not in log.read_bytes() and PROMPT.encode() not in log.read_bytes(), log
