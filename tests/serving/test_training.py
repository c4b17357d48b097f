"""What a trainer needs, from experts on a prefill replica and two decode replicas of two stages."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

from podline.cluster.generate_pb2 import GenerateRequest
from podline.cluster.grpc_api import generate
from podline.cluster.training import UpdateFailed, update_weights
from podline.workers.config.replica_spec import Role
from podline.workers.host.address import free_port
from support.adapters import comes_from, save_adapter
from support.clusters.client import DEFAULTS, events, eventually, stage_pid, together
from support.clusters.command import Command
from support.clusters.offline import family
from support.clusters.pages import counts, empty_the_devices, engine_of, fresh_prompt, only_on, settle
from support.clusters.streams import held_in_mid_answer
from support.experts import assert_routed_as_in_transformers, experts_in
from support.families import TINY_FAMILIES
from support.models import reference_logprobs, save_tiny_model

KEY, SEEDS = "for-admins", itertools.count(9000)
FAMILY = TINY_FAMILIES["qwen3-moe"] | {"mlp_only_layers": [1]}
NORM, QUERIES = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def running(start_cluster, tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("experts"), with_tokenizer=True, **FAMILY)
    settings = {
        "model": str(model),
        "served_model_name": "base",
        "admin_key": KEY,
        "prefill": "pp=1",
        "decode": "pp=2,replicas=2:3",
        "prefill_threshold": 40,
        "max_num_batched_tokens": 16,
        "enable_return_routed_experts": True,
        "enable_lora": True,
        "max_lora_rank": 8,
        "kv_offloading_size": 0.05,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
    }
    with start_cluster(**settings) as cluster:
        cluster.checkpoint, cluster.versions = model, {"0": model}
        yield cluster


@pytest.fixture
def cluster(running):
    await_all(running)
    yield running
    assert running.admin.post("/wake_up").ok
    running.assert_clean()


@pytest.fixture
def successor(running, tmp_path_factory):
    """Makes another checkpoint, and gives its tensors and the label under which answers are checked."""

    def make(only=None):
        folder = save_tiny_model(tmp_path_factory.mktemp("step"), seed=next(SEEDS), **FAMILY)
        tensors = load_file(folder / "model.safetensors")
        if only:
            tensors = {name: tensors[name] for name in only}
            save_file(
                load_file(running.checkpoint / "model.safetensors") | tensors, folder / "model.safetensors"
            )
        running.versions[folder.name] = folder
        return tensors, folder.name

    return make


def await_all(cluster):
    version = cluster.get("/cluster").json()["weights_version"]
    eventually(lambda: len(cluster.replicas(state="ready", weights_version=version)) == 3)
    eventually(lambda: not cluster.model.replicas.desired.proposals)


def decoders(cluster):
    return [each["id"] for each in cluster.replicas(role="decode", state="ready")]


def update(cluster, arrays, label, **options):
    version = update_weights(cluster.url, arrays, admin_key=KEY, label=label, **options)
    cluster.checkpoint = cluster.versions[label]
    return version


def label_of(cluster, prompt, choices):
    """Of the one version that has made them all, as they say and as their logprobs show."""
    (label,) = {span["version"] for each in choices for span in each["weight_versions"]}
    assert all(comes_from(prompt, each, cluster.versions[label]) for each in choices)
    return label


def ask(cluster, length=30):
    prompt, options = fresh_prompt(length), {"logprobs": 0, "return_weight_versions": True}
    return prompt, cluster.choices(prompt, n=2, temperature=1, **options)


def assert_all_serve(cluster, label):
    for name in decoders(cluster):
        with only_on(cluster, name):
            assert label_of(cluster, *ask(cluster, 60)) == label


@contextlib.contextmanager
def traffic(cluster):
    answers, stop = [], threading.Event()

    def keep_asking(length):
        while not stop.wait(0.05):
            answers.append(ask(cluster, length))

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_asking, length) for length in (9, 60)]
        try:
            yield answers
        finally:
            stop.set()
        for client in clients:
            client.result()


def check_experts(cluster, prompt, first=0, **options):
    choice = cluster.complete(prompt, routed_experts_prompt_start=first, **options)
    tokens = prompt + choice["token_ids"]
    assert_routed_as_in_transformers(cluster.checkpoint, tokens, experts_in(choice), first)


def test_experts_are_right_with_stages_pools_and_drafts(cluster):
    for length, first in (1, 0), (9, 0), (30, 7), (70, 0), (70, 69):
        check_experts(cluster, fresh_prompt(length), first)
    check_experts(cluster, fresh_prompt(4) * 3, max_tokens=60, allowed_token_ids=[5, 6])
    cluster.await_statuses()
    assert cluster.metric("podline:kv_transfers_total") >= 2
    assert cluster.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_experts_come_with_a_prefix_from_the_cache_or_a_tier(cluster):
    prompt, name = fresh_prompt(38), decoders(cluster)[0]
    with only_on(cluster, name):
        cluster.post("/v1/responses", input="No experts are asked for here.", max_output_tokens=1)
        list(events(cluster.stream(prompt)))
        hits = cluster.metric("vllm:prefix_cache_hits_total")
        check_experts(cluster, prompt)
        eventually(lambda: cluster.metric("vllm:prefix_cache_hits_total") == hits + 32)
        settle(cluster)
        empty_the_devices(cluster, name)
        before = counts(cluster)["host"]
        check_experts(cluster, prompt)
        assert counts(cluster)["host"] == before + 32


@pytest.mark.parametrize("how", [pytest.param("drained", marks=pytest.mark.slow), "killed"])
def test_experts_are_right_after_a_migration(cluster, how):
    name, prompt = decoders(cluster)[0], fresh_prompt(20)
    series = f"podline:requests_{'migrated' if how == 'killed' else 'moved_with_pages'}_total"
    before = cluster.metric(series)
    with ThreadPoolExecutor(1) as pool:
        with held_in_mid_answer(cluster, name) as await_standstill:
            with only_on(cluster, name):
                answer = pool.submit(check_experts, cluster, prompt, max_tokens=80)
                await_standstill()
            if how == "killed":
                os.kill(stage_pid(cluster.replicas(id=name)[0], 1), signal.SIGKILL)
            else:
                cluster.supervisors[name].drain(0)
                cluster.add_replica(Role.DECODE)
        answer.result()
    assert cluster.metric(series) > before


def test_tokens_go_in_and_out_with_the_logprobs_of_chosen_ones(cluster):
    prompt, chosen = fresh_prompt(20), [7, 300, 11]
    options = {
        "temperature": 0,
        "max_tokens": 4,
        "ignore_eos": True,
        "logprobs": 3,
        "logprob_token_ids": chosen,
    }
    response = cluster.post("/inference/v1/generate", token_ids=prompt, sampling_params=options)
    assert response.ok, response.text
    (choice,) = response.json()["choices"]
    tokens = prompt + choice["token_ids"]
    assert_routed_as_in_transformers(cluster.checkpoint, tokens, experts_in(choice))
    tables = cluster.complete(prompt, return_tokens_as_token_ids=True, **options)["logprobs"]["top_logprobs"]
    expected = reference_logprobs(cluster.checkpoint, tokens[:-1])[len(prompt) - 1 :, chosen]
    got = [[table[f"token_id:{token}"] for token in chosen] for table in tables]
    np.testing.assert_allclose(got, expected, atol=2e-3)
    stream = cluster.post("/inference/v1/generate", token_ids=prompt, sampling_params=options, stream=True)
    assert [t for each in events(stream) for t in each["choices"][0]["token_ids"]] == choice["token_ids"]
    refused = cluster.post("/v1/completions", prompt=prompt, logprobs=0, logprob_token_ids=list(range(21)))
    assert refused.status_code == 400 and "--max-logprobs" in refused.text


def sharded(array):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    return jax.device_put(array, NamedSharding(mesh, P("b", "a") if array.ndim == 2 else P()))


@pytest.mark.parametrize(
    "form",
    [
        lambda tensors: {name: sharded(each) for name, each in tensors.items()},
        lambda tensors: ((name, torch.tensor(each)) for name, each in tensors.items()),
    ],
    ids=["sharded", "generated"],
)
def test_arrays_need_no_folder(cluster, successor, form):
    tensors, label = successor()
    version = update(cluster, form(tensors), label)
    assert_all_serve(cluster, label)
    assert cluster.get("/cluster").json()["weights_label"] == label
    assert cluster.metric("podline:weights_version", label=label) == version
    check_experts(cluster, fresh_prompt(50))


def test_some_tensors_build_on_the_last_version(cluster, successor):
    tensors, label = successor(only=[QUERIES])
    update(cluster, {"q": sharded(tensors[QUERIES].T)}, label, names={"q": QUERIES}, transpose=["q"])
    update(cluster, *successor(only=[NORM]))
    assert_all_serve(cluster, cluster.checkpoint.name)


def test_bad_arrays_are_refused_by_name_and_change_nothing(cluster):
    before, good = cluster.get("/cluster").json()["weights_version"], np.ones(64, np.float32)
    for name, array, cause in [
        (NORM, good[1:], "shape"),
        (NORM, good * np.nan, "finite"),
        ("model.nrom.weight", good, ""),
    ]:
        with pytest.raises(UpdateFailed, match=cause) as caught:
            update_weights(cluster.url, {name: array}, admin_key=KEY)
        assert name in str(caught.value) and caught.value.status == 400
    assert {each["weights_version"] for each in cluster.replicas(state="ready")} == {before}
    assert cluster.versions[label_of(cluster, *ask(cluster))] == cluster.checkpoint


def test_an_adapter_comes_as_arrays(cluster, tmp_path):
    for seed in range(2):
        folder = save_adapter(cluster.checkpoint, tmp_path / str(seed), 4, ["q_proj", "o_proj"], seed)
        arrays = load_file(folder / "adapter_model.safetensors")
        options = {"adapter_config": json.loads((folder / "adapter_config.json").read_text())}
        update_weights(cluster.url, arrays, admin_key=KEY, adapter="mine", label=f"try-{seed}", **options)
        choice = cluster.complete(prompt := fresh_prompt(60), model="mine", logprobs=0)
        assert comes_from(prompt, choice, cluster.checkpoint, folder)
        assert choice["weight_versions"] == [{"version": f"try-{seed}", "start": 0, "end": 12}]
    assert cluster.get("/cluster").json()["adapter_labels"] == {"mine": "try-1"}
    assert cluster.admin.post("/v1/unload_lora_adapter", lora_name="mine").ok


def test_replicas_change_in_turn_and_hold_up_no_new_request(cluster, successor):
    (tensors, label), slow, old = successor(), decoders(cluster)[0], label_of(cluster, *ask(cluster))
    with ThreadPoolExecutor(2) as pool:
        with held_in_mid_answer(cluster, slow) as await_standstill:
            with only_on(cluster, slow):
                long = pool.submit(cluster.complete, prompt := fresh_prompt(9), max_tokens=80, logprobs=0)
                await_standstill()
            updated = pool.submit(update, cluster, tensors, label)
            eventually(lambda: (turns := cluster.model.replicas.turns) and turns.is_open)
            assert label_of(cluster, *ask(cluster, 60)) == label
            assert not (long.done() or updated.done())
        assert comes_from(prompt, long.result(), cluster.versions[old]) and updated.result()
    assert_all_serve(cluster, label)


def test_rollouts_on_every_route_say_which_version_made_which_tokens(cluster, successor):
    chat, (tensors, label) = [{"role": "user", "content": "Go"}], successor()
    old, name, long = (
        label_of(cluster, *ask(cluster)),
        decoders(cluster)[0],
        {"max_tokens": 60, "ignore_eos": True},
    )
    routes = [
        ("/v1/responses", {"input": "Go", "max_output_tokens": 60, "ignore_eos": True}),
        ("/v1/messages", {"messages": chat, "max_tokens": 60, "temperature": 0}),
        ("/v1/chat/completions/batch", {"messages": [chat], "max_tokens": 60, "temperature": 0}),
        ("/inference/v1/generate", {"token_ids": [4, 5], "sampling_params": long}),
    ]
    with ThreadPoolExecutor(4) as pool:
        with only_on(cluster, name), held_in_mid_answer(cluster, name):
            brake = engine_of(cluster, name).scheduler.steps.plan
            brake.steps_left = 0
            answers = [pool.submit(cluster.post, path, **body) for path, body in routes]
            requests = engine_of(cluster, name).scheduler.requests
            eventually(lambda: len(requests) + sum(each.done() for each in answers) == len(routes), 20)
            assert not [each.result().text for each in answers if each.done()]
            brake.steps_left = 8
            eventually(lambda: all(each.output for each in list(cluster.model.dispatcher.requests.values())))
            assert cluster.admin.post("/pause?mode=keep").ok
        update(cluster, tensors, label)
        assert cluster.admin.post("/resume").ok
    for answer in (each.result().json() for each in answers):
        first, second = answer.get("choices", [answer])[0]["weight_versions"]
        assert (first["version"], second["version"]) == (old, label)
        assert first["start"] == 0 < first["end"] == second["start"] < second["end"]
    request = GenerateRequest(tokens={"ids": [4]}, sampling={"max_tokens": 3, "ignore_eos": True})
    calls = generate(cluster.ingress.app, request, SimpleNamespace(invocation_metadata=list), stream=False)
    answer = asyncio.run_coroutine_threadsafe(anext(calls), cluster.loop).result(60)
    assert [(each.version, each.end) for each in answer.choices[0].weight_versions] == [(label, 3)]
    beams = cluster.choices([4, 5], use_beam_search=True, n=2, max_tokens=3)
    assert [each["weight_versions"] for each in beams] == 2 * [[{"version": label, "start": 0, "end": 3}]]


@pytest.mark.parametrize(("level", "with_update"), [(1, False), (2, False), (2, True)])
def test_sleep_loses_nothing(cluster, successor, level, with_update):
    assert cluster.admin.post(f"/sleep?level={level}").ok
    assert {engine_of(cluster, name).scheduler.status().sleep.level for name in decoders(cluster)} == {level}
    assert cluster.admin.get("/is_sleeping").json() == {"is_sleeping": True} and cluster.get("/health").ok
    refused = cluster.post("/v1/completions", prompt=[4])
    assert refused.status_code == 503 and "asleep" in refused.text
    assert cluster.admin.post("/resume").status_code == 409
    assert cluster.admin.post("/wake_up?tags=weights").json()["status"] == "sleeping"
    if with_update:
        update(cluster, *successor(only=[QUERIES]))
    assert cluster.admin.post("/wake_up?tags=kv_cache").json()["status"] == "awake"
    assert cluster.versions[label_of(cluster, *ask(cluster, 60))] == cluster.checkpoint


_TRAINER = """
import os, sys, time
import jax
from safetensors.numpy import load_file
from podline.cluster.training import update_weights

