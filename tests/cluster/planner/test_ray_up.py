"""The steps of docs/deployment.md, run for real with Ray's `local` provider. This is `make test-cluster`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from podline.workers.host.libtpu import has_libtpu
from support.cloud import google_cloud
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
    with network(tmp_path, "laptop", "head", "full", "light1", "light2") as hosts:
        yield hosts


@pytest.fixture
def light_install(tmp_path):
    """By the example's own commands, run here because the hosts can't reach a package index."""
    cluster = yaml.safe_load((EXAMPLE / "cluster.yaml").read_text())
    (checkout := tmp_path / "light/podline/.tools/bin").mkdir(parents=True)
    (checkout / "uv").symlink_to(shutil.which("uv", path=f"{ROOT}/.tools/bin:{os.environ['PATH']}"))
    checkout = checkout.parents[1]
    sources = [path for path in cluster["file_mounts"].values() if not path.startswith("~")]
    subprocess.run(["cp", "-r", *sources, checkout], cwd=ROOT, check=True, timeout=60)
    script = " && ".join(cluster["setup_commands"][1:3]).replace("~/podline", str(checkout))
    script = script.replace("ls /dev/accel*", "true").replace("--python 3.12", f"--python {sys.executable}")
    script = script if has_libtpu() else script.replace(" --group tpu", "")
    subprocess.run(["bash", "-c", script], check=True, timeout=1200)
    size = int(subprocess.check_output(["du", "-sb", checkout / ".venv"], timeout=60).split()[0])
    print(f"The light install takes {size / 1e9:.2f} GB, {'with' if has_libtpu() else 'without'} libtpu")
    assert size < 2e9
    return checkout / ".venv"


def write_cluster_file(folder, head, workers):
    """The example's mounts and start commands. What needs Google Cloud or the internet is replaced."""
    cluster = yaml.safe_load((EXAMPLE / "cluster.yaml").read_text())
    for key in [key for key in cluster if "node_type" in key or key.endswith("_setup_commands")]:
        del cluster[key]
    cluster["provider"] = {"type": "local", "head_ip": head.ip, "worker_ips": [host.ip for host in workers]}
    cluster["max_workers"] = len(workers)
    cluster["auth"]["ssh_private_key"] = str(folder / "key")
    cluster["initialization_commands"] = []
    cluster["setup_commands"][:-1] = ["ln -s ~/venv ~/podline/.venv"]
    commands = cluster["worker_start_ray_commands"]
    cluster["worker_start_ray_commands"] = [command for command in commands if "sudo" not in command]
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
    curl = ["curl", "--silent", "--max-time", 200, "--write-out", "%{http_code}", *options]
    asking = host.start(*curl, f"http://127.0.0.1:{port}{path}", stdout=subprocess.PIPE, text=True)
    answer = asking.communicate(timeout=210)[0]
    return int(answer[-3:]), answer[:-3]


def prepare(host, venv, **environment):
    (host.home / "venv").symlink_to(venv)
    with (host.home / ".bashrc").open("a") as profile:
        profile.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())


def test_from_ray_up_through_a_preemption_to_ray_down(light_install, hosts, tiny_model, tmp_path):
    laptop, head, *workers = hosts
    full, *light = workers
    prepare(head, sys.prefix)
    prepare(full, sys.prefix, RAY_OVERRIDE_RESOURCES='{"CPU": 0}', GCE_METADATA_HOST="127.0.0.1:8099")
    for host in light:
        prepare(host, light_install, GCE_METADATA_HOST="127.0.0.1:8099")
        host.start(sys.executable, "-P", google_cloud.__file__, 8099, host.home / "preempted")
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

    def stage_nodes():
        replicas = json.loads(call(laptop, 8000, "/cluster", *with_key)[1])["replicas"]
        return sorted(
            host["node"] for each in replicas for stage in each["stages"] for host in stage["hosts"]
        )

    assert stage_nodes() == [host.ip for host in light]
    assert not [name for host in light for name in ray_processes(host) if name.startswith("ray::Serve")]

    prompt = random_prompt(0, 40)
    request = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    body = "--json", json.dumps(request | {"model": str(tiny_model), "return_token_ids": True})

    def ask():
        status, answer = call(laptop, 8000, "/v1/completions", *with_key, *body)
        assert status == 200, answer
        return json.loads(answer)["choices"][0]["token_ids"]

    tokens = ask()
    assert len(tokens) == 24
    assert_greedy(tiny_model, prompt, tokens)

    def both_ingresses_have_answered():
        assert [ask(), ask()] == [tokens] * 2  # HAProxy takes them in turn, and the scrape has a turn too.
        families = text_string_to_metric_families(call(laptop, 8000, "/metrics")[1])
        samples = (s for family in families for s in family.samples if s.name == "vllm:request_success_total")
        return len({sample.labels["ingress"] for sample in samples if sample.value}) == 2

    wait_for("both ingresses", 200, both_ingresses_have_answered)
    assert sum(any(":ingress" in name for name in ray_processes(host)) for host in hosts) == 2
    assert [host for host in hosts if "haproxy" in ray_processes(host)] == [head]

    doomed, spared = light
    over = threading.Event()

    def keep_asking():
        answers = []
        while not over.is_set():
            answers.append(ask())
        return answers

    with ThreadPoolExecutor(3) as clients:
        asking = [clients.submit(keep_asking) for _ in range(3)]
        try:
            time.sleep(3)
            (doomed.home / "preempted").touch()
            time.sleep(30)  # All the notice that Google gives.
            assert "ray::StageActor" not in ray_processes(doomed)
            doomed.close()
            wait_for("the new pipeline", 300, lambda: stage_nodes() == [spared.ip] * 2)
            time.sleep(3)
        finally:
            over.set()
        answers = [answer for client in asking for answer in client.result()]
    print(f"{len(answers)} requests ran through the preemption")
    assert answers == [tokens] * len(answers)
    families = text_string_to_metric_families(call(laptop, 8000, "/metrics")[1])
    restarts = (
        s for family in families for s in family.samples if s.name == "podline:replica_restarts_total"
    )
    assert {sample.labels["cause"] for sample in restarts if sample.value} <= {"drain"}

    hosts.remove(doomed)
    # The local provider stops only the head. A worker leaves when it has missed the head for a minute.
    laptop.run(RAY, "down", "--yes", cluster_file, cwd=ROOT, seconds=200)
    wait_for("Ray to end", 200, lambda: not any(map(ray_processes, hosts)))
    assert call(head, 8000, "/health")[0] == 0
