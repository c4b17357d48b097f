"""Adapters, weight updates and the profiler, on a prefill replica and a decode replica of two stages."""

import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podline.cluster.training import UpdateFailed, update_weights
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.admin_tasks import WeightsTask
from podline.workers.protocol.replica_messages import Declined
from podline.workers.sources.source import ModelSource
from support.adapters import comes_from, save_adapter
from support.clusters.client import PATIENCE, Client, events, eventually, stage_pid, together
from support.clusters.local import frozen
from support.models import random_prompt, save_tiny_model

API_KEY, ADMIN_KEY = "for-clients", "for-admins"
LOAD, UNLOAD, WEIGHTS, PROFILE = ROUTES = (
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/admin/weights",
    "/admin/profile",
)
SHAPES = {"a": (4, ["q_proj", "v_proj"]), "b": (8, ["k_proj", "up_proj", "lm_head"]), "c": (2, "all-linear")}
LAST_TENSOR = "model.layers.2.mlp.down_proj.weight"
SEEDS = itertools.count(7000)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return {name: save_adapter(tiny_model, tmp_path_factory.mktemp(name), *SHAPES[name]) for name in SHAPES}


@pytest.fixture(scope="module")
def running(start_cluster, tiny_model, adapters):
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    lora = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "lora_modules": modules}
    keys = {"api_key": API_KEY, "admin_key": ADMIN_KEY, "served_model_name": "base"}
    settings = {"enable_prompt_tokens_details": True, "max_num_batched_tokens": 16, "drain_timeout": 0}
    with start_cluster(prefill="pp=1", decode="pp=2,replicas=1:2", **lora, **keys, **settings) as cluster:
        cluster.checkpoint = tiny_model
        yield cluster


@pytest.fixture
def cluster(running, request):
    eventually(lambda: len(running.replicas(state="ready", adapters=list(SHAPES))) == 2)
    epochs = {replica["id"]: replica["epoch"] for replica in running.replicas()}
    yield running
    eventually(running.is_idle)
    assert running.metric("podline:compiles_after_warmup_total") == 0
    if "lost" not in request.node.name:
        assert all(epochs.get(replica["id"], 0) == replica["epoch"] for replica in running.replicas())


@pytest.fixture
def checkpoint(tmp_path):
    return save_tiny_model(tmp_path / "checkpoint", seed=next(SEEDS))


def fresh_prompt(length):
    return random_prompt(next(SEEDS), length)


def check(cluster, model="base", adapter=None, prompt=None):
    """Returns how many of the prompt's tokens were cached."""
    prompt = prompt or fresh_prompt(40)
    body = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    answer = cluster.post("/v1/completions", model=model, prompt=prompt, **body).json()
    assert answer.get("model") == model, answer
    assert comes_from(prompt, answer["choices"][0], cluster.checkpoint, adapter)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def update(cluster, checkpoint):
    version = update_weights(cluster.url, checkpoint, admin_key=ADMIN_KEY)
    cluster.checkpoint = checkpoint
    return version


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def models(cluster):
    return {card["id"] for card in cluster.get("/v1/models").json()["data"]}


@contextlib.contextmanager
def loaded(cluster, name, folder):
    response = cluster.admin.post(LOAD, lora_name=name, lora_path=str(folder))
    assert response.ok, response.text
    try:
        yield
    finally:
        cluster.admin.post(UNLOAD, lora_name=name)


@contextlib.contextmanager
def traffic(cluster, lengths):
    """Yields the prompts and choices so far. Each client repeats its prompt, so that caches matter."""
    answers, stop = [], threading.Event()

    def keep_asking(prompt):
        while not stop.is_set():
            answers.append((prompt, cluster.choices(prompt, logprobs=0, n=2, temperature=1, max_tokens=10)))
            prompt = prompt[:20] + fresh_prompt(len(prompt[20:]))

    with ThreadPoolExecutor(len(lengths)) as pool:
        clients = [pool.submit(keep_asking, fresh_prompt(length)) for length in lengths]
        try:
            yield answers
        finally:
            stop.set()
        for client in clients:
            client.result()


@contextlib.contextmanager
def endless_request(cluster):
    with cluster.abandon(fresh_prompt(5), max_tokens=500, n=100, temperature=1):
        eventually(lambda: cluster.model.dispatcher.requests)
        yield


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_admin_key_opens_the_routes(running, route):
    for key in (None, API_KEY, ADMIN_KEY[:-1]):
        assert "key" in refusal(Client(running.url, key).post(route, lora_name="a"), 401)
    assert "unheard_of" in refusal(running.admin.post(route, unheard_of=1))
    assert "base" in models(running.admin)