def arrays():
    for name, each in load_file(f"{sys.argv[2]}/model.safetensors").items():
        yield name, jax.numpy.asarray(each)
        print(name, flush=True)
        time.sleep(0.01)

update_weights(sys.argv[1], arrays(), admin_key=sys.argv[3], label=os.path.basename(sys.argv[2]))
"""


@contextlib.contextmanager
def in_mid_update(client, label, tensors, seed):
    """Gives the trainer's process, after some of the tensors or at some time after the last."""
    dice, command = (
        random.Random(seed),
        [sys.executable, "-c", _TRAINER, client.url, client.versions[label], KEY],
    )
    lines, seconds = (dice.randrange(1, len(tensors)), 0) if seed % 3 == 2 else (len(tensors), dice.random())
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as trainer:
        assert len(list(itertools.islice(trainer.stdout, lines))) == lines
        time.sleep(seconds)
        yield trainer


@pytest.mark.parametrize(
    ("victim", "seed"),
    [
        pytest.param(victim, seed, marks=[pytest.mark.slow] * (seed > 0 or victim == "stage"))
        for seed in range(6)
        for victim in ("trainer", "stage")
    ],
)
def test_an_update_is_all_or_nothing_whoever_dies(cluster, successor, victim, seed):
    dice, (tensors, label), old = (
        random.Random(f"{victim} {seed}"),
        successor(),
        label_of(cluster, *ask(cluster)),
    )
    with traffic(cluster) as answers, in_mid_update(cluster, label, tensors, seed) as trainer:
        if victim == "trainer":
            trainer.kill()
        else:
            os.kill(
                stage_pid(dice.choice(cluster.replicas(state="ready")), -dice.randrange(2)), signal.SIGKILL
            )
        has_succeeded = trainer.wait(120) == 0
        time.sleep(0.5)
        eventually(lambda: not cluster.model.replicas.desired.proposals)
        await_all(cluster)
    outcome = cluster.get("/cluster").json()["weights_label"] or "0"
    assert outcome == label or (outcome == old and not has_succeeded)
    assert {label_of(cluster, *each) for each in answers} <= {old, outcome}
    cluster.checkpoint = cluster.versions[outcome]
    assert_all_serve(cluster, outcome)


