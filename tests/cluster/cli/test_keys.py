"""However the server is started, a key that was set is enforced, or it doesn't start."""

import grpc
import pytest
import ray
from ray import serve

from benchmarks.tools.server import podline_serve
from podline.cluster.application import bind_ingress, build_app
from podline.cluster.cli.console import open_server_warning
from podline.cluster.cli.flags import config_from
from podline.cluster.config.parsing import parse_config
from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse
from podline.cluster.ingress.keys import Keys, require_key
from podline.cluster.state.records import State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.host.address import free_port, is_loopback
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


def test_serve_that_is_told_to_listen_beyond_loopback_starts_no_ingress_without_a_key(
    ray_cluster, tiny_settings
):
    """Its proxy is switched off, so that the test opens no such port."""
    config = parse_config(tiny_settings)
    serve.start(proxy_location="Disabled", http_options={"host": "0.0.0.0", "port": 8123})
    try:
        target, registry = serve.RunTarget(bind_ingress(config), "open"), Registry("open")
        serve.run_many(
            [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
        record = eventually(registry.read)[0]
        assert record.state == State.FAILED
        assert "no API key, and Ray Serve listens on 0.0.0.0:8123 for HTTP" in record.detail
    finally:
        serve.shutdown()


@pytest.mark.parametrize("flags", ["--no-api-key", "--no_api_key", "--api-key k", "--api-key k --no-api-key"])
def test_a_key_or_the_wish_for_none_lets_an_exposed_server_start(flags):
    require_key(config := config_from(["m", *flags.split()], print), ["[::]:9000 for gRPC"])
    assert config.no_api_key == ("--no" in flags)
    if config.api_key:
        with pytest.raises(Refusal):
            Keys(config).check_key(b"")


@pytest.mark.parametrize(
    "keys", [{}, {"no-api-key": "false"}, {"admin-key": "k"}, {"require-api-key": False}]
)
def test_nothing_else_does(keys):
    require_key(config := parse_config({"model": "m"} | keys))
    with pytest.raises(SetupError, match=r"listens on \[::\]:9000 for gRPC.*no-api-key: true"):
        require_key(config, ["[::]:9000 for gRPC"])


def test_a_config_cannot_both_require_a_key_and_wish_for_none():
    with pytest.raises(SetupError, match="contradict"):
        parse_config({"model": "m", "no-api-key": True, "require-api-key": True})


def test_which_hosts_are_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.1.2.3", "::1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "0", "::", "", "10.0.0.1"]))


@pytest.mark.parametrize("empty", ["", " ", "\r\n"])
def test_an_empty_key_is_an_error_wherever_it_comes_from(empty):
    for keys in ({"api-key": empty}, {"api-key": ["k", empty]}, {"api-key": []}, {"admin-key": empty}):
        with pytest.raises(SetupError, match=r"--a\w+-key: the key is empty"):
            parse_config({"model": "m"} | keys)
    for variable in ("VLLM_API_KEY", "PODLINE_ADMIN_KEY"):
        with pytest.raises(SetupError, match=f"{variable} is empty"):
            parse_config({"model": "m", "no-api-key": True}).with_keys_from({variable: empty})


def test_a_key_that_was_saved_with_its_line_end_is_the_same_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret\r\n")
    keys = Keys(parse_config({"model": "m", "admin-key": "other\n"}))
    keys.check_key(b"secret")
    keys.check_admin_key(b"other")


@pytest.mark.parametrize(
    ("flags", "is_open"),
    [
        ("--host 0.0.0.0", True),
        ("--host 0.0.0.0 --api-key k", False),
        ("--grpc-port 9000", False),
        ("--grpc-port 9000 --address auto --no-api-key", True),
        ("--address auto --no-api-key", False),
    ],
)
def test_podline_serve_says_when_it_is_open(flags, is_open):
    assert ("open to everyone" in open_server_warning(config_from(["m", *flags.split()], print))) == is_open