def test_a_batch_of_more_adapters_than_slots_matches_peft(cluster, adapters):
    assert models(cluster) == {"base", *SHAPES}
    transfers = cluster.metric("podline:kv_transfers_total")
    cases = itertools.product(["base", *SHAPES], [7, 50])
    together([functools.partial(check, cluster, m, adapters.get(m), fresh_prompt(n)) for m, n in cases])
    eventually(lambda: cluster.metric("podline:kv_transfers_total") == transfers + 4)


def test_the_prefix_cache_keeps_adapters_apart(cluster, adapters):
    prompt = fresh_prompt(30)
    cached = [check(cluster, name, adapters.get(name), prompt) for name in 2 * ["base", "a", "c"]]
    assert cached == [0, 0, 0, 16, 16, 16]


def test_an_adapter_is_replaced_from_the_same_path(cluster, adapters, tmp_path):
    prompt, folder = fresh_prompt(30), shutil.copytree(adapters["a"], tmp_path / "adapter")
    with loaded(cluster, "mine", folder):
        check(cluster, "mine", adapters["a"], prompt)
        shutil.copytree(adapters["c"], folder, dirs_exist_ok=True)
        again = {"lora_name": "mine", "lora_path": str(folder)}
        assert "load_inplace" in refusal(cluster.admin.post(LOAD, **again))
        assert cluster.admin.post(LOAD, **again, load_inplace=True).ok
        assert check(cluster, "mine", adapters["c"], prompt) == 0


def test_an_unloaded_adapters_requests_finish(cluster, adapters):
    prompt = fresh_prompt(40)
    with loaded(cluster, "brief", adapters["b"]), ThreadPoolExecutor(1) as pool:
        token = cluster.model.replicas.desired.adapters["brief"].id
        with frozen(stage_pid(cluster.replicas(role="decode")[0], 0)):
            queued = pool.submit(check, cluster, "brief", adapters["b"], prompt)
            eventually(lambda: any(f.job.adapter for f in list(cluster.model.dispatcher.requests.values())))
            assert cluster.admin.post(UNLOAD, lora_name="brief").ok
            refusal(cluster.post("/v1/completions", model="brief", prompt=prompt), 404)
        queued.result(PATIENCE)
    assert "brief" not in models(cluster)
    assert "'brief'" in refusal(cluster.admin.post(UNLOAD, lora_name="brief"), 404)
    connected = list(cluster.model.replicas.connected.values())
    eventually(lambda: not any(token in replica.status.adapters for replica in connected))


def test_an_adapter_that_does_not_fit_is_refused_by_name(cluster, adapters, tiny_model, tmp_path):
    wider = save_tiny_model(tmp_path / "wider", hidden_size=128)
    for name, folder, cause in [
        ("wide", save_adapter(wider, tmp_path / "wide", 4, ["q_proj"]), "shape"),
        ("a", save_adapter(tiny_model, tmp_path / "deep", 16, ["q_proj"]), "--max-lora-rank"),
        ("absent", tmp_path / "absent", "no folder"),
        ("base", adapters["a"], "that name"),
    ]:
        said = refusal(cluster.admin.post(LOAD, lora_name=name, lora_path=str(folder), load_inplace=True))
        assert repr(name) in said and cause in said
    assert "printable" in refusal(cluster.admin.post(LOAD, lora_name="a\nb", lora_path=str(adapters["a"])))
    assert models(cluster) == {"base", *SHAPES}
    check(cluster, "a", adapters["a"])


def test_under_traffic_every_answer_is_of_one_version(cluster, checkpoint, adapters):
    versions, before = [cluster.checkpoint, checkpoint], cluster.get("/cluster").json()["weights_version"]
    check(cluster, prompt=(cached := fresh_prompt(30)))
    with traffic(cluster, [5, 30, 60, 70]) as answers:
        eventually(lambda: len(answers) >= 4)
        assert update(cluster, checkpoint) == before + 1
        assert [replica["weights_version"] for replica in cluster.replicas()] == [before + 1] * 2
        enough = len(answers) + 8
        eventually(lambda: len(answers) >= enough)
    matches = [[all(comes_from(p, c, v) for c in choices) for v in versions] for p, choices in answers]
    assert all(sum(row) == 1 for row in matches) and matches[0][0] and matches[-1][1]
    assert check(cluster, prompt=cached) == 0
    check(cluster, "b", adapters["b"])
    assert cluster.metric("podline:kv_transfer_fallbacks_total") == 0


