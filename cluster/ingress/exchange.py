"""Runs one HTTP request so that its generation ends when its client goes."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


async def run_exchange(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    """Ray Serve cancels the task of a client that has gone.

    Until a response starts, vLLM's handler runs in a task of its own, which would outlive that
    cancellation and heeds only a disconnect. So the one is turned into the other.
    """
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]
    # From this version on, Starlette starts no tasks of its own to watch for a disconnect.
    scope["asgi"] = {"version": "3.0", "spec_version": "2.4"}
    gone, responding = asyncio.Event(), False

    def leave() -> None:
        gone.set()
        if responding:
            call.cancel()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        leave()

    async def replay() -> Message:
        if unread:
            return unread.pop()
        await gone.wait()
        return {"type": "http.disconnect"}

    async def respond(message: Message) -> None:
        nonlocal responding
        responding = True
        if gone.is_set():
            raise asyncio.CancelledError
        await send(message)

    call, watcher = asyncio.ensure_future(app(scope, replay, respond)), asyncio.create_task(watch())
    try:
        await asyncio.wait([call])
    finally:
        watcher.cancel()
        leave()
    if not call.cancelled():
        call.result()
