"""Every file in deploy/, as far as it can be checked without Google Cloud, Kubernetes or Docker."""

import json
import math
import re
import subprocess
import tomllib
from itertools import filterfalse
from pathlib import Path

import pytest
import ray
import yaml
from ray._private import ray_constants
from ray.autoscaler._private import constants as autoscaler_constants
from ray.autoscaler._private.gcp.node_provider import GCPNodeProvider
from ray.autoscaler._private.providers import _get_default_config
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from podline.cluster import application
from podline.cluster.cli.flags import config_from
from podline.cluster.config.parsing import parse_config, refuse_misread_ranges
from podline.cluster.config.pools import Pools
from podline.cluster.database.connection import url_for
from podline.cluster.planner import report
from podline.cluster.planner.emit import Purchase, write_deployment
from podline.cluster.planner.needs import Needs
from podline.cluster.tpu.slices import SliceType
from podline.runner.errors import SetupError
from podline.workers.host.environment import HAPROXY_ENVIRONMENT
from support.cloud.google_cloud import assert_google_takes
from support.clusters.deploy import DEPLOY, alert_queries, dashboard_queries

ROOT = DEPLOY.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# With the fewest slices of each type, and the most that a roll-out can need.
EXAMPLES = {
    "one-host": {"v6e-8": (1, 2)},
    "pipeline": {"v6e-16": (2, 4)},
    "disaggregated": {"v6e-16": (3, 8)},
}
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def pools_of(tmp_path):
    """Slices depend on a model's shape and not on its name, so nothing is downloaded."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return lambda settings: Pools.of(parse_config(settings | {"model": str(tmp_path), "tokenizer": None}))


@pytest.fixture
def emit(tmp_path, pools_of):
    def write(settings, folder="out", **capacity):
        config = parse_config({"model": "org/model"} | settings)
        return write_deployment(tmp_path / folder, config, [pools_of(settings)], Purchase(**capacity))

    return write


def load(path):
    return yaml.safe_load(path.read_text())


def checked_cluster(path):
    """Ray's validator takes any slice type and any node_config, so those are ours to check."""
    validate_config(cluster := prepare_config(load(path)))
    assert set(cluster) >= set(_get_default_config({"type": "gcp"}))  # An external provider gets no defaults.
    assert re.fullmatch("[a-z][a-z0-9-]{0,33}[a-z0-9]", cluster["cluster_name"])
    head = cluster["available_node_types"]["head"]["node_config"]
    assert_google_takes(head, "compute v1", {"$ref": "Instance"})
    for node in slice_nodes(GCPNodeProvider.fillout_available_node_types_resources(cluster)).values():
        assert_google_takes(node["node_config"], "tpu v2alpha1", {"$ref": "Node"})
        slice_type = SliceType.parse(accelerator := node["node_config"]["acceleratorType"])
        assert accelerator == slice_type.cloud_name
        assert node["resources"] == {"TPU": slice_type.chips_per_host, slice_type.head_resource: 1}
    return cluster


def slice_nodes(cluster):
    return {name: node for name, node in cluster["available_node_types"].items() if name != "head"}


def slice_counts(path):
    nodes = slice_nodes(checked_cluster(path))
    return {name: (node["min_workers"], node["max_workers"]) for name, node in nodes.items()}


def checked_arguments(serve_config):
    assert set(serve_config) <= set(ServeDeploySchema.model_fields)  # Serve ignores other keys.
    assert serve_config["controller_options"] == {"runtime_env": {"env_vars": HAPROXY_ENVIRONMENT}}
    assert serve_config["http_options"]["keep_alive_timeout_s"] > 600  # Google's load balancer needs that.
    [app] = ServeDeploySchema.model_validate(serve_config).applications
    assert app.import_path == f"{application.__name__}:{application.build_app.__name__}"
    assert not parse_config(app.args).model_fields_set & {"host", "port", "grpc_port", "address", "api_key"}
    assert "no-api-key" not in app.args
    return app.args