def test_arrays_are_renamed_and_transposed(cluster, checkpoint, tmp_path):
    tensors = load_file(checkpoint / "model.safetensors")
    kernels = {name.replace(".weight", ".kernel"): t.T for name, t in tensors.items() if "proj" in name}
    arrays = {name: jax.numpy.asarray(t) for name, t in tensors.items() if "proj" not in name} | kernels
    options = {"admin_key": ADMIN_KEY, "names": lambda name: name.replace(".kernel", ".weight")}
    with pytest.raises(UpdateFailed, match=r"needs every tensor.* lacks the tensor model\.embed_tokens"):
        update_weights(cluster.url, kernels, folder=tmp_path / "some", transpose=kernels, **options)
    update_weights(cluster.url, arrays, folder=tmp_path / "all", transpose=kernels, **options)
    cluster.checkpoint = checkpoint
    check(cluster)


def test_a_bad_checkpoint_leaves_the_old_weights_serving(cluster, checkpoint, tmp_path):
    before, file = cluster.get("/cluster").json()["weights_version"], checkpoint / "model.safetensors"
    tensors = load_file(file)

    def refused(folder=checkpoint):
        return refusal(cluster.admin.post(WEIGHTS, path=str(folder)))

    save_file(tensors | {LAST_TENSOR: np.full_like(tensors[LAST_TENSOR], np.nan)}, file)
    assert LAST_TENSOR in (said := refused()) and "stage" in said  # Only its own stage reads the values.
    save_file(tensors | {LAST_TENSOR: tensors[LAST_TENSOR][1:]}, file)
    assert "has the shape" in refused()
    file.write_bytes(file.read_bytes()[:-100])
    assert "damaged" in refused()
    assert "config.json" in refused(save_tiny_model(tmp_path / "other", rms_norm_eps=0.1))
    assert {replica["weights_version"] for replica in cluster.replicas()} == {before}
    check(cluster)


def test_an_update_that_requests_outlast_changes_nothing(cluster, checkpoint):
    call = functools.partial(cluster.admin.post, WEIGHTS, path=str(checkpoint), hold_timeout=1.5)
    with ThreadPoolExecutor(2) as pool:
        with endless_request(cluster):
            first = pool.submit(call)
            eventually(lambda: cluster.model.replicas.desired.pause_in_force)
            held = pool.submit(check, cluster)
            assert "busy with the weights" in refusal(call(), 409)
            assert cluster.get("/health").ok
            assert "nothing has changed" in refusal(first.result(), 504)
        held.result()


def test_a_replica_declines_a_request_that_was_meant_for_other_weights(cluster, monkeypatch):
    dispatcher, heard = cluster.model.dispatcher, []
    submit, receive = dispatcher.submit, dispatcher.receive

    def submit_misinformed(job, now):
        (replica,) = cluster.model.replicas.ready(Role.DECODE)
        replica.status = dataclasses.replace(replica.status, weights_version=99)
        submit(job, now)

    monkeypatch.setattr(dispatcher, "submit", submit_misinformed)
    monkeypatch.setattr(dispatcher, "receive", lambda *news: (heard.append(type(news[1])), receive(*news)))
    check(cluster, prompt=fresh_prompt(5))
    assert Declined in heard


def test_a_later_replica_catches_up(cluster, checkpoint, adapters, tmp_path):
    version, changed = update(cluster, checkpoint), shutil.copytree(adapters["a"], tmp_path / "changed")
    (first,) = cluster.replicas(role="decode")
    with loaded(cluster, "late", adapters["b"]), loaded(cluster, "changed", changed):
        shutil.copytree(adapters["c"], changed, dirs_exist_ok=True)
        name = cluster.add_replica(Role.DECODE)
        (later,) = eventually(
            lambda: [r for r in cluster.replicas(id=name, adapters=[*SHAPES, "late"]) if r["adapter_errors"]]
        )
        assert later["weights_version"] == version and "has changed" in later["adapter_errors"]["changed"]
        for _ in range(2):
            check(cluster, "changed", adapters["a"])
        cluster.supervisors[first["id"]].drain(0)
        check(cluster)
        check(cluster, "late", adapters["b"])
        assert "could load" in refusal(cluster.post("/v1/completions", model="changed", prompt="a"), 503)