@pytest.mark.slow
def test_arrays_that_no_replica_holds_are_asked_for_again(cluster, successor):
    update(cluster, *successor())
    tensors, label = successor(only=[NORM])
    version = update(cluster, tensors, label)
    for replica in cluster.replicas(state="ready"):
        os.kill(stage_pid(replica, 0), signal.SIGKILL)
    eventually(
        lambda: len([each for each in cluster.replicas(state="ready") if not each["weights_version"]]) == 3
    )
    refused = cluster.post("/v1/completions", prompt=[4], **DEFAULTS)
    assert refused.status_code == 503 and f"version {version} ({label})" in refused.text
    with pytest.raises(UpdateFailed, match="earlier arrays"):
        update(cluster, tensors, label)
    update(cluster, load_file(cluster.checkpoint / "model.safetensors"), label)
    assert_all_serve(cluster, label)


@pytest.mark.slow
def test_an_update_is_all_or_nothing_when_its_ingress_is_killed(tiny_settings, tiny_model, tmp_path):
    settings = tiny_settings | {"replicas": 2, "admin_key": KEY, "failure_timeout": 4}
    with family() as ours:
        (server := Command(ours, tmp_path, settings)).start()
        client, current = server.admin, "0"
        client.versions = {"0": tiny_model}
        for seed in range(8):
            folder = save_tiny_model(tmp_path / (label := f"step-{seed}"), seed=next(SEEDS))
            client.versions[label] = folder
            with in_mid_update(client, label, load_file(folder / "model.safetensors"), seed) as trainer:
                server.kill_every("ingress")
                has_succeeded = trainer.wait(120) == 0
            eventually(lambda: client.get("/health").ok)
            seen, deadline = [current], time.monotonic() + 3 * 4
            while time.monotonic() < deadline:
                seen += together(4 * [lambda: ask(client)])
            old, *labels = seen[0], *(label_of(client, *each) for each in seen[1:])
            current = client.get("/cluster").json()["weights_label"] or "0"
            assert current == label or (current == old and not has_succeeded)
            assert set(labels) <= {old, current} and label_of(client, *ask(client)) == current


