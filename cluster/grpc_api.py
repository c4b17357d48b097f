"""gRPC, as a translation to the ingress's own /v1/completions, so that both share every check and limit."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from starlette.types import ASGIApp, Message

from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse
from podline.workers.protocol.replica_messages import Refusal

_SERVICE = "podline.v1.Podline"
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_HEADERS = ("authorization", "x-api-key", "traceparent", "tracestate")
_GRAMMARS = {"json_schema": "json", "regex": "regex"}


def add_servicer(servicer: Any, server: Any) -> None:
    """For Ray Serve's `grpc_servicer_functions`."""
    codecs = GenerateRequest.FromString, GenerateResponse.SerializeToString
    methods = {
        "Generate": grpc.unary_unary_rpc_method_handler(servicer.Generate, *codecs),
        "GenerateStream": grpc.unary_stream_rpc_method_handler(servicer.GenerateStream, *codecs),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)


def health(request: Any, context: Any, is_healthy: bool) -> Any:
    """gRPC's standard health service, which like /health needs no key."""
    statuses = health_pb2.HealthCheckResponse
    if request.service not in ("", _SERVICE):
        context.set_code(grpc.StatusCode.NOT_FOUND)
        return statuses(status=statuses.SERVICE_UNKNOWN)
    return statuses(status=statuses.SERVING if is_healthy else statuses.NOT_SERVING)


async def generate(app: ASGIApp, request: Any, context: Any, stream: bool) -> AsyncGenerator[Any]:
    """A refusal is left in `context`. Serve cancels this when the client does, or its deadline passes."""
    metadata = context.invocation_metadata()
    headers = [(key.encode(), value.encode()) for key, value in metadata if key in _HEADERS]
    try:
        async with contextlib.aclosing(_post(app, _completion_request(request, stream), headers)) as answers:
            async for answer in answers:
                yield _response(answer)
    except Refusal as refusal:
        context.set_code(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL))
        context.set_details(str(refusal)[:2000])
        yield GenerateResponse()  # Serve passes the status on only with a message.


def _completion_request(request: Any, stream: bool) -> dict[str, Any]:
    if request.WhichOneof("prompt") is None:
        raise Refusal("The request has neither text nor tokens.")
    body: dict[str, Any] = {
        "prompt": list(request.tokens.ids) if request.HasField("tokens") else request.text,
        "model": request.model or None,
        "stream": stream,
        "stream_options": {"include_usage": True} if stream else None,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    for field, value in request.sampling.ListFields():
        if field.name in _GRAMMARS:
            body["structured_outputs"] = {_GRAMMARS[field.name]: value}
        else:
            body[field.name] = (
                dict(value) if field.message_type else list(value) if field.is_repeated else value
            )
    return body


def _response(answer: dict[str, Any]) -> Any:
    if error := answer.get("error"):
        raise Refusal(error["message"], status=error["code"])
    usage = answer.get("usage")
    return GenerateResponse(
        choices=[
            {
                "index": choice["index"],
                "text": choice["text"],
                "token_ids": choice.get("token_ids"),
                "logprobs": _logprobs(choice["logprobs"]) if choice.get("logprobs") else None,
                "finish_reason": choice.get("finish_reason"),
                "weight_versions": choice.get("weight_versions"),
            }
            for choice in answer["choices"]
        ],
        usage=usage and {name: usage[name] for name in ("prompt_tokens", "completion_tokens")},
    )


def _logprobs(table: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"logprob": own, "top": {int(token.removeprefix("token_id:")): value for token, value in top.items()}}
        for own, top in zip(table["token_logprobs"], table["top_logprobs"], strict=True)
    ]


async def _post(
    app: ASGIApp, body: dict[str, Any], headers: list[tuple[bytes, bytes]]
) -> AsyncGenerator[Any]:
    """The JSON that the route answers with, or each event of its stream."""
    content = json.dumps(body).encode()
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/completions",
        "query_string": b"",
        "extensions": {"grpc": {}},
        "headers": [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(content)),
            *headers,
        ],
    }
    inbound: asyncio.Queue[Message] = asyncio.Queue()
    outbound: asyncio.Queue[Message] = asyncio.Queue()
    inbound.put_nowait({"type": "http.request", "body": content})

    async def send(message: Message) -> None:
        outbound.put_nowait(message)
        await outbound.join()  # A client that doesn't read is then treated as it is over HTTP.

    call = asyncio.ensure_future(app(scope, inbound.get, send))
    call.add_done_callback(lambda _: outbound.put_nowait({}))

    def hang_up(_: object = None) -> None:
        inbound.put_nowait({"type": "http.disconnect"})  # vLLM then aborts whatever is still running.
        call.cancel()  # It may be waiting to send.

    # If a client cancels while a message is being written, gRPC ends its task without closing this generator.
    if reader := asyncio.current_task():
        reader.add_done_callback(hang_up)
    unread, is_whole = bytearray(), False
    try:
        while message := await outbound.get():
            unread += message.get("body", b"")
            is_whole = "body" in message and not message.get("more_body")
            if is_whole or unread.endswith(b"\n\n"):
                for event in unread.split(b"\n\n"):
                    if (payload := event.removeprefix(b"data: ")).startswith(b"{"):
                        yield json.loads(payload)
                unread.clear()
            outbound.task_done()
        await call
        if not is_whole:
            raise Refusal("The answer was cut off, because it was not being read.", status=429)
    finally:
        hang_up()
