"""Ways around what vLLM's handlers spend on every request and every chunk. None changes an answer."""

import asyncio
import bisect
import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.types import Send
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.outputs import RequestOutput
from vllm.renderers import BaseRenderer
from vllm.v1.metrics.stats import RequestStateStats

from podline.workers.engine.frontend.exchange import current_exchange
from podline.workers.engine.frontend.oversize import LARGE_BODY_BYTES
from podline.workers.engine.hooks import wrap

# Such a request is tokenized in less time than it takes to hand it to a thread and back.
_SMALL_BODY_BYTES = 1024
_SIZE_CLASSES = 4 << 10, 32 << 10, LARGE_BODY_BYTES


def render_by_size(renderer: BaseRenderer, small_in_place: bool) -> None:
    """vLLM's threads would have a small request wait behind large ones, so each size gets a thread."""
    threads = [ThreadPoolExecutor(1, f"prompts-{number}") for number in range(len(_SIZE_CLASSES) + 1)]

    @wrap(renderer._executor, "submit")
    def submit(_: Any, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        size = exchange.body_bytes if (exchange := current_exchange.get()) else 0
        if not (0 < size <= _SMALL_BODY_BYTES and small_in_place):
            return threads[bisect.bisect(_SIZE_CLASSES, size)].submit(work, *arguments, **options)
        future: Future[Any] = Future()
        try:
            future.set_result(work(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


def share_logit_bias() -> None:
    """vLLM would convert a request's `logit_bias` again for each of its prompts, all in one go."""
    convert = inspect.unwrap(CompletionRequest.to_sampling_params)

    @functools.wraps(convert)
    def to_sampling_params(request: CompletionRequest, *arguments: Any) -> Any:
        if not (request.logit_bias and (exchange := current_exchange.get())):
            return convert(request, *arguments)
        if "logit_bias" in exchange.shared:
            request = request.model_copy(update={"logit_bias": None})
        params = convert(request, *arguments)
        params.logit_bias = exchange.shared.setdefault("logit_bias", params.logit_bias)
        return params

    CompletionRequest.to_sampling_params = to_sampling_params


def copy_stats_quickly() -> None:
    """vLLM copies a request's figures for each chunk, and Python's own way is the slow one of pickling."""
    values = operator.attrgetter(*(field.name for field in dataclasses.fields(RequestStateStats)))
    RequestStateStats.__copy__ = lambda stats: RequestStateStats(*values(stats))


def write_plain_chunks(chat: OpenAIServingChat) -> None:
    """vLLM builds and checks three models for a chunk that differs from the last only in its text."""

    @wrap(chat, "chat_completion_stream_generator")
    async def stream_plainly(
        stream: Callable[..., AsyncGenerator[str]],
        request: ChatCompletionRequest,
        results: AsyncGenerator[RequestOutput],
        *more: Any,
        **options: Any,
    ) -> AsyncGenerator[str]:
        writer = None
        if (exchange := current_exchange.get()) and _has_plain_chunks(chat, request):
            writer = _ChunkWriter(exchange.send)
            results = writer.without_plain(results)
        async for event in stream(request, results, *more, **options):
            if writer:
                writer.learn(event)
            yield event


def _has_plain_chunks(chat: OpenAIServingChat, request: ChatCompletionRequest) -> bool:
    counts = request.stream_options and request.stream_options.continuous_usage_stats
    extras = request.logprobs, request.return_token_ids, counts, chat.enable_force_include_usage
    return chat.parser_cls is None and request.n in (None, 1) and not any(extras)


class _ChunkWriter:
    """Takes its pattern from vLLM's chunk for the first token, and leaves the last chunk to vLLM too."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._event = ""

    def learn(self, event: str) -> None:
        self._event = event

    async def without_plain(self, results: AsyncGenerator[RequestOutput]) -> AsyncGenerator[RequestOutput]:
        """When vLLM asks for the next result, all that it made of the last one has been sent."""
        async with contextlib.aclosing(results):
            async for result in results:
                yield result
                [output] = result.outputs
                if output.token_ids and output.finish_reason is None:
                    # In a task of its own, so that no token has to wake the dozen coroutines above this one.
                    yield await asyncio.create_task(self._write_until_last(results, output.text))

    async def _write_until_last(self, results: AsyncGenerator[RequestOutput], latest: str) -> RequestOutput:
        start, field, end = self._event.encode().rpartition(b'"delta":{"content":')
        before, after = start + field, end.removeprefix(msgspec.json.encode(latest))
        written: list[int] = []
        while True:
            result = await anext(results)
            [output] = result.outputs
            written += output.token_ids
            if output.finish_reason is not None:
                output.token_ids = written  # for vLLM's count of them
                return result
            event = before + msgspec.json.encode(output.text) + after
            await self._send({"type": "http.response.body", "body": event, "more_body": True})
