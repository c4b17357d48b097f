"""Huge requests and clients that don't read. `benchmarks.resilience` times what they do to others."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from podline.cluster.generate_pb2 import GenerateRequest
from podline.cluster.grpc_api import generate
from podline.cluster.ingress import proposals
from podline.cluster.replica.reconciler import Reconciler
from podline.workers.engine.frontend import answers, exchange, outputs, oversize, screening
from support.clusters.client import DEFAULTS, events, eventually, stage_pid
from support.clusters.local import frozen
from support.models import assert_greedy, random_prompt

HELLO = [{"role": "user", "content": "Grüß Gott, 世界!"}]


@pytest.fixture(scope="module")
def running(start_cluster):
    with start_cluster(max_queued_requests=16, max_num_seqs=16, num_gpu_blocks_override=600) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.assert_clean()


def without_ids(answer):
    return {name: value for name, value in answer.items() if name not in ("id", "created")}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": [random_prompt(1, 200), [4, 5]], "echo": True, "logprobs": 2}),
        (
            "completions",
            {"prompt": random_prompt(2, 200), "prompt_logprobs": 3, "n": 2, "temperature": 1, "seed": 1},
        ),
        ("chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1}),
    ],
)
def test_an_answer_that_is_built_in_pieces_on_a_thread_is_vllms(cluster, monkeypatch, route, body):
    def ask(parse_float):
        response = cluster.post(f"/v1/{route}", **DEFAULTS | body, cache_salt=str(time.time()))
        assert response.ok, response.text
        return without_ids(response.json(parse_float=parse_float)), sorted(response.headers)

    monkeypatch.setattr(answers, "_LARGE_ENTRIES", 1 << 30)
    monkeypatch.setattr(outputs, "_SCORES_AT_ONCE", 1 << 30)
    whole = ask(lambda text: pytest.approx(float(text), abs=1e-4))
    threads, pieces = [], answers._json_pieces
    monkeypatch.setattr(answers, "_LARGE_ENTRIES", 0)
    monkeypatch.setattr(answers, "_SLICE", 5)
    monkeypatch.setattr(outputs, "_SCORES_AT_ONCE", 16)
    monkeypatch.setattr(
        answers, "_json_pieces", lambda v: threads.append(threading.current_thread().name) or pieces(v)
    )
    assert ask(float) == whole
    assert threads and all(name.startswith("answers") for name in threads)


def test_a_large_chunk_of_a_stream_is_built_on_a_thread(cluster, monkeypatch):
    prompt, options = random_prompt(3, 200), {"echo": True, "logprobs": 2}
    expected = cluster.complete(prompt, **options)["logprobs"]
    monkeypatch.setattr(answers, "_LARGE_ENTRIES", 100)
    chunks = [event["choices"][0]["logprobs"] for event in events(cluster.stream(prompt, **options))]
    assert [token for chunk in chunks for token in chunk["tokens"]] == expected["tokens"]


def test_an_answer_of_more_than_4_mib_is_served(cluster):
    prompts = [random_prompt(seed, 400) for seed in range(8)]
    response = cluster.post("/v1/completions", prompt=prompts, prompt_logprobs=20, max_tokens=1)
    assert len(response.content) > 4 << 20
    assert [len(choice["prompt_logprobs"]) for choice in response.json()["choices"]] == [400] * 8


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", {"prompt": [7] * 200_000}, "200000 tokens"),
        ("completions", {"prompt": [[7], [7] * 200_000]}, "200000 tokens"),
        ("chat/completions", {"messages": HELLO * 20_000}, "at most 16384 messages"),
        ("chat/completions/batch", {"messages": [HELLO, HELLO * 20_000]}, "at most 16384 messages"),
    ],
)
def test_a_prompt_that_is_far_too_long_is_refused_unparsed(cluster, monkeypatch, route, body, cause):
    monkeypatch.delattr(screening, "json")
    response = cluster.post(f"/v1/{route}", **body)
    assert response.status_code == 400 and cause in response.text


def test_a_long_prompt_may_still_be_truncated(cluster):
    assert len(cluster.complete([7] * 200_000, truncate_prompt_tokens=9)["prompt_token_ids"]) == 9


def test_a_text_that_is_far_too_long_is_refused_before_it_is_all_tokenized(cluster, monkeypatch):
    monkeypatch.setattr(oversize, "_PIECE_CHARACTERS", 500)
    response = cluster.post("/v1/completions", prompt="q7" * 1600)
    assert response.status_code == 400 and "The prompt has 3200 characters" in response.text


def test_a_full_queue_refuses_before_the_body_is_parsed_and_has_room_beside_a_large_request(
    cluster, monkeypatch
):
    with frozen(stage_pid(cluster.replicas()[0], 0)):
        waiting = [cluster.abandon([[4]] * 64, n=4, temperature=1) for _ in range(2)]
        eventually(lambda: len(cluster.model.dispatcher.requests) == 512)
        assert cluster.metric("podline:requests_queued") > 480
        monkeypatch.delattr(screening, "json")
        assert cluster.post("/v1/completions", prompt=[4]).status_code == 429
        for connection in waiting:
            connection.close()


def test_the_largest_request_is_served_and_a_small_one_beside_it(cluster, tiny_model):
    with cluster.abandon([[4]] * 1024, n=4, temperature=1, max_tokens=1) as large:
        eventually(lambda: cluster.model.dispatcher.requests)
        assert_greedy(tiny_model, [5], cluster.tokens([5]))
        assert b"200 OK" in large.recv(100)


def test_the_prompts_of_a_request_share_its_large_options(cluster):
    options = {"logit_bias": {"5": 1}, "structured_outputs": {"choice": ["up", "down"]}, "ignore_eos": False}
    requests = cluster.model.dispatcher.requests
    with (
        frozen(stage_pid(cluster.replicas()[0], 0)),
        cluster.abandon([[4]] * 4, n=2, temperature=1, **options),
    ):
        eventually(lambda: len(requests) == 8)
        params = [request.job.work.args[0].sampling_params for request in list(requests.values())[1:]]
        assert params[0].logit_bias == {5: 1}
        assert len({(id(each.logit_bias), id(each.structured_outputs)) for each in params}) == 1


def test_a_grammar_that_waits_to_be_compiled_is_dropped_with_its_client(cluster):
    engine, release = cluster.supervisors["both-0"]._link_server.engine, threading.Event()
    for _ in range(8):
        engine.grammars.threads.submit(release.wait, 60)
    try:
        with cluster.abandon([4], structured_outputs={"regex": "a+"}, ignore_eos=False):
            [compiling] = eventually(lambda: list(engine.grammars._compiled.values()))
        eventually(compiling.cancelled, 10)
    finally:
        release.set()


@pytest.mark.parametrize(
    ("limit", "value", "cut_off"), [("MAX_UNREAD_BYTES", 1 << 20, 2), ("READ_SECONDS", 1, 3)]
)
def test_clients_that_do_not_read_are_cut_off(limit, value, cut_off, monkeypatch):
    monkeypatch.setattr(exchange, limit, value)

    async def answer(scope, receive, send):
        await send({"type": "http.response.body", "body": bytes(1 << 20)})

    async def ask():
        exchanges, read = exchange.Exchanges(answer, abort=None), []

        async def reads(message):
            read.append(message)

        async with asyncio.timeout(20):
            watcher = asyncio.create_task(exchanges.watch())
            deaf = [asyncio.create_task(exchanges({}, None, lambda _: asyncio.Future())) for _ in range(3)]
            await exchanges({}, None, reads)
            await asyncio.wait(deaf[:cut_off])
        watcher.cancel()
        assert sum(len(message["body"]) for message in read) == 1 << 20 and not read[-1].get("more_body")
        assert len(exchanges.open) == 3 - cut_off

    asyncio.run(ask())


@pytest.mark.slow
def test_a_stream_that_is_not_read_is_ended_and_its_room_freed(cluster, monkeypatch):
    monkeypatch.setattr(exchange, "READ_SECONDS", 0.5)
    # About 10 MB, since the kernel's buffers take 4.
    options = {"n": 4, "temperature": 1, "echo": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    with cluster.abandon([random_prompt(0, 400)] * 8, **options, stream=True) as connection:
        eventually(lambda: cluster.model.dispatcher.gate.sequences)
        eventually(lambda: not cluster.model.dispatcher.gate.sequences)
        assert b"[DONE]" not in b"".join(iter(lambda: connection.recv(1 << 20), b""))


def test_a_grpc_stream_that_is_dropped_unclosed_is_ended(cluster):
    request = GenerateRequest(text="Hello", sampling={"max_tokens": 400, "ignore_eos": True})
    stream = generate(cluster.ingress.app, request, SimpleNamespace(invocation_metadata=list), stream=True)

    async def read_one():
        return await anext(stream)

    assert asyncio.run_coroutine_threadsafe(read_one(), cluster.loop).result(60)
    eventually(lambda: not cluster.model.dispatcher.gate.sequences, 30)


def test_slow_admin_work_takes_no_thread_from_serving(cluster):
    release, loop = threading.Event(), cluster.loop
    slow = [asyncio.run_coroutine_threadsafe(proposals.vetted(60, release.wait), loop) for _ in range(40)]
    try:
        assert cluster.get("/metrics").ok and not any(each.done() for each in slow)
    finally:
        release.set()


def test_a_loop_that_dies_fails_its_processs_health(running, monkeypatch):
    """It comes last, since the cluster is of no use afterwards."""
    supervisor = running.supervisors["both-0"]
    assert running.metric("podline:event_loop_lag_seconds_count") and running.metric(
        "podline:queue_time_seconds_count"
    )
    assert supervisor.fault is None and running.ingress.fault is None
    monkeypatch.setattr(Reconciler, "_follow", lambda *_: 1 / 0)
    assert "'reconciler' has died of ZeroDivisionError" in eventually(lambda: supervisor.fault)
    monkeypatch.setattr(running.model.dispatcher, "receive", lambda *news: 1 / 0)
    assert "ZeroDivisionError" in eventually(lambda: running.ingress.fault)
    assert running.get("/health").status_code == 503