def assert_installable(paths):
    folders = PROJECT["tool"]["setuptools"]["package-dir"].values()
    needed = {*folders, PROJECT["project"]["readme"], "pyproject.toml", "requirements.txt", "setup.py"}
    assert set(paths) == needed
    assert all((ROOT / path).exists() for path in paths)


def assert_extras_exist(text):
    [extras] = re.findall(r"'\.\[(.*?)\]'", text)
    assert {"tpu"} <= set(extras.split(",")) <= set(PROJECT["project"]["optional-dependencies"])
    assert re.findall(r"--group (\w+)", text) == list(PROJECT["dependency-groups"])
    assert PROJECT["dependency-groups"]["tpu"] == PROJECT["project"]["optional-dependencies"]["tpu"]


def test_no_file_goes_unchecked():
    found = {str(path.relative_to(DEPLOY)) for path in DEPLOY.rglob("*") if path.is_file()}
    pairs = {f"{example}/{name}.yaml" for example in EXAMPLES for name in ("cluster", "serve")}
    assert found == {
        *pairs,
        "Dockerfile",
        "grafana/alerts.yaml",
        "grafana/dashboard.json",
        "kuberay/rayservice.yaml",
    }


@pytest.mark.parametrize(("example", "slices"), EXAMPLES.items())
def test_an_example_is_valid_and_is_what_emit_writes(emit, example, slices):
    assert slice_counts(DEPLOY / example / "cluster.yaml") == slices
    arguments = checked_arguments(load(DEPLOY / example / "serve.yaml"))
    *for_ray_up, service = emit(arguments, example, spot=example == "disaggregated")
    for path in for_ray_up:
        assert path.read_text() == (DEPLOY / example / path.name).read_text()
    if example == "pipeline":
        assert service.read_text() == (DEPLOY / "kuberay/rayservice.yaml").read_text()


def test_the_autoscaler_outlasts_any_number_of_errors():
    start = load(DEPLOY / "pipeline/cluster.yaml")["head_start_ray_commands"][-1]
    assert " AUTOSCALER_MAX_NUM_FAILURES=inf ray start " in start
    assert hasattr(autoscaler_constants, "AUTOSCALER_MAX_NUM_FAILURES")


def test_set_up_installs_the_checkout():
    cluster = checked_cluster(DEPLOY / "pipeline/cluster.yaml")
    assert_installable([path for path in cluster["file_mounts"].values() if path != "~/.podline.env"])
    assert_extras_exist("\n".join(cluster["setup_commands"]))
    for command in (command for key in cluster if key.endswith("_commands") for command in cluster[key]):
        subprocess.run(["bash", "-n", "-c", f"({command})"], check=True, timeout=30)


@pytest.mark.parametrize(
    ("settings", "slices"),
    [
        ({"tpu": "v6e-8", "tensor-parallel-size": 2, "pipeline-parallel-size": 4}, {"v6e-8": (1, 2)}),
        ({"tpu": "v6e-8", "tensor-parallel-size": 4, "replicas": "1:5"}, {"v6e-8": (1, 3)}),
        ({"tpu": "v6e-8", "replicas": "0:2"}, {"v6e-8": (0, 3)}),
        ({"tpu": "v5e-16", "pipeline-parallel-size": 2, "replicas": 2}, {"v5e-16": (4, 6)}),
        (
            {"tpu": "v6e-16", "prefill": "tpu=v5p-8,pp=2", "decode": "replicas=1:3"},
            {"v5p-8": (2, 4), "v6e-16": (1, 4)},
        ),
    ],
)
def test_emit_asks_for_the_slices_that_the_pools_need(emit, settings, slices):
    assert slice_counts(emit(settings)[0]) == slices


