"""However the server is started, a key that was set is enforced, or it doesn't start."""

import grpc
import pytest
import ray
from ray import serve

from benchmarks.tools.server import podline_serve
from podline.cluster.application import build_app
from podline.cluster.config.parsing import parse_config
from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse
from podline.cluster.ingress.keys import Keys
from podline.runner.errors import SetupError
from podline.workers.host.address import free_port
from podline.workers.protocol.replica_messages import Refusal
from support.clusters.client import Client, eventually


@pytest.mark.slow
def test_keys_from_the_shell_of_podline_serve_reach_a_cluster_that_it_joins(
    ray_cluster, tiny_settings, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", "from-the-shell")
    monkeypatch.setenv("PODLINE_ADMIN_KEY", "for-admins")
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray._raylet.AuthenticationTokenLoader.instance().get_raw_token())
    flags, port = (
        [f"--{name}={value}" for name, value in tiny_settings.items() if name != "model"],
        free_port(),
    )
    flags += ["--address", ray.get_runtime_context().gcs_address, "--grpc-port", str(port)]
    codecs = GenerateRequest.SerializeToString, GenerateResponse.FromString
    try:
        with (
            podline_serve(tiny_settings["model"], *flags) as server,
            grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            eventually(lambda: Client(server.url).get("/health").ok)
            assert Client(server.url).post("/v1/completions", prompt="a").status_code == 401
            assert len(Client(server.url, "from-the-shell").tokens("a")) == 12
            assert Client(server.url, "for-admins").post("/admin/weights").status_code == 400
            generate = channel.unary_unary("/podline.v1.Podline/Generate", *codecs)
            with pytest.raises(grpc.RpcError) as raised:
                generate(GenerateRequest(text="a"), timeout=60)
            assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert generate(
                GenerateRequest(text="a"), 60, [("authorization", "Bearer from-the-shell")]
            ).choices
    finally:
        serve.shutdown()


def test_a_key_from_the_environment_of_build_app_reaches_the_ingress(tiny_settings, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-the-builder")
    config = build_app(tiny_settings)._bound_deployment.init_args[0]
    monkeypatch.delenv("VLLM_API_KEY")
    Keys(config).check_key(b"from-the-builder")
    with pytest.raises(Refusal, match="API key"):
        Keys(config).check_key(b"")


def test_a_config_that_requires_a_key_takes_the_ingresss_own_or_does_not_start(tiny_settings, monkeypatch):
    config = parse_config(tiny_settings | {"require-api-key": True})
    with pytest.raises(SetupError, match="There is no API key"):
        Keys(config)
    monkeypatch.setenv("VLLM_API_KEY", "where-ray-started")
    with pytest.raises(Refusal, match="API key"):
        Keys(config).check_key(b"")
