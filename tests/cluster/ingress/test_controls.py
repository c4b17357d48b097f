"""Pauses, aborts and resets, with two ingresses before a prefill replica and two decode replicas."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from examples import rollouts
from podline.cluster.training import update_weights
from podline.workers.config.replica_spec import Role
from support.adapters import expected_logprobs
from support.clusters.checks import CLOSE
from support.clusters.client import DEFAULTS, PATIENCE, Client, events, eventually, stage_pid
from support.clusters.local import frozen
from support.models import random_prompt, save_tiny_model

KEY = "for-admins"
SEEDS = itertools.count(8000)
LONG = {"max_tokens": 300, "n": 6, "temperature": 1}


@pytest.fixture(scope="module")
def running(start_cluster, tiny_model):
    settings = {"admin_key": KEY, "enable_prompt_tokens_details": True, "num_gpu_blocks_override": 100}
    with (
        start_cluster(prefill="pp=1", decode="replicas=2:3", prefill_threshold=8, **settings) as first,
        first.another_ingress("second") as second,
    ):
        first.checkpoints = [tiny_model]
        yield first, second


@pytest.fixture
def both(running):
    first, second = running
    eventually(lambda: len(first.model.sync.statuses) == len(second.model.sync.statuses) == 2)
    yield running
    assert first.admin.post("/resume").ok
    for each in running:
        each.assert_clean()


@pytest.fixture
def pool(both):
    with ThreadPoolExecutor(32) as pool:
        yield pool
        both[0].admin.post("/resume")  # After a failure, its threads would wait for that.


def fresh_prompt(length=40):
    return random_prompt(next(SEEDS), length)


def tokens_in_flight(cluster):
    return sum(len(each.output) for each in list(cluster.model.dispatcher.requests.values()))


def under_load(both, pool, **options):
    """Requests at both ingresses, each with its prompt. Returns when both have tokens."""
    asked, options = [(each, fresh_prompt()) for each in 2 * both], LONG | options
    answers = [(prompt, pool.submit(each.choices, prompt, **options)) for each, prompt in asked]
    eventually(lambda: sum(each.model.dispatcher.gate.sequences for each in both) == 4 * options["n"])
    eventually(lambda: all(map(tokens_in_flight, both)))
    return answers


def cached_tokens(cluster, prompt):
    usage = cluster.post("/v1/completions", prompt=prompt, **DEFAULTS).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_rollouts_are_kept_through_an_update_and_a_restart(both, pool, tmp_path):
    first, second = both
    answers = under_load(both, pool, logprobs=0, n=2)  # All have slots, so the pause finds them early on.
    queued = {"max_tokens": 150, "n": 20, "temperature": 1}
    stream = pool.submit(lambda: list(events(second.stream(fresh_prompt(), **queued))))
    eventually(lambda: second.model.dispatcher.gate.sequences >= queued["n"])
    assert first.admin.post("/pause?mode=keep").json() == {"status": "paused"}
    assert second.admin.get("/is_paused").json() == {"is_paused": True}
    assert second.get("/cluster").json()["paused"] == "keep"
    stood_at, late_prompt = list(map(tokens_in_flight, both)), fresh_prompt()
    late = pool.submit(second.complete, late_prompt, logprobs=0, return_weight_versions=True)

    victim = first.replicas(role="decode")[0]
    os.kill(stage_pid(victim, 0), signal.SIGKILL)
    first.checkpoints.append(save_tiny_model(tmp_path, seed=next(SEEDS)))
    old = (new := update_weights(second.url, tmp_path, admin_key=KEY, hold_timeout=5)) - 1
    eventually(lambda: first.replicas(id=victim["id"], state="ready", weights_version=new))
    assert list(map(tokens_in_flight, both)) == stood_at and any(stood_at) and not late.done()
    assert second.admin.post("/resume").json() == {"status": "resumed"}

    crossed = 0
    for prompt, answer in answers:
        for choice in answer.result():
            tokens, got = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            spans = choice["weight_versions"] or [{"version": old, "start": 0, "end": len(tokens)}]
            assert [0, *(span["end"] for span in spans)] == [*(span["start"] for span in spans), 300]
            for span in spans:
                expected = expected_logprobs(prompt, tokens, first.checkpoints[int(span["version"])])
                part = slice(span["start"], span["end"])
                np.testing.assert_allclose(got[part], expected[part], **CLOSE)
            crossed += [span["version"] for span in spans] == [str(old), str(new)]
    assert crossed
    assert 0 <= first.metric("vllm:request_queue_time_seconds_sum") < 1e5
    assert late.result()["weight_versions"] == [{"version": str(new), "start": 0, "end": 12}]
    ends = [choice for event in stream.result() for choice in event["choices"] if choice["finish_reason"]]
    assert len(ends) == 20 and {each["weight_versions"][-1]["version"] for each in ends[-5:]} == {str(new)}


@pytest.mark.parametrize(("mode", "reasons"), [("abort", {"abort"}), ("wait", {"length"})])
def test_a_pause_ends_or_awaits_what_runs_and_refuses_more(both, pool, mode, reasons):
    first, second = both
    cached_tokens(first, prompt := fresh_prompt())
    answers = under_load(both, pool)
    assert first.admin.post(f"/pause?mode={mode}").ok
    assert not any(each.model.dispatcher.requests for each in both)
    finished = {choice["finish_reason"] for _, answer in answers for choice in answer.result()}
    assert reasons <= finished <= {*reasons, "length"}
    refused = second.post("/v1/completions", prompt=[4])
    assert refused.status_code == 503 and "paused" in refused.text and second.get("/health").ok
    assert second.admin.post("/resume").ok
    assert cached_tokens(first, prompt) == 0


def test_a_wait_that_takes_too_long_leaves_the_server_paused(both, pool):
    first, _ = both
    with frozen(stage_pid(first.replicas(role="prefill")[0], 0)):
        answer = pool.submit(first.tokens, fresh_prompt())
        eventually(lambda: first.model.dispatcher.requests)
        response = first.admin.post("/pause?mode=wait&timeout=0.3")
    assert response.status_code == 504 and first.admin.get("/is_paused").json()["is_paused"]
    assert len(answer.result()) == 12


def test_an_abort_finds_its_request_at_the_other_ingress(both, pool):
    first, second = both
    with frozen(stage_pid(first.replicas(role="prefill")[0], 0)):
        ended, spared = (
            pool.submit(second.choices, fresh_prompt(), request_id=name, n=2, temperature=1) for name in "ab"
        )
        eventually(lambda: len(second.model.dispatcher.requests) == 4)
        assert first.admin.post("/abort_requests", request_ids=[]).json()["aborted"] == 0
        response = first.admin.post("/abort_requests", request_ids=["cmpl-a", "cmpl-none"])
        assert response.json() == {"status": "aborted", "aborted": 2}
        assert {choice["finish_reason"] for choice in ended.result()} == {"abort"}
    assert {choice["finish_reason"] for choice in spared.result()} == {"length"}


def test_requests_that_come_during_a_pause_can_be_aborted_and_have_crossed_nothing(both, pool, tmp_path):
    first, second = both
    assert first.admin.post("/pause?mode=keep").ok
    chat = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 2}
    ended, spared = (
        pool.submit(second.post, "/v1/chat/completions", request_id=name, **chat) for name in ("ep", "ep-1")
    )
    response, unnamed = (
        pool.submit(second.post, "/v1/responses", input="Go", max_output_tokens=2, request_id=name)
        for name in ("resp_a", "resp_b")
    )
    eventually(lambda: len(second.model.dispatcher.requests) == 4)
    assert first.admin.post("/abort_requests", request_ids=["chatcmpl-ep", "resp_a"]).json()["aborted"] == 2
    assert ended.result(10).json()["choices"][0]["finish_reason"] == "abort"
    assert response.result(10).status_code == 503
    assert 0 <= second.metric("vllm:request_prefill_time_seconds_sum") < 600
    first.checkpoints.append(save_tiny_model(tmp_path, seed=next(SEEDS)))
    update_weights(first.url, tmp_path, admin_key=KEY)
    assert second.get("/health").ok and first.admin.post("/resume").ok
    assert spared.result().json()["choices"][0]["finish_reason"] != "abort" and unnamed.result().ok


def test_a_reset_reaches_every_replica_and_changes_no_answer(both, pool):
    first, second = both
    prompts = [fresh_prompt() for _ in range(3)]
    assert [cached_tokens(second, prompt) for prompt in 2 * prompts] == [0, 0, 0, 32, 32, 32]
    assert first.admin.post("/reset_prefix_cache").json() == {"success": True}
    assert [cached_tokens(second, prompt) for prompt in prompts] == [0, 0, 0]

    answers = under_load(both, pool, logprobs=0)
    assert first.admin.post("/reset_prefix_cache").json() == {"success": False}
    eventually(lambda: first.admin.post("/reset_prefix_cache?reset_running_requests=true").json()["success"])
    for prompt, answer in answers:
        for choice in answer.result():
            expected = expected_logprobs(prompt, choice["token_ids"], first.checkpoints[-1])
            np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, **CLOSE)


def test_an_option_in_the_wrong_place_does_nothing(both):
    first, _ = both
    for response, message in (
        (first.admin.post("/pause", mode="keep"), "in the URL"),
        (first.admin.post("/pause?mod=keep"), "mod"),
        (first.admin.post("/pause?mode=later"), "'abort', 'wait' or 'keep'"),
        (first.admin.post("/abort_requests?request_ids=a"), "in its body"),
        (first.admin.post("/abort_requests", request_id="a"), "request_id"),
        (first.admin.post("/abort_requests", request_ids=""), "request_ids"),
        (first.admin.post("/pause?mode="), "'mode'"),
        (first.admin.post("/pause?mode=keep&mode=abort"), "more than once"),
        (first.admin.post("/admin/weights?revision=v2", path="/weights"), "'revision'"),
        (first.admin.post("/admin/weights", path="/weights", revision=""), "'revision'"),
    ):
        assert response.status_code == 400 and message in response.text, response.text
    for route in ("/pause", "/resume", "/abort_requests", "/reset_prefix_cache"):
        assert requests.post(first.url + route, timeout=PATIENCE).status_code == 401
    assert Client(first.url).get("/is_paused").status_code == 401
    assert first.admin.get("/is_paused").json() == {"is_paused": False}


def test_the_example_trains(both, monkeypatch):
    """It is the last to compare answers, since its weights are in no checkpoint."""
    first, _ = both
    monkeypatch.setenv("PODLINE_ADMIN_KEY", KEY)
    rewards, gaps = zip(*rollouts.train(str(first.checkpoints[0]), first.url, 8, 0.02), strict=True)
    assert rewards[-1] > 1.5 * rewards[0] and max(gaps) < 1e-4


@pytest.mark.slow
def test_an_ingress_and_a_replica_that_start_during_a_pause_follow_it(both, pool):
    first, _ = both
    assert first.admin.post("/pause?mode=keep").ok
    name = first.add_replica(Role.DECODE)
    with first.another_ingress("third") as third:
        answer = pool.submit(third.tokens, fresh_prompt())
        eventually(lambda: third.replicas(id=name, state="ready"))
        assert not answer.done() and third.admin.post("/resume").ok
        assert len(answer.result()) == 12