def test_the_head_has_a_core_for_each_engine_and_ingress(emit):
    cluster = checked_cluster(emit({"tpu": "v6e-8", "replicas": "1:50", "ingress-replicas": "2:20"})[0])
    assert cluster["available_node_types"]["head"]["node_config"]["machineType"] == "n2-standard-80"


def test_emit_keeps_settings_as_they_are_and_leaves_out_keys(emit):
    settings = {
        "tpu": "v6e-8",
        "replicas": "1:4",
        "ingress-replicas": "64",
        "tokenizer": "0123",
        "served-model-name": ["no", "1e3", "a: b # {c}", "模型"],
        "chat-template": "{% for m in messages %}\n\n  {{ m.content }} $(id)\n{% endfor %}\n",
        "override-generation-config": {"temperature": 1e-5},
        "enable-prefix-caching": False,
        "compile-cache": "/shared/xla",
        "enable-lora": True,
        "lora-modules": [{"name": "sql", "path": "/shared/sql", "base-model-name": "no"}],
    }
    keys = {"api-key": "hunter2", "admin-key": "hunter22", "database": "postgresql://hunter2@127.0.0.1/db"}
    cluster, serve, _ = emit(settings | keys | {"port": 9000}, folder="My Models: " + "é_x" * 30)
    checked_cluster(cluster)
    assert checked_arguments(load(serve)) == {"model": "org/model", "require-api-key": True} | settings
    assert load(serve)["http_options"] == {"host": "0.0.0.0", "port": 9000, "keep_alive_timeout_s": 620}
    assert "hunter2" not in cluster.read_text() + serve.read_text()


@pytest.mark.parametrize(("saved", "code"), [("", 1), ("VLLM_API_KEY=", 1), ("VLLM_API_KEY='a $b'", 0)])
def test_ray_does_not_start_without_a_key(tmp_path, saved, code):
    check = load(DEPLOY / "pipeline/cluster.yaml")["head_start_ray_commands"][0]
    (tmp_path / ".podline.env").write_text(saved)
    ended = subprocess.run(
        ["/bin/bash", "-c", check], env={"HOME": tmp_path}, capture_output=True, timeout=30
    )
    assert (ended.returncode, b"Save a VLLM_API_KEY" in ended.stdout) == (code, bool(code))


@pytest.mark.parametrize(("saved", "code"), [("", 1), ("PODLINE_DATABASE=postgresql://127.0.0.1/db", 0)])
def test_ray_does_not_start_without_the_database_that_was_planned(emit, tmp_path, saved, code):
    cluster, *_ = emit({"tpu": "v6e-8", "database": "postgresql://127.0.0.1/db"})
    (tmp_path / ".podline.env").write_text(saved)
    check = load(cluster)["head_start_ray_commands"][1]
    ended = subprocess.run(
        ["/bin/bash", "-c", check], env={"HOME": tmp_path}, capture_output=True, timeout=30
    )
    assert (ended.returncode, b"Save a PODLINE_DATABASE" in ended.stdout) == (code, bool(code))


@pytest.fixture
def emit_models(tmp_path, pools_of):
    def write(models, **shared):
        entries = [{"model": str(tmp_path), "served-model-name": f"m{n}"} | m for n, m in enumerate(models)]
        config = parse_config(shared | {"models": entries})
        pools = list(map(Pools.of, config.models))
        return config, *write_deployment(tmp_path / "out", config, pools, Purchase())

    return write


def test_models_share_hosts_and_the_spare_slices_of_a_roll_out(emit_models):
    small = {"tpu": "v6e-8", "tensor-parallel-size": 2}
    large = [{"replicas": "1:3", "pipeline-parallel-size": 2}, {"replicas": "0:1"}]
    _, cluster, *_ = emit_models([*large, *4 * [small]], tpu="v6e-16")
    assert slice_counts(cluster) == {"v6e-16": (2, 9), "v6e-8": (1, 2)}
    assert load(cluster)["max_workers"] == 11


