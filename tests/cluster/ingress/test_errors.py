"""Every API's errors and failed streams, as its official client reads them."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent

from podline.cluster import grpc_api
from podline.cluster.generate_pb2 import GenerateRequest
from podline.cluster.ingress import guard
from podline.cluster.routing.dispatcher import POISONOUS
from podline.cluster.routing.gate import STOPPING
from support.clusters.scripted import KEY, scripted

TEXT = "The answer so far"
STOP = ["far away"]  # The end of the text is held back, since this might follow.
HELLO = [{"role": "user", "content": "Hello"}]
MESSAGE = {"model": "m", "messages": HELLO, "max_tokens": 64}
DEAD_END = "No token is left that satisfies 'min_tokens'."
CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
KINDS = {400: "invalid_request_error", 500: "api_error", 503: "overloaded_error"}


# What happens, and the status and the words with which the client learns of it.
FAILURES = {
    "shutdown": (lambda server, name: server.outputs.fail(name, STOPPING, retryable=True), 503, STOPPING),
    "poison": (lambda server, name: server.outputs.fail(name, POISONOUS, retryable=False), 500, POISONOUS),
    "dead end": (lambda server, name: server.outputs.refuse(name, DEAD_END), 400, "No token is left"),
    "abort": (lambda server, _: server.front.abort(None), 503, "aborted by an administrator"),
}
FAILS_EVERY_ROUTE = ["shutdown", "poison", "dead end"]


@pytest.fixture(scope="module")
def shared_server(tiny_settings):
    parsers = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "stream_interval": 2}
    with scripted(tiny_settings | parsers) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.text, shared_server.end = TEXT, shared_server.finish
    yield shared_server
    assert not shared_server.gate.sequences and not shared_server.front.llm.output_processor.request_states


def fail_with(server, cause):
    happen, status, words = FAILURES[cause]
    server.end = lambda name: happen(server, name)
    return status, words


async def completion(server, stream):
    answer = await server.openai.completions.create(
        model="m", prompt="Hi", max_tokens=64, stop=STOP, stream=stream
    )
    async for chunk in answer:
        yield chunk.choices[0].text


async def chat(server, stream):
    async for chunk in await server.openai.chat.completions.create(**MESSAGE, stop=STOP, stream=stream):
        yield chunk.choices[0].delta.content or ""


async def response(server, stream):
    answer = await server.openai.responses.create(
        model="m", input="Hi", extra_body={"stop": STOP}, stream=stream
    )
    async for event in answer:
        yield event.delta if event.type == "response.output_text.delta" else ""


async def message(server, stream):
    async for event in await server.anthropic.messages.create(**MESSAGE, stop_sequences=STOP, stream=stream):
        yield event.delta.text if event.type == "content_block_delta" else ""


def read(server, api, stream=True):
    """The text, and the error that ended it."""

    async def gather():
        text = ""
        with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
            async for piece in api(server, stream):
                text += piece
        return text, raised.value

    return server.run(gather())


def events_of(answer):
    return [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]


CASES = [(api, cause) for api in (completion, chat) for cause in FAILS_EVERY_ROUTE]
CASES += [(api, cause) for api in (response, message) for cause in FAILURES]


@pytest.mark.parametrize(("api", "cause"), CASES)
def test_a_stream_has_all_of_its_text_and_then_the_error(server, api, cause):
    status, words = fail_with(server, cause)
    text, error = read(server, api)
    assert text == TEXT and words in str(error)
    assert error.body["error"]["type"] == KINDS[status] if api is message else error.body["code"] == status


@pytest.mark.parametrize(("stream", "text"), [(True, ""), (False, TEXT)])
@pytest.mark.parametrize(("api", "cause"), CASES)
def test_an_error_before_anything_is_sent_has_its_status(server, api, cause, stream, text):
    server.text, (status, words) = text, fail_with(server, cause)
    _, error = read(server, api, stream)
    assert error.status_code == status and words in str(error)
    assert ("retry-after" in error.response.headers) == (status == 503)
    assert (error.response.headers.get("x-should-retry") == "false") == (status == 500)
    assert api is not message or (error.body["type"], error.body["error"]["type"]) == ("error", KINDS[status])


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_where_there_is_a_finish_reason_for_an_abort_it_follows_all_of_the_text(server, path):
    fail_with(server, "abort")
    asked = {"messages": HELLO} if "chat" in path else {"prompt": "Hi"}
    choices = [each["choices"][0] for each in events_of(server.post(path, **asked, stop=STOP, stream=True))]
    assert "".join(each.get("text") or each.get("delta", {}).get("content", "") for each in choices) == TEXT
    assert choices[-1]["finish_reason"] == "abort"


def test_an_empty_list_of_ids_aborts_nobody(server):
    server.end = lambda name: server.front.abort([]) or server.finish(name)
    assert server.post("/v1/completions", prompt="Hi").json()["choices"][0]["finish_reason"] == "stop"


def test_every_choice_keeps_its_text_when_one_fails(server):
    def fail_the_second(name):
        if name.startswith("1_"):
            server.outputs.fail(name, STOPPING, retryable=True)

    server.end, texts = fail_the_second, ["", ""]
    *chunks, error = events_of(server.post("/v1/completions", prompt="Hi", n=2, stop=STOP, stream=True))
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [TEXT, TEXT] and error["error"]["code"] == 503


def test_a_failed_response_ends_with_the_events_of_its_api(server):
    fail_with(server, "shutdown")
    events = events_of(server.post("/v1/responses", input="Hi", stream=True))
    error, failed = (
        ResponseErrorEvent.model_validate(events[-2]),
        ResponseFailedEvent.model_validate(events[-1]),
    )
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert (failed.response.id, failed.response.status) == (events[0]["response"]["id"], "failed")
    assert error.message == failed.response.error.message == STOPPING
    assert not any(each["type"].endswith((".done", ".completed")) for each in events)


def test_a_tool_call_that_was_cut_short_is_not_closed(server):
    server.text = '<tool_call>{"name": "remove", "arguments": {"path": "/home/me'
    fail_with(server, "shutdown")
    tools = [{"name": "remove", "input_schema": {"type": "object"}}]
    events = events_of(server.post("/v1/messages", **MESSAGE, tools=tools, stream=True))
    assert events[1]["content_block"]["type"] == "tool_use"
    assert [each["type"] for each in events[-2:]] == ["content_block_delta", "error"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("cause", FAILS_EVERY_ROUTE)
def test_grpc_ends_with_a_status(server, cause, stream):
    (status, words), said = fail_with(server, cause), []
    context = SimpleNamespace(
        invocation_metadata=lambda: [("x-api-key", KEY)], set_code=said.append, set_details=said.append
    )

    async def call():
        answers = grpc_api.generate(server.front.app, GenerateRequest(text="Hi"), context, stream)
        return "".join([choice.text async for answer in answers for choice in answer.choices])

    assert server.run(call()) == TEXT * stream and said[0] == CODES[status] and words in said[1]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", [completion, chat, response, message])
def test_a_bug_is_a_500(server, api, stream, monkeypatch):
    monkeypatch.setattr(server, "submit", lambda job: 1 / 0)
    _, error = read(server, api, stream)
    assert error.status_code == 500 and "ZeroDivisionError" in str(error)


def test_a_request_that_is_refused_at_the_last_moment_leaves_nothing_behind(server):
    grammar = {"choice": ["a"]}  # It travels with all of the request's options.
    answer = server.post("/v1/completions", prompt="Hi", structured_outputs=grammar, stream_interval=2**70)
    assert answer.status_code == 400 and "too large a number" in answer.text


async def never_whole():
    yield b"{"
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("status", "kind", "changes"),
    [
        (400, "invalid_request_error", {"json": MESSAGE | {"messages": 7}}),
        (400, "invalid_request_error", {"json": MESSAGE | {"max_token": 7}}),
        (400, "invalid_request_error", {"content": b"{"}),
        (400, "invalid_request_error", {"json": MESSAGE, "headers": {"Content-Type": "text/plain"}}),
        (401, "authentication_error", {"json": MESSAGE, "headers": {"X-Api-Key": "wrong"}}),
        (404, "not_found_error", {"json": MESSAGE | {"model": "another"}}),
        (404, "not_found_error", {"url": "/v1/messages/batches"}),
        (405, "invalid_request_error", {"method": "GET"}),
        (408, "timeout_error", {}),
        (413, "request_too_large", {"content": b" " * 2000}),
        (429, "rate_limit_error", {"json": MESSAGE}),
    ],
)
def test_messages_are_refused_in_anthropics_shape(server, monkeypatch, status, kind, changes):
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 1000)
    if status == 408:
        monkeypatch.setattr(guard, "_BODY_SECONDS", 0.01)
        changes = {"content": never_whole()}
    with monkeypatch.context() as patch:
        patch.setattr(server.gate, "sequences", 100 * (status == 429))
        answer = server.run(server.http.request(**{"method": "POST", "url": "/v1/messages"} | changes))
    said = answer.json()["error"]["message"]
    assert said and answer.status_code == status
    assert answer.json() == {"type": "error", "error": {"type": kind, "message": said}}


def test_a_wrong_path_or_method_gets_openais_shape(server):
    lost, wrong = server.post("/v1/chat"), server.run(server.http.get("/v1/completions"))
    assert (lost.json()["error"]["code"], wrong.json()["error"]["code"]) == (404, 405)
    assert wrong.headers["allow"] == "POST"