def test_every_stage_traces_each_phase_that_it_meets(cluster, tmp_path):
    assert "absolute" in refusal(cluster.admin.post(PROFILE, folder="traces"))
    (tmp_path / "file").touch()
    assert "Could not create" in refusal(cluster.admin.post(PROFILE, folder=str(tmp_path / "file")))
    assert cluster.admin.post(PROFILE, folder=str(tmp_path), seconds=0.1).json()["traces"] == []
    decode, wanted = cluster.replicas(role="decode")[0]["id"], ["prefill-heavy", "decode-heavy"]
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            cluster.admin.post, PROFILE, folder=str(tmp_path), steps=2, seconds=100, phases=wanted
        )
        while not call.done():
            check(cluster, prompt=fresh_prompt(30))
            check(cluster, prompt=fresh_prompt(49))  # Its last chunk is one token, as in a decode.
    answer = call.result().json()
    assert answer["errors"] == {}
    found = {(trace["replica"] == decode, trace["stage"], trace["phase"]) for trace in answer["traces"]}
    assert found == {(*host, phase) for host in [(False, 0), (True, 0), (True, 1)] for phase in wanted}
    for trace in answer["traces"]:
        folder = Path(trace["folder"])
        batches = json.loads((folder / "batches.json").read_text())
        assert [batch["phase"] for batch in batches] == [trace["phase"]] * trace["steps"]
        (perfetto,), (xplane,) = folder.rglob("perfetto_trace.json.gz"), folder.rglob("*.xplane.pb")
        spans = json.loads(gzip.decompress(perfetto.read_bytes()))["traceEvents"]
        steps = {int(s["args"]["step_num"]) for s in spans if "step_num" in s.get("args", {})}
        assert steps >= {batch["step"] for batch in batches}
        assert any("hlo_op" in span.get("args", {}) for span in spans)
        assert jax.profiler.ProfileData.from_file(str(xplane)).find_plane_with_name("/host:CPU")


def test_a_lost_stage_comes_back_only_with_the_current_weights_and_adapters(
    cluster, checkpoint, adapters, tmp_path
):
    update(cluster, checkpoint)
    prompt, good = fresh_prompt(40), (file := checkpoint / "model.safetensors").read_bytes()
    shutil.copy(save_tiny_model(tmp_path / "other", seed=next(SEEDS)) / file.name, file)
    stream = events(cluster.stream(prompt, model="b", max_tokens=400, logprobs=0))
    choices = next(stream)["choices"]
    os.kill(stage_pid(cluster.replicas(role="decode")[0], 1), signal.SIGKILL)
    eventually(lambda: f"{file} has changed" in cluster.replicas(role="decode")[0]["detail"])
    file.write_bytes(good)
    choices += [event["choices"][0] for event in stream]
    whole = {
        "token_ids": [token for choice in choices for token in choice["token_ids"]],
        "logprobs": {"token_logprobs": [v for c in choices for v in c["logprobs"]["token_logprobs"]]},
    }
    assert len(whole["token_ids"]) == 400 and comes_from(prompt, whole, checkpoint, adapters["b"])
    assert cluster.metric("podline:requests_migrated_total") > 0


@pytest.mark.slow
def test_a_request_whose_weights_are_lost_fails_and_goes_on_with_no_others(cluster, checkpoint):
    """As for an ingress that has missed the hold: its request is running when the version changes."""
    (decode,) = cluster.replicas(role="decode")
    weights = WeightsTask(ModelSource.find(str(checkpoint)), decode["weights_version"] + 1)
    stream = events(cluster.stream(fresh_prompt(5), max_tokens=500, n=100, temperature=1))
    next(stream)
    cluster.model.sync.cell.amend(lambda desired: dataclasses.replace(desired, weights=weights))
    cluster.checkpoint = checkpoint
    eventually(lambda: weights.id in cluster.model.replicas.records[decode["id"]].outcomes)
    assert cluster.replicas(role="decode")[0]["weights_version"] == decode["weights_version"]
    os.kill(stage_pid(decode, 0), signal.SIGKILL)
    error = next(event["error"] for event in stream if "error" in event)
    assert error["code"] == 503 and "have been replaced" in error["message"]
    check(cluster)