def test_the_head_has_memory_for_every_front_end_of_two_sets_of_ingresses(pools_of):
    pools = pools_of({"tpu": "v6e-8"})
    one, fifty = (Needs.of(count * [pools], 20) for count in (1, 50))
    front_end = pools.generating.last.model.vocab_size * 2.5 / (1 << 20)
    more = 49 * (2 + 2 * 20 * front_end)
    # Each of the two sums is rounded up.
    assert fifty.head_gib - one.head_gib in (math.floor(more), math.ceil(more))
    assert 49 * 2 * 20 * front_end > 2


def test_emit_keeps_each_models_settings(emit_models):
    models = [
        {"drain-timeout": 20, "replicas": "0:2"},  # That is the default, and not the server's.
        {"prefill": "pp=2", "decode": "replicas=1:4", "max-model-len": 512},
        {"compile-cache": "/own"},
    ]
    shared = {
        "tpu": "v6e-8",
        "drain-timeout": 5,
        "root-path": "/llm",
        "max-model-len": 4096,
        "ingress-replicas": 2,
    }
    config, cluster, serve, _ = emit_models(models, database="postgresql://me:hunter2@127.0.0.1/db", **shared)
    refuse_misread_ranges(arguments := checked_arguments(load(serve)))
    emitted = parse_config(arguments)
    cache = {"compile_cache": "/var/cache/podline/xla"}
    assert [each.settings for each in emitted.models] == [cache | each.settings for each in config.models]
    assert (emitted.drain_timeout, emitted.ingress_replicas) == (5, config.ingress_replicas)
    assert "hunter2" not in cluster.read_text() + serve.read_text()


def test_an_open_server_is_emitted_only_when_it_is_asked_for(emit):
    cluster, serve, _ = emit({"tpu": "v6e-8", "no-api-key": True})
    assert load(cluster)["head_start_ray_commands"][0] == "ray stop"
    assert load(serve)["applications"][0]["args"]["no-api-key"] is True


@pytest.mark.parametrize(
    ("flags", "capacity"),
    [
        ("--flex-start", Purchase(flex_start=True)),
        ("--queued --reservation 123", Purchase(False, "123", False, True)),
    ],
)
def test_plan_emits_the_capacity_that_it_is_given(plan, llama_70b, tmp_path, monkeypatch, flags, capacity):
    monkeypatch.setattr(report, "has_libtpu", lambda: False)
    assert plan(llama_70b, "--tpu", "v6e-16", *flags.split(), "--emit", tmp_path / "out")[0] == 0
    validate_config(cluster := prepare_config(load(tmp_path / "out/cluster.yaml")))
    assert slice_nodes(cluster)["v6e-16"]["node_config"].items() >= capacity.node_config().items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--spot"], "for the files of --emit"),
        (["--spot", "--flex-start"], "only one of"),
        (["--reservation", ""], "--reservation takes a name"),
        (["--reservation", "a\n$(id)"], "--reservation takes a name"),
    ],
)
def test_plan_refuses_capacity_that_can_not_be_had(plan, llama_70b, flags, message):
    code, _, errors = plan(llama_70b, "--tpu", "v6e-16", *flags)
    assert code == 1 and message in errors


def test_emit_says_that_a_folder_stays_behind(emit, tmp_path):
    assert "Put it on every host" in emit({"model": str(tmp_path), "tpu": "v6e-8"})[1].read_text()


def test_emit_overwrites_nothing(emit):
    cluster, serve, service = emit({"tpu": "v6e-8"})
    assert emit({"tpu": "v6e-8"}) == [cluster, serve, service]
    cluster.unlink()
    serve.write_text("mine")
    with pytest.raises(SetupError, match=r"serve\.yaml exists"):
        emit({"tpu": "v6e-8"})
    assert serve.read_text() == "mine"
    assert not cluster.exists()


