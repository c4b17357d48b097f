"""The steps of docs/deployment.md, run for real with Ray's `local` provider. This is `make test-cluster`."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.clusters.hosts import network, unmet_needs
from support.models import assert_greedy, random_prompt

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "deploy/pipeline"
RAY, SERVE = Path(sys.prefix, "bin/ray"), Path(sys.prefix, "bin/serve")
API_KEY = "a key, with $pace"


@pytest.fixture
def hosts(tmp_path):
    if needs := unmet_needs():
        pytest.fail(f"This test makes hosts of Linux namespaces, and needs {', '.join(needs)}.", False)
    with network(tmp_path, "laptop", "head", "worker1", "worker2") as hosts:
        yield hosts


def write_cluster_file(folder, head, workers):
    """The example's mounts and start commands. What needs Google Cloud or the internet is replaced."""
    cluster = yaml.safe_load((EXAMPLE / "cluster.yaml").read_text())
    for key in [key for key in cluster if "node_type" in key or key.endswith("_setup_commands")]:
        del cluster[key]
    cluster["provider"] = {"type": "local", "head_ip": head.ip, "worker_ips": [host.ip for host in workers]}
    cluster["auth"]["ssh_private_key"] = str(folder / "key")
    cluster["initialization_commands"] = []
    cluster["setup_commands"][:-1] = [f"ln -s {sys.prefix} ~/podline/.venv"]
    (path := folder / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    return path


def write_serve_file(folder, model):
    serve = yaml.safe_load((EXAMPLE / "serve.yaml").read_text())
    serve["applications"][0]["args"] = {
        "model": str(model),
        "dtype": "float32",
        "pipeline-parallel-size": 2,
        "max-num-seqs": 4,
        "max-num-batched-tokens": 32,
        "num-gpu-blocks-override": 64,
        "ingress-replicas": 2,
        "failure-timeout": 60,
        "compile-cache": str(folder / "xla"),
    }
    (path := folder / "serve.yaml").write_text(yaml.safe_dump(serve))
    return path


def wait_for(what, seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, (
            f"Waited {seconds} s for {what}. Each host's logs are in its ray/."
        )
        time.sleep(2)


def ray_processes(host):
    """Without Ray's log and metrics agents, which outlast their node by minutes."""
    kinds = "raylet", "gcs_server", "haproxy", "ray::HAProxy", "ray::Proxy", "ray::Serve", "ray::Stage"
    return {name for name in host.process_names() if name.startswith(kinds)}


def call(host, port, path, *options):
    """The status, which is 0 if nothing answers, and the body."""
    curl = ["curl", "--silent", "--max-time", 50, "--write-out", "%{http_code}", *options]
    asking = host.start(*curl, f"http://127.0.0.1:{port}{path}", stdout=subprocess.PIPE, text=True)
    answer = asking.communicate(timeout=60)[0]
    return int(answer[-3:]), answer[:-3]


def test_from_ray_up_to_a_request_to_ray_down(hosts, tiny_model, tmp_path):
    laptop, head, *workers = hosts
    cluster_file = write_cluster_file(tmp_path, head, workers)
    save_secrets = "(umask 077; declare -p HF_TOKEN VLLM_API_KEY > ~/.podline.env)"
    laptop.run("HF_TOKEN=unused", f"VLLM_API_KEY={API_KEY}", "bash", "-c", save_secrets)

    laptop.run(RAY, "up", "--yes", cluster_file, cwd=ROOT, seconds=400)
    wait_for("the workers", 400, lambda: all("raylet" in ray_processes(host) for host in workers))
    assert all((host.home / "podline/cluster/application.py").exists() for host in workers)

    laptop.start(RAY, "exec", cluster_file, "-p", 8265, "-p", 8000, "sleep infinity", cwd=ROOT)
    wait_for("the tunnel", 120, lambda: call(laptop, 8265, "/api/version")[0])
    laptop.run(SERVE, "deploy", write_serve_file(tmp_path, tiny_model), seconds=200)
    wait_for("the server", 600, lambda: call(laptop, 8000, "/health")[0] == 200)

    with_key = "--header", f"Authorization: Bearer {API_KEY}"
    assert call(laptop, 8000, "/cluster")[0] == 401
    [replica] = json.loads(call(laptop, 8000, "/cluster", *with_key)[1])["replicas"]
    nodes = [host["node"] for stage in replica["stages"] for host in stage["hosts"]]
    assert sorted(nodes) == [host.ip for host in workers]

    prompt = random_prompt(0, 40)
    request = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    body = "--json", json.dumps(request | {"model": str(tiny_model), "return_token_ids": True})

    def both_ingresses_have_answered():
        for _ in range(2):  # HAProxy takes them in turn, and the scrape has a turn too.
            status, answer = call(laptop, 8000, "/v1/completions", *with_key, *body)
            assert status == 200, answer
            tokens = json.loads(answer)["choices"][0]["token_ids"]
            assert len(tokens) == 24
            assert_greedy(tiny_model, prompt, tokens)
        families = text_string_to_metric_families(call(laptop, 8000, "/metrics")[1])
        samples = (s for family in families for s in family.samples if s.name == "vllm:request_success_total")
        return len({sample.labels["ingress"] for sample in samples if sample.value}) == 2

    wait_for("both ingresses", 200, both_ingresses_have_answered)
    assert sum(any(":ingress" in name for name in ray_processes(host)) for host in hosts) == 2
    assert [host for host in hosts if "haproxy" in ray_processes(host)] == [head]

    assert all({"raylet", "ray::StageActor"} <= ray_processes(host) for host in workers)
    # The local provider stops only the head. A worker leaves when it has missed the head for a minute.
    laptop.run(RAY, "down", "--yes", cluster_file, cwd=ROOT, seconds=200)
    wait_for("Ray to end", 200, lambda: not any(map(ray_processes, hosts)))
    assert call(head, 8000, "/health")[0] == 0
