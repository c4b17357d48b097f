"""Ends the stream of a request that fails with all of its text so far, and then its API's error event."""

import contextlib
import logging
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, NoReturn

from fastapi import FastAPI
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent
from vllm.entrypoints.anthropic.protocol import AnthropicError, AnthropicErrorResponse, translate_error_type
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorInfo, ErrorResponse
from vllm.exceptions import GenerationError, VLLMError, VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from podline.workers.engine.frontend.exchange import Exchange
from podline.workers.engine.hooks import hook, wrap

logger = logging.getLogger("ray.serve")

Events = AsyncGenerator[Any]


@contextlib.contextmanager
def explained_errors() -> Iterator[None]:
    """vLLM's engine client turns any error but its own into a 500 with no message."""
    try:
        yield
    except VLLMError:
        raise
    except ValueError as error:
        raise VLLMValidationError(str(error)) from error
    except Exception as error:
        logger.exception("A request could not be submitted")
        raise GenerationError(f"The server failed on this request ({type(error).__name__}).") from error


class Collector(RequestOutputCollector):
    """Where a request's results wait. In vLLM's, an error displaces the text that is still unread."""

    processor: OutputProcessor | None = None
    exchange: weakref.ref[Exchange] | None = None  # It holds us, and a cycle would wait for a collection.
    _error: Exception | None = None

    @hook(RequestOutputCollector)
    def put(self, output: Any) -> None:
        if self._error:
            return
        if not isinstance(output, Exception):
            if _has_ended_sequence(output) and (exchange := self.exchange and self.exchange()):
                exchange.note_versions(output)
            super().put(output)
            return
        for rest in self._withheld():
            super().put(rest)
        self._error = output
        if self.output is None:
            super().put(output)

    @hook(RequestOutputCollector)
    async def get(self) -> Any:
        """vLLM comes here whenever `get_nowait` has found nothing."""
        if self._error and self.output is None:
            raise self._error
        return await super().get()

    def _withheld(self) -> Iterator[RequestOutput]:
        """The text that waits for --stream-interval, or to see whether a stop string begins with it."""
        if not (self.aggregate and self.processor):
            return
        parent = self.processor.parent_requests.get(self.request_id)
        request_ids = parent.child_requests if parent else [self.request_id]
        for state in filter(None, map(self.processor.request_states.get, request_ids)):
            unsent = state.detokenizer.output_token_ids[state.sent_tokens_offset :]
            tokens = unsent if state.stream_interval > 1 else []
            state.stream_interval, state.detokenizer.stop_buffer_length = 1, 0
            rest = state.make_request_output(tokens, None, None, None)
            if tokens or rest.outputs[0].text:
                yield rest


def _has_ended_sequence(output: Any) -> bool:
    return isinstance(output, RequestOutput) and output.outputs[-1].weight_versions is not None


def end_failed_streams_properly(app: FastAPI) -> None:
    """vLLM's own streams of completions and chat completions do so already."""
    responses = app.state.openai_serving_responses
    wrap(responses, "_convert_generation_error_to_streaming_response")(_raise_again)
    wrap(responses, "responses_stream_generator")(_stream_response)
    wrap(app.state.anthropic_serving_messages, "message_stream_converter")(_stream_message)


class _ErrorEvent(ResponseErrorEvent):
    """The API's schema has the message at the top, but OpenAI's clients raise only for an `error` object."""

    error: ErrorInfo


class _FailedEvent(ResponseFailedEvent):
    response: ResponsesResponse


def _raise_again(_: Callable[..., str], error: GenerationError) -> NoReturn:
    """vLLM would make a chat's error of it, and then fail to read that as an event of this API."""
    raise error


async def _stream_response(
    stream: Callable[..., Events], request: Any, params: Any, results: Events, *more: Any, **options: Any
) -> Events:
    response, items, count = None, [], 0
    try:
        # Nothing is sent before the first result, so that an error until then gets its HTTP status.
        results = _starting_with(await anext(results), results)
        async with contextlib.aclosing(stream(request, params, results, *more, **options)) as events:
            async for event in events:
                if event.type == "response.created":
                    response = event.response
                elif event.type == "response.output_item.done":
                    items.append(event.item)
                count += 1
                yield event
    except Exception as cause:
        if not isinstance(cause, VLLMError):
            logger.exception("A response's stream has failed")
        error = create_error_response(cause).error
        summary = {"code": "invalid_prompt" if error.code < 500 else "server_error", "message": error.message}
        yield _ErrorEvent(type="error", sequence_number=count, param=error.param, error=error, **summary)
        if response:
            failed = response.model_copy(update={"status": "failed", "output": items, "error": summary})
            yield _FailedEvent(type="response.failed", sequence_number=count + 1, response=failed)
    finally:
        await results.aclose()


async def _starting_with(first: Any, rest: Events) -> Events:
    async with contextlib.aclosing(rest):
        yield first
        async for result in rest:
            yield result


async def _stream_message(convert: Callable[[Events], Events], chunks: Events) -> Events:
    """vLLM would first close the open block, and an agent runs a tool as soon as its block is closed."""
    error: ErrorInfo | None = None

    async def until_error() -> Events:
        nonlocal error
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if isinstance(chunk, ErrorResponse):
                    error = chunk.error
                    return
                yield chunk

    async with contextlib.aclosing(convert(until_error())) as events:
        async for event in events:
            if not error:
                yield event
    if error:
        cause = AnthropicError(type=translate_error_type(error.code), message=error.message)
        yield f"event: error\ndata: {AnthropicErrorResponse(error=cause).model_dump_json()}\n\n"