@pytest.mark.parametrize(
    ("settings", "folder", "message"),
    [
        ({}, "out", "needs a type of slice"),
        ({"tpu": "v6e-8", "otlp-traces-endpoint": "https://me:hunter2@127.0.0.1"}, "out", "has a password"),
        ({"tpu": "v6e-8"}, "config.json", "Could not write"),
    ],
)
def test_emit_refuses_with_the_cause(emit, settings, folder, message):
    with pytest.raises(SetupError, match=message):
        emit(settings, folder)


def by_kind(path):
    return {each["kind"]: each for each in yaml.safe_load_all(path.read_text())}


@pytest.fixture(params=["example", "7x"])
def kubernetes(request, emit):
    if request.param == "example":
        return by_kind(DEPLOY / "kuberay/rayservice.yaml")
    serve, service = emit(
        {"tpu": "tpu7x-16", "tensor-parallel-size": 8, "data-parallel-size": 2, "replicas": "1:3"}
    )
    assert serve.name == "serve.yaml"
    return by_kind(service)


@pytest.mark.parametrize(
    ("purchase", "label"),
    [
        ({"spot": True}, {"gke-spot": "true"}),
        ({"flex_start": True}, {"gke-flex-start": "true"}),
        ({"reservation": "projects/p/locations/z/reservations/123"}, {"reservation-name": "123"}),
    ],
)
def test_a_ray_service_has_the_ports_the_text_and_the_capacity_that_were_asked_for(emit, purchase, label):
    name = 'a: "b" --- #kind: {Pod}'
    settings = {
        "tpu": "tpu7x-8",
        "port": 9000,
        "grpc-port": 9001,
        "no-api-key": True,
        "served-model-name": [name],
    }
    kinds = by_kind(emit(settings, **purchase)[-1])
    head, worker = pods_of(kinds)
    selected = {
        key.removeprefix("cloud.google.com/"): value for key, value in worker["spec"]["nodeSelector"].items()
    }
    assert selected == {"gke-tpu-accelerator": "tpu7x", "gke-tpu-topology": "2x2x1"} | label
    assert [each["port"] for each in kinds["NetworkPolicy"]["spec"]["ingress"][1]["ports"]] == [
        9000,
        9001,
        8265,
    ]
    assert {9000, 9001} < {each["containerPort"] for each in head["spec"]["containers"][0]["ports"]}
    assert "VLLM_API_KEY" not in variables_of(head)
    [application] = yaml.safe_load(kinds["RayService"]["spec"]["serveConfigV2"])["applications"]
    assert application["args"]["served-model-name"] == [name]


def test_a_7x_has_no_queue_to_wait_in(emit):
    with pytest.raises(SetupError, match="--queued is for `ray up`"):
        emit({"tpu": "tpu7x-8"}, queued=True)


def pods_of(kubernetes):
    cluster = kubernetes["RayService"]["spec"]["rayClusterConfig"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def variables_of(pod):
    return {each["name"]: each for each in pod["spec"]["containers"][0]["env"]}


def test_the_ray_service_takes_a_new_image_and_keeps_its_keys(kubernetes):
    assert kubernetes["RayService"]["spec"]["upgradeStrategy"] == {"type": "NewCluster"}
    head, worker = pods = pods_of(kubernetes)
    assert {pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in pods} == {"YOUR-TAG"}
    for name in ("VLLM_API_KEY", "PODLINE_CACHE_KEY", "PODLINE_DATABASE"):  # None is optional.
        assert variables_of(head)[name]["valueFrom"] == {"secretKeyRef": {"name": "podline", "key": name}}
    drain = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
    assert hasattr(ray_constants, drain) and float(variables_of(worker)[drain]["value"]) <= 15


def test_the_ray_service_has_its_own_account_and_keeps_other_pods_out(kubernetes):
    policy = kubernetes["NetworkPolicy"]["spec"]
    for pod in pods_of(kubernetes):
        assert pod["spec"]["serviceAccountName"] == kubernetes["ServiceAccount"]["metadata"]["name"]
        assert pod["metadata"]["labels"] == policy["podSelector"]["matchLabels"]
    open_ports = {"ports": [{"port": 8000}, {"port": 8265}]}
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}, open_ports]
    assert kubernetes["RayService"]["spec"]["rayClusterConfig"]["authOptions"] == {"mode": "token"}


