"""Sends a request from within the ingress, through all that a client's passes but the check of its key."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message

from podline.cluster.ingress.guard import INSIDE, Inside


async def post(
    app: ASGIApp, path: str, body: bytes, inside: Inside, take: Callable[[int, bytes], None], **state: Any
) -> None:
    """`take` is given the status with each part of the answer. To cancel this aborts the request."""
    unread, status = [{"type": "http.request", "body": body}], 0
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "state": {INSIDE: inside} | state,
    }
    scope["headers"] = [(b"content-type", b"application/json")]

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        if content := message.get("body"):
            take(status, content)

    await app(scope, receive, send)
