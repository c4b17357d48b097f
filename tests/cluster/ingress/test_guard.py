"""The guard before real routes: clients that leave, calls that are displaced, and who is tokenized first."""

import asyncio
import codecs
import json
import threading
from types import SimpleNamespace

import httpx
import pytest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from podline.cluster.ingress.guard import Guard, run_until_gone
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.links import Intake
from podline.workers.engine.frontend.app import build_front_end
from podline.workers.engine.frontend.exchange import current_exchange
from podline.workers.engine.frontend.fields.rules import Server
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.engine.frontend.screening import Screen
from podline.workers.protocol.replica_messages import Refusal
from support.routing import Ingress


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("signal", ["cancel", "disconnect"])
def test_the_handler_ends_however_and_whenever_its_client_leaves(signal, streams):
    async def scenario():
        working, ended, inbound = asyncio.Event(), asyncio.Event(), asyncio.Queue()

        async def work():
            try:
                working.set()
                await asyncio.Event().wait()
                yield b""
            finally:
                ended.set()

        @with_cancellation
        async def handler(body, raw_request):
            return StreamingResponse(work()) if streams else Response(await anext(work()))

        async def app(scope, receive, send):
            await (await handler(None, Request(scope, receive)))(scope, receive, send)

        scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "app": Starlette()}
        exchange = asyncio.create_task(run_until_gone(app, scope, b"", inbound.get, asyncio.Queue().put))
        await working.wait()
        if signal == "cancel":
            exchange.cancel()
        else:
            inbound.put_nowait({"type": "http.disconnect"})
        await asyncio.wait([exchange, asyncio.create_task(ended.wait())], timeout=10)
        assert ended.is_set() and exchange.done()

    asyncio.run(scenario())


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def server(tiny_model):
    """It has room for two sequences, and a replica that answers only when a test makes it."""
    settings = {"scheduling_policy": "priority", "max_queued_requests": 1}
    ingress = Ingress(tiny_model, slots=1, **settings).with_one_replica()
    links = Intake(ingress.dispatcher, 1)
    with asyncio.Runner() as runner:
        front = runner.run(build_front_end(ingress.pools.generating, links, OutputQueue(1)))
        keys, gate = Keys(ingress.config), ingress.dispatcher.gate
        front.wrap_routes(lambda routes: Guard(routes, keys, gate, front.screen))
        http = httpx.AsyncClient(transport=httpx.ASGITransport(front.app), base_url="http://127.0.0.1")
        yield SimpleNamespace(
            ingress=ingress, front=front, http=http, run=lambda work: runner.run(asyncio.wait_for(work, 60))
        )


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("path", "stream", "kind", "urgently"),
    [
        ("/v1/chat/completions", False, "TooManyRequestsError", {"json": CHAT | {"priority": -1}}),
        ("/v1/chat/completions", True, "TooManyRequestsError", {"json": CHAT | {"priority": "-1"}}),
        ("/v1/messages", False, "rate_limit_error", {"json": CHAT, "headers": {"X-Vllm-Priority": "-1"}}),
        (
            "/v1/messages",
            True,
            "rate_limit_error",
            {
                "content": codecs.BOM_UTF8 + json.dumps(CHAT | {"priority": -1}).encode(),
                "headers": {"Content-Type": "application/json"},
            },
        ),
    ],
)
def test_a_displaced_request_gets_its_apis_429_and_one_that_has_begun_stays(
    server, path, stream, kind, urgently
):
    requests = server.ingress.dispatcher.requests

    async def send(path, **options):
        before, answer = set(requests), asyncio.create_task(server.http.post(path, **options))
        await until(lambda: set(requests) - before or answer.done())
        return answer, next(iter(set(requests) - before), None)

    async def scenario():
        begun, begun_id = await send("/v1/chat/completions", json=CHAT | {"priority": 9})
        server.ingress.generate("a", begun_id, [7])
        lesser, lesser_id = await send(path, json=CHAT | {"stream": stream})
        invalid = await server.http.post("/v1/chat/completions", json=CHAT | {"priority": -1, "typo": 1})
        assert invalid.status_code == 400 and lesser_id in requests
        urgent, urgent_id = await send("/v1/chat/completions", **urgently)

        answer = await lesser
        assert (answer.status_code, answer.json()["error"]["type"]) == (429, kind)
        assert "more urgent" in answer.text and answer.headers["retry-after"]
        await until(lambda: set(requests) == {begun_id, urgent_id})
        assert requests[urgent_id].job.priority == -1
        assert (await server.http.post("/v1/chat/completions", **urgently)).status_code == 429
        for each in begun, urgent:
            assert each.cancel()
        await until(lambda: not (requests or server.front.llm.output_processor.request_states))
        assert not server.ingress.dispatcher.gate.sequences

    server.run(scenario())


def test_the_priority_header_needs_the_policy():
    screen = Screen("model", "generate", 64, Server(set(), None))
    assert screen.priority_of("/v1/completions", b'{"priority": -1}', b"0") == 0
    with pytest.raises(Refusal, match="X-Vllm-Priority needs a server with --scheduling-policy priority"):
        screen.priority_of("/v1/completions", b"{}", b"-1")


def test_a_small_body_is_tokenized_while_larger_ones_of_every_size_are_stuck(server):
    release, executor = threading.Event(), server.front.llm.renderer._executor

    async def chunks():
        yield json.dumps({"prompt": "a " * 1000}).encode()

    async def scenario():
        for size in 30_000, 200_000, 10_000_000:
            token = current_exchange.set(SimpleNamespace(body_bytes=size))
            stuck = [executor.submit(release.wait, 120) for _ in range(4)]
            current_exchange.reset(token)
        headers = {"Content-Type": "application/json"}
        answer = await server.http.post("/tokenize", content=chunks(), headers=headers)
        assert answer.json()["count"] >= 1000 and not any(each.done() for each in stuck)

    try:
        server.run(scenario())
    finally:
        release.set()