def test_google_s_load_balancer_lets_a_stream_last_as_long_as_haproxy_does(kubernetes):
    backend, service = kubernetes["BackendConfig"], kubernetes["RayService"]["spec"]["serveService"]
    named = json.loads(service["metadata"]["annotations"]["cloud.google.com/backend-config"])
    assert named == {"default": backend["metadata"]["name"]}
    assert backend["spec"]["timeoutSec"] >= int(HAPROXY_ENVIRONMENT["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"])


def test_the_ray_service_has_the_slices_that_its_serve_config_needs(pools_of, kubernetes):
    claim, service = kubernetes["PersistentVolumeClaim"], kubernetes["RayService"]
    arguments = checked_arguments(yaml.safe_load(service["spec"]["serveConfigV2"]))
    cluster = service["spec"]["rayClusterConfig"]
    assert cluster["rayVersion"] == ray.__version__

    [group] = cluster["workerGroupSpecs"]
    pod, slice_type = group["template"]["spec"], SliceType.parse(arguments["tpu"])
    [container] = pod["containers"]
    needs = Needs.of([pools_of(arguments)], parse_config(arguments).ingress_replicas.most)
    assert (
        group["replicas"]
        == group["minReplicas"]
        == group["maxReplicas"]
        == needs.slices[slice_type].in_rollout
    )
    head = pods_of(kubernetes)[0]["spec"]["containers"][0]["resources"]["limits"]
    assert int(head["cpu"]) >= needs.head_cores and int(head["memory"].removesuffix("Gi")) >= needs.head_gib
    assert group["numOfHosts"] == slice_type.hosts
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == slice_type.topology
    assert int(container["resources"]["limits"]["google.com/tpu"]) == slice_type.chips_per_host

    mounts = {Path(mount["mountPath"]): mount["name"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    cache = volumes[mounts[Path(arguments["compile-cache"]).parent]]
    assert cache["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


def test_the_dockerfile_installs_the_checkout():
    text = (DEPLOY / "Dockerfile").read_text()
    assert_installable(" ".join(re.findall(r"^COPY (\w.*) \S+$", text, re.MULTILINE)).split())
    assert_extras_exist(text)
    command = json.loads(re.search(r"^CMD (.*)", text, re.MULTILINE)[1])
    assert config_from(command[1:], print).require_api_key
    python = (ROOT / ".python-version").read_text().strip()
    assert set(re.findall(r"^FROM python:([\d.]+)", text, re.MULTILINE)) == {python}


def test_the_dockerfiles_volume_holds_the_default_database(monkeypatch):
    text = (DEPLOY / "Dockerfile").read_text()
    monkeypatch.setenv("XDG_STATE_HOME", re.search(r"^ENV .*XDG_STATE_HOME=(\S+)", text, re.MULTILINE)[1])
    volume = re.search(r"^VOLUME (.*)", text, re.MULTILINE)[1]
    assert Path(url_for(None, "podline@0.0.0.0:8000", "/").database).is_relative_to(volume)


def test_the_dashboard_and_the_alerts_tell_models_apart():
    of_the_server = re.compile(r"ingresses_left_out|event_loop_lag|database_up|\(up\{")
    panels, alerts = (
        list(filterfalse(of_the_server.search, each())) for each in (dashboard_queries, alert_queries)
    )
    for query in panels:
        assert query.count('model_name=~"$model"') == len(re.findall(r"\w+:\w+", query)), query
    for query in (*alerts, *filter(re.compile("max|quantile").search, panels)):
        assert re.search(r"by \([^)]*model_name", query), query
