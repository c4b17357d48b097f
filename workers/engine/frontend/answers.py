"""Has vLLM's handlers build large answers on a thread, where they hold up no stream."""

import asyncio
import contextlib
import functools
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import pydantic_core
from fastapi import FastAPI
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
from vllm.outputs import RequestOutput

from podline.workers.engine.frontend.exchange import count_entries
from podline.workers.engine.hooks import wrap

_LARGE_ENTRIES = 2000
_ENTRIES_PER_CHOICE = 10  # what a choice costs, however short it is
_SLICE = 128  # items of a list that are serialized in one call, which holds the interpreter's lock
_NESTING_FIELDS = {"choices", "logprobs", "prompt_logprobs", "content", "top_logprobs"}
_WRITERS = ThreadPoolExecutor(2, "answers")


class _Written(Exception):
    """Takes a finished answer past vLLM's route, which would serialize it on the event loop."""


def write_large_answers_on_threads(app: FastAPI, may_have_experts: bool) -> None:
    router: Any = app.router
    router.middleware_stack = functools.partial(_route, router.middleware_stack)
    completions, chat = app.state.openai_serving_completion, app.state.openai_serving_chat

    @wrap(completions, "request_output_to_completion_response")
    def put_off(build: Callable[..., Any], results: list[RequestOutput], *more: Any, **options: Any) -> Any:
        later = functools.partial(build, results, *more, **options)
        return later if sum(map(_cost, results)) > _LARGE_ENTRIES else later()

    @wrap(completions, "create_completion")
    async def complete(create: Callable[..., Any], *arguments: Any) -> Any:
        answer = await create(*arguments)
        return await _write(answer) if isinstance(answer, functools.partial) else answer

    @wrap(chat, "chat_completion_full_generator")
    async def reply(make: Callable[..., Any], request: Any, results: Any, *more: Any, **options: Any) -> Any:
        if not (may_have_experts or _has_logprobs(request)):
            return await make(request, results, *more, **options)
        async with contextlib.aclosing(results):
            feeder = _Feeder(results)
            answer = await feeder.drive(make(request, feeder.results(), *more, **options))
        is_large = feeder.is_large and isinstance(answer, ChatCompletionResponse)
        return await _write(lambda: answer) if is_large else answer

    @wrap(chat, "chat_completion_stream_generator")
    def stream_reply(make: Callable[..., Any], request: Any, results: Any, *more: Any, **options: Any) -> Any:
        stream = functools.partial(make, request)
        return _stream(request, results, lambda results: stream(results, *more, **options))

    @wrap(completions, "completion_stream_generator")
    def stream(
        make: Callable[..., Any], request: Any, inputs: Any, results: Any, *more: Any, **rest: Any
    ) -> Any:
        return _stream(request, results, lambda results: make(request, inputs, results, *more, **rest))


async def _route(routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await routes(scope, receive, send)
        return
    except _Written as written:
        response = Response(written.args[0], media_type="application/json")
    await response(scope, receive, send)  # Out here, where the traceback no longer holds the results.


def _has_logprobs(request: Any) -> bool:
    asks = request.logprobs is not None and request.logprobs is not False  # 0 asks for the token's own.
    return asks or request.prompt_logprobs is not None or request.echo


def _cost(result: RequestOutput) -> int:
    return count_entries(result) + _ENTRIES_PER_CHOICE * len(result.outputs)


async def _write(build: Callable[[], BaseModel]) -> NoReturn:
    raise _Written(await asyncio.wrap_future(_WRITERS.submit(lambda: b"".join(_json_pieces(build())))))


def _json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, BaseModel):
        nested = {name: each for name, each in value if name in _NESTING_FIELDS and each}
        rest = pydantic_core.to_json(value, exclude=set(nested), by_alias=False)
        yield rest[:-1]
        for number, (name, each) in enumerate(nested.items()):
            yield b'%s"%s":' % (b"," if number or rest != b"{}" else b"", name.encode())
            yield from _json_pieces(each)
        yield b"}"
    elif isinstance(value, list):
        are_choices = hasattr(value[0], "finish_reason")
        for start in range(0, len(value), 1 if are_choices else _SLICE):
            yield b"," if start else b"["
            if are_choices:
                yield from _json_pieces(value[start])
            else:
                yield pydantic_core.to_json(value[start : start + _SLICE], by_alias=False)[1:-1]
        yield b"]"
    else:
        yield pydantic_core.to_json(value)


def _stream(request: Any, results: AsyncGenerator[Any], make: Callable[[Any], Any]) -> AsyncGenerator[str]:
    async def fed() -> AsyncGenerator[str]:
        async with contextlib.aclosing(results):
            events = make((feeder := _Feeder(results)).results())
            while (event := await feeder.drive(_next_event(events))) is not None:
                yield event

    return fed() if _has_logprobs(request) else make(results)


async def _next_event(events: AsyncGenerator[str]) -> str | None:
    """`anext` with a default would unpack a tuple that is sent through it."""
    async for event in events:
        return event
    return None


class _Feeder:
    """vLLM's coroutines wait for nothing but their results. So what one does between two can run anywhere."""

    def __init__(self, results: AsyncGenerator[Any]) -> None:
        self._results = results
        self._cost = 0  # since the event loop last had a break
        self.is_large = False

    async def results(self) -> AsyncGenerator[Any]:
        """For the coroutine that `drive` runs."""
        while (result := await _ask_the_feeder()) is not None:
            yield result

    async def drive(self, work: Awaitable[Any]) -> Any:
        steps = work.__await__()
        step = functools.partial(_advance, steps.send, None)
        while True:
            is_done, value = await asyncio.wrap_future(_WRITERS.submit(step)) if self.is_large else step()
            if is_done:
                return value
            try:
                result = await anext(self._results, None)
            except Exception as error:
                step = functools.partial(_advance, steps.throw, error)
                continue
            step = functools.partial(_advance, steps.send, result)
            if result is not None:
                self._cost += _cost(result[1] if isinstance(result, tuple) else result)
                self.is_large = self._cost > _LARGE_ENTRIES
                self._cost *= not self.is_large


@types.coroutine
def _ask_the_feeder() -> Generator[None, Any, Any]:
    return (yield)


def _advance(resume: Callable[[Any], Any], given: Any) -> tuple[bool, Any]:
    try:
        resume(given)
    except StopIteration as end:
        return True, end.value
    return False, None
