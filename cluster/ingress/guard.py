"""What every HTTP request passes before it reaches vLLM's routes: key, size, limit, options and room."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from podline.cluster.ingress.errors import ErrorShaper
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.status_page import PAGE_ROUTES
from podline.cluster.routing.gate import Call, Gate
from podline.workers.config.tenant import BATCH_PRIORITY, Tenant
from podline.workers.protocol.keeping import KEEPING
from podline.workers.protocol.replica_messages import Refusal

if TYPE_CHECKING:
    from podline.cluster.ingress.stored.responses import Responses
    from podline.workers.engine.frontend.screening import Screen

logger = logging.getLogger("ray.serve")

MAX_BODY_BYTES = 32 << 20
OPEN_ROUTES = {
    "/health",
    "/metrics",
    "/docs",
    "/docs/oauth2-redirect",
    "/redoc",
    "/openapi.json",
    *PAGE_ROUTES,
}
BODY, REFUSAL = "body", "refusal"  # in a request's state, if the switch has had to read it
TENANT = "tenant"  # there too. On an open route it is None without a valid key.
INSIDE = "inside"  # there too, for a job's request
UPLOAD_ROUTE, _OF_RESPONSES = "/v1/files", ("/v1/responses", "/v1/responses/input_tokens")
_BODY_SECONDS = 120
_BYTES_PER_TOKEN, _TOKENS_WITH_IMAGES = 4, 2048  # for a guess at a prompt that has yet to be read
_DISPLACED = (
    "The server's queue is full, and this request's place has gone to a more urgent one, or to a tenant that "
    "had fewer."
)


@dataclass
class Inside:
    """Stands for the key of a request that the ingress sends itself, for a job."""

    tenant: Tenant
    note_start: Callable[["Inside"], None]  # It has passed the gate.
    weights: str = ""  # The switch names those that will run it.


def offered_key(headers: dict[bytes, bytes]) -> bytes:
    bearer = headers.get(b"authorization", b"")
    return bearer[7:] if bearer[:7].lower() == b"bearer " else headers.get(b"x-api-key", b"")


class Guard:
    """The checks come in the order of their cost."""

    def __init__(
        self, app: ASGIApp, keys: Keys, gate: Gate, screen: "Screen", responses: "Responses | None" = None
    ) -> None:
        self._app = app
        self._responses = responses
        self._keys = keys
        self._gate = gate
        self._screen = screen

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        shaper = ErrorShaper(scope, send)
        try:
            await self._serve(scope, receive, shaper)
        except Exception as error:
            if shaper.has_begun:
                raise  # The connection is then cut, so that the answer can't pass for a whole one.
            await shaper.refuse(
                _as_refusal(error), error.headers if isinstance(error, HTTPException) else None
            )

    async def _serve(self, scope: Scope, receive: Receive, shaper: ErrorShaper) -> None:
        headers = dict(scope["headers"])
        path = get_route_path(scope)  # as the router will see it
        state, find = (
            scope.setdefault("state", {}),
            self._keys.find if path in OPEN_ROUTES else self._keys.check_key,
        )
        state[TENANT] = tenant = state[INSIDE].tenant if INSIDE in state else find(offered_key(headers))
        if refusal := state.get(REFUSAL):
            raise refusal
        if (scope["method"], path) == ("POST", UPLOAD_ROUTE):  # It reads its body itself, a piece at a time.
            return await self._app(scope, receive, shaper)
        body, priority = state.pop(BODY) if BODY in state else await read_body(receive, headers), 0
        if tenant and self._screen.runs_model(scope["method"], path):
            if tenant.is_in_a_batch:
                priority = BATCH_PRIORITY
            else:
                priority = self._screen.priority_of(path, body, headers.get(b"x-vllm-priority", b""))
                priority = _allowed_priority(tenant, priority)
                self._check_limit(tenant, shaper)
            self._gate.check(priority, tenant)
        admit = partial(self._admit, scope, receive, shaper, priority)
        if self._responses and scope["method"] == "POST" and path in _OF_RESPONSES and KEEPING not in state:
            return await self._responses.serve(scope, body, receive, shaper, admit)
        return await admit(body, shaper)

    async def _admit(
        self, scope: Scope, receive: Receive, shaper: ErrorShaper, priority: int, body: bytes, send: Send
    ) -> None:
        scope["state"]["body_bytes"] = len(body)
        body, sequences = self._screen(scope["method"], get_route_path(scope), body)
        run = partial(run_until_gone, self._app, scope, body, receive, send)
        if not sequences:
            return await run()
        most = min(self._screen.most_tokens, _TOKENS_WITH_IMAGES if b"base64" in body else len(body))
        guess = min(len(body) // _BYTES_PER_TOKEN, sequences * most)
        return await self._run_call(scope["state"], run, shaper, sequences, priority, guess)

    def _check_limit(self, tenant: Tenant, shaper: ErrorShaper) -> None:
        if balance := self._gate.limits.balance(tenant, time.monotonic()):
            shaper.headers = balance.headers
            if balance.is_used_up:
                self._gate.rejected += 1
                raise Refusal(
                    f"The tenant {tenant.name!r} has reached its limit of {balance.limit:,} tokens a minute. "
                    f"Try again in {balance.headers['Retry-After']} s.",
                    status=429,
                )

    async def _run_call(
        self,
        state: dict[str, Any],
        run: Callable[[], Awaitable[None]],
        shaper: ErrorShaper,
        sequences: int,
        priority: int,
        guess: int,
    ) -> None:
        """It has room at the gate for as long as it runs, unless a more urgent call takes that."""
        may_start, displacement = asyncio.Event(), asyncio.timeout(None)

        def displace() -> None:
            if shaper.silence():
                displacement.reschedule(0)

        self._gate.enter(call := Call(sequences, priority, may_start.set, displace, state[TENANT], guess))
        state["call"] = call.number
        try:
            async with displacement:
                await may_start.wait()
                if inside := state.get(INSIDE):
                    inside.note_start(inside)
                await run()
        except TimeoutError:
            if not displacement.expired():
                raise
        finally:
            self._gate.leave(call)
        if displacement.when() is not None:
            raise Refusal(_DISPLACED, status=429)


def _allowed_priority(tenant: Tenant, wanted: int) -> int:
    if wanted >= BATCH_PRIORITY:
        raise Refusal("'priority' is too large.", "priority")
    if (allowed := tenant.priority_for(wanted)) != wanted != 0:
        message = (
            f"The tenant {tenant.name!r} may ask for a priority of {allowed} or more, and not for {wanted}."
        )
        raise Refusal(message, "priority", status=403)
    return allowed


async def run_until_gone(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    """Runs one HTTP request so that its generation ends when its client goes, or when this is cancelled.

    Ray Serve cancels the task of a client that has gone. But until a response starts, vLLM's handler runs in
    a task of its own, which heeds only a disconnect. So the one is turned into the other.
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


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):  # The router has no such path, or no such method for it.
        return Refusal(f"{error.detail}.", status=error.status_code)
    logger.error("A request has failed", exc_info=error)
    return Refusal(f"The server failed on this request ({type(error).__name__}).", status=500)


async def read_body(receive: Receive, headers: dict[bytes, bytes]) -> bytes:
    too_large = Refusal(f"The request's body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise Refusal("The client left before it had sent its request.")
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"The request's body did not arrive within {_BODY_SECONDS} s.", status=408) from None
    return bytes(body)
