"""However a client's leaving is signalled, and whenever, the work for it ends."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from podline.cluster.ingress.exchange import run_exchange


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("signal", ["cancel", "disconnect"])
def test_the_handler_ends(signal, streams):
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
        exchange = asyncio.create_task(run_exchange(app, scope, b"", inbound.get, asyncio.Queue().put))
        await working.wait()
        if signal == "cancel":
            exchange.cancel()
        else:
            inbound.put_nowait({"type": "http.disconnect"})
        await asyncio.wait([exchange, asyncio.create_task(ended.wait())], timeout=10)
        assert ended.is_set() and exchange.done()

    asyncio.run(scenario())
