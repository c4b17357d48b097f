"""Gives errors their status, and the shape of their API: Anthropic's for Messages, and else OpenAI's."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.routing import get_route_path
from starlette.types import Message, Scope, Send

from podline.workers.protocol.replica_messages import Refusal

# Other statuses go by 400 or 500.
_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_STATUSES = {kind: status for status, kind in _ANTHROPIC_TYPES.items()}
_ADVICE = {
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
    # The official clients would send a poisonous request twice more, and each try crashes replicas.
    500: {"X-Should-Retry": "false"},
    504: {"X-Should-Retry": "false"},  # The change may have been made.
}
_ERROR_EVENTS = (b'data: {"error"', b"event: error\n")


def _error_response(refusal: Refusal, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
    status, body = HTTPStatus(refusal.status), dict[str, Any]()
    if _is_anthropics(scope):
        kind = _ANTHROPIC_TYPES.get(status) or _ANTHROPIC_TYPES[status // 100 * 100]
        body |= {"type": "error", "error": {"type": kind, "message": str(refusal)}}
    else:
        kind = status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        body["error"] = {"message": str(refusal), "type": kind, "param": refusal.parameter, "code": status}
    # Lone surrogates from the client's own text would make the answer unencodable.
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    return Response(content, status, {**_ADVICE.get(status, {}), **(headers or {})}, "application/json")


class ErrorShaper:
    """A `send` that holds the status line of an error or a stream back until the body begins.

    vLLM checks some options only once it has begun to stream, and would report them under a 200. It also
    gives OpenAI's shape to the errors that it finds in a request for Messages before its handler runs.
    """

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope, self._send = scope, send
        self._held: Message | None = None
        self._is_replaced = False
        self.has_begun = False
        self.headers: Mapping[str, str] = {}  # for whatever answer it comes to

    async def __call__(self, message: Message) -> None:
        if self._is_replaced:
            return
        if message["type"] == "http.response.start":
            self._held = message
        elif start := self._held:
            if refusal := self._refusal_in(start, message.get("body", b"")):
                await self.refuse(refusal)
                return
            self._held, self.has_begun = None, True
            MutableHeaders(scope=start).update({**_ADVICE.get(start["status"], {}), **self.headers})
            await self._send(start)
            await self._send(message)
        else:
            await self._send(message)

    def silence(self) -> bool:
        """Drops whatever the route sends from now on, unless its answer has begun. Says whether it does."""
        self._is_replaced |= not self.has_begun
        return not self.has_begun

    async def refuse(self, refusal: Refusal, headers: Mapping[str, str] | None = None) -> None:
        """Sends an error in the place of an answer that has not begun."""
        self._is_replaced = self.has_begun = True
        answer = _error_response(refusal, self._scope, {**self.headers, **(headers or {})})
        await self._send(
            {"type": "http.response.start", "status": refusal.status, "headers": answer.raw_headers}
        )
        await self._send({"type": "http.response.body", "body": answer.body})

    def _refusal_in(self, start: Message, body: bytes) -> Refusal | None:
        if start["status"] >= 400 and _is_anthropics(self._scope):
            return Refusal(json.loads(body)["error"]["message"], status=start["status"])
        is_stream = Headers(scope=start).get("content-type", "").startswith("text/event-stream")
        if not (is_stream and body.startswith(_ERROR_EVENTS)):
            return None
        error = json.loads(body.partition(b"data: ")[2])["error"]
        status = _ANTHROPIC_STATUSES.get(error["type"], 500) if _is_anthropics(self._scope) else error["code"]
        return Refusal(error["message"], error.get("param"), status)


def _is_anthropics(scope: Scope) -> bool:
    return f"{get_route_path(scope)}/".startswith("/v1/messages/")
