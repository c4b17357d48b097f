"""`podline serve` is changed under load, and killed. The tests share one server, and follow each other."""

import functools
import shutil
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from benchmarks.changes import rollouts
from podline.cluster.training import update_weights
from podline.workers.host.address import free_port
from podline.workers.protocol.codec import VERSION
from support.adapters import comes_from, save_adapter
from support.clusters.client import Client, eventually
from support.clusters.command import KEY, Command
from support.clusters.offline import family
from support.models import random_prompt, save_tiny_model

PROMPT = random_prompt(0, 20)


@pytest.fixture(scope="module")
def first(tiny_settings):
    settings = {name.replace("_", "-"): value for name, value in tiny_settings.items()}
    return settings | {
        "served-model-name": "chat",
        "drain-timeout": 0,
        "enable-lora": True,
        "enforce-eager": True,
    }


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), with_tokenizer=True, seed=1)


def answers_as(command, checkpoint, adapter=None):
    choice = command.admin.complete(PROMPT, logprobs=0, model="sql" if adapter else "chat")
    return comes_from(PROMPT, choice, checkpoint, adapter)


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def command(request, first, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PODLINE_ADMIN_KEY", KEY)
        if request.param == "postgresql":
            patch.setenv("PODLINE_DATABASE", request.getfixturevalue("postgres").new_database())
        with family() as ours:
            (command := Command(ours, tmp_path_factory.mktemp("command"), first)).start()
            yield command


def test_no_client_can_tell_of_seven_changes_and_no_ingress_restarts(command, first, other_model):
    def ingresses():
        return [each["id"] for each in command.admin.get("/cluster").json()["ingresses"]]

    before, load = ingresses(), rollouts.Load(command.url, clients=2, tokens=250)
    change = functools.partial(rollouts.by_apply, command.url, command.file)
    assert rollouts.roll(load, rollouts.steps_from(first, str(other_model)), change).faults == []
    assert ingresses() == before and command.admin.metric("podline:requests_migrated_total") > 0


def test_a_change_that_no_replica_reads_restarts_none(command, capsys):
    pids, config = command.pids(), command.admin.get("/admin/config").json()["config"]
    assert command.apply(config) == 0 and "has this config already" in capsys.readouterr().out
    renamed = config | {"served-model-name": ["chat", "alias"], "max-queued-requests": 7}
    assert command.apply(renamed, "--dry-run") == 0
    assert "chat: max-queued-requests goes from 1024 to 7" in capsys.readouterr().out
    assert command.admin.get("/v1/models/alias").status_code == 404
    assert command.apply(renamed) == 0 and "no replica restarts" in capsys.readouterr().out
    assert command.admin.tokens(PROMPT, model="alias") and command.pids() == pids
    assert (
        command.apply(renamed | {"port": 1}) == 1 and "a roll-out can't change it" in capsys.readouterr().err
    )


def test_all_that_was_acknowledged_outlasts_the_controller_and_then_every_process(
    command, first, tiny_model, other_model, tmp_path, capsys
):
    adapter, admin = save_adapter(tiny_model, tmp_path / "adapter", 4, ["q_proj"]), command.admin
    assert admin.post("/v1/load_lora_adapter", lora_name="sql", lora_path=str(adapter)).ok
    pids = command.pids()
    command.kill_every("controller")
    eventually(lambda: admin.post("/admin/weights", path=str(other_model)).ok)
    assert command.pids() == pids
    assert command.apply(first | {"enable-lora": False}) == 1
    assert "The adapter 'sql' is loaded" in capsys.readouterr().err
    assert command.apply(first | {"served-model-name": ["chat", "alias"]}) == 0
    assert answers_as(command, other_model, adapter)

    command.kill_all()
    command.start()
    assert "chat has version 1 of the weights and the adapter sql back" in command.console.read_text()
    assert answers_as(command, other_model) and answers_as(command, other_model, adapter)
    assert admin.get("/v1/models/alias").ok and update_weights(command.url, tiny_model) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_an_orderly_end_or_fresh_leaves_nothing_of_it(command, other_model, tiny_model, is_killed):
    update_weights(command.url, other_model)
    if is_killed:
        command.kill_all()
    else:
        command.process.terminate()
        assert command.process.wait(90) == 0
    command.start(*["--fresh"] * is_killed)
    assert answers_as(command, tiny_model) and "back" not in command.console.read_text()


@pytest.fixture
def deploy(ray_cluster):
    """`serve deploy` makes this call through Ray's dashboard. It gives the cause of a failure."""
    serve.start(proxy_location="HeadOnly", http_options={"port": (port := free_port())})
    client = serve.context._get_global_client()

    def deploy(settings, **variables):
        config = rollouts.serve_config(settings, port)
        config["applications"][0]["runtime_env"] = {"env_vars": {"PODLINE_ADMIN_KEY": KEY} | variables}
        client.deploy_apps(ServeDeploySchema.model_validate(config))
        return rollouts.await_verdict(client.get_serve_details)

    deploy.url = f"http://127.0.0.1:{port}"
    yield deploy
    serve.shutdown()
    eventually(
        lambda: (
            not [each for each in ray.util.list_named_actors(True) if each["namespace"] == "podline/podline"]
        )
    )


@pytest.mark.slow
def test_the_same_changes_by_a_serve_config(deploy, first, other_model):
    assert deploy(first) == ""
    load, steps = (
        rollouts.Load(deploy.url, clients=2, tokens=250),
        rollouts.steps_from(first, str(other_model)),
    )
    assert rollouts.roll(load, steps, lambda step: deploy(step.settings)).faults == []


def release(folder, protocol):
    """A copy of the source that differs in a comment, or in the version of its messages too."""
    for part in "cluster", "kernels", "runner", "workers":
        shutil.copytree(Path(__file__).parents[2] / part, folder / "podline" / part)
    (folder / "podline/__init__.py").touch()
    codec = folder / "podline/workers/protocol/codec.py"
    codec.write_text(codec.read_text().replace(f"VERSION = {VERSION}", f"VERSION = {protocol}  # new"))
    return str(folder)


@pytest.mark.slow
def test_a_new_release_rolls_out_and_finds_what_the_old_one_stored(deploy, first, other_model, tmp_path):
    assert deploy(first) == ""
    update_weights(deploy.url, other_model, admin_key=KEY)
    load, client = rollouts.Load(deploy.url, clients=1, tokens=250), Client(deploy.url)
    (text,) = load.texts()
    with load.running():
        for protocol in VERSION, VERSION + 1:
            (old,) = (psutil.Process(each["pid"]) for each in client.replicas())
            assert deploy(first, PYTHONPATH=release(tmp_path / str(protocol), protocol)) == ""
            eventually(lambda old=old: not old.is_running() and len(client.replicas()) == 1)
    assert all(not each.error and each.tokens[0] == text for _, each in load.answers)
    assert set(load.statuses) == {200} and client.get("/cluster").json()["weights_version"] == 1