_TEAM = """
import sys
import jax
from jax.sharding import NamedSharding, PartitionSpec as P
from safetensors.numpy import load_file
from podline.cluster.training import update_weights

url, folder, key, coordinator, rank = sys.argv[1:]
options = {"coordinator_bind_address": coordinator, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(coordinator, 2, int(rank), **options)
halves = NamedSharding(jax.make_mesh((2,), ("x",)), P("x"))
tensors = load_file(f"{folder}/model.safetensors").items()
arrays = {name: jax.make_array_from_callback(each.shape, halves, each.__getitem__) for name, each in tensors}
print(update_weights(url, arrays, admin_key=key, label=folder.rpartition("/")[2]))
"""


@pytest.mark.slow
def test_each_process_of_a_trainer_sends_its_own_shards(cluster, successor):
    _, label = successor()
    command = [
        sys.executable,
        "-c",
        _TEAM,
        cluster.url,
        cluster.versions[label],
        KEY,
        f"127.0.0.1:{free_port()}",
    ]
    said = together(
        [functools.partial(subprocess.check_output, [*command, rank], timeout=120) for rank in "01"]
    )
    assert {int(each.split()[-1]) for each in said} == {cluster.get("/cluster").json()["weights_version"]}
    cluster.checkpoint = cluster.versions[label]
    assert_all_serve(cluster, label)


@pytest.mark.slow
def test_the_hosts_of_a_stage_share_the_arrays(start_cluster, tmp_path):
    settings = {"replicas": 2, "tensor_parallel_size": 2, "hosts_per_stage": 2, "admin_key": KEY}
    with start_cluster(**settings) as cluster:
        cluster.versions = {"new": save_tiny_model(tmp_path, seed=1)}
        tensors = load_file(tmp_path / "model.safetensors")
        update(cluster, {name: sharded(each) for name, each in tensors.items()}, "new")
        for name in cluster.supervisors:
            with only_on(cluster, name):
                assert label_of(cluster, *ask(cluster)) == "new"
