"""Lets the ingress store a response, and take one up again where another ingress has left it."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import FastAPI
from pydantic import Field, ValidationError
from starlette.responses import JSONResponse
from vllm.entrypoints.openai.responses import harmony, serving, streaming_events, utils
from vllm.entrypoints.openai.responses.protocol import ResponseInputList, ResponsesRequest, ResponsesResponse
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.utils import random_uuid
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from podline.workers.engine.frontend.exchange import Exchange, current_exchange
from podline.workers.engine.frontend.fields import settle_fields
from podline.workers.engine.frontend.fields.rules import Feature, Server
from podline.workers.engine.frontend.handling.truncation import at_any_length
from podline.workers.engine.hooks import require, wrap
from podline.workers.protocol.keeping import Keeping, Piece, tokens_of
from podline.workers.protocol.replica_messages import Refusal

_LOWEST_LOGPROB = -9999.0  # as vLLM reports it. JSON has no infinity, and no NaN.
_ANY_SERVER = Server(set(Feature), None)


def _keeping() -> Keeping | None:
    return exchange.keeping if (exchange := current_exchange.get()) else None


def let_responses_be_kept(app: FastAPI) -> None:
    handler = app.state.openai_serving_responses
    _stamp_responses_and_items()

    @wrap(handler, "create_responses")
    async def create(whole: Callable[..., Any], request: ResponsesRequest, *more: Any) -> Any:
        if keeping := _keeping():
            request.request_id = keeping.stamps["id"]
        return await whole(request, *more)

    @wrap(handler.engine_client, "generate")
    def generate(whole: Callable[..., Any], prompt: Any, *more: Any, **options: Any) -> Any:
        results, exchange = whole(prompt, *more, **options), current_exchange.get()
        if exchange is None or exchange.pieces is None:
            return results
        return _recorded(
            results, prompt["prompt_token_ids"], exchange, handler.engine_client.output_processor
        )

    @wrap(handler, "responses_full_generator")
    async def finish(whole: Callable[..., Any], request: Any, params: Any, *more: Any, **options: Any) -> Any:
        """A stream comes here too, before its last event."""
        if (keeping := _keeping()) and keeping.is_trial:
            _, _, model, *_ = more
            return ResponsesResponse.from_request(request, params, model, int(time.time()), [], "queued")
        response = await whole(request, params, *more, **options)
        if keeping and keeping.keep and isinstance(response, ResponsesResponse):
            try:
                await keeping.keep(response.model_dump_json(by_alias=True).encode())
            except Refusal as refusal:
                raise RetryableRequestError(str(refusal)) from None
        return response

    @app.post("/v1/responses/input_tokens")
    async def count_input_tokens(request: _ToCount) -> JSONResponse:
        # A client counts in order to learn whether its prompt is too long.
        with contextlib.nullcontext() if request.truncation == "auto" else at_any_length():
            render = handler.online_renderer.render_responses
            result = await handler._check_model(request) or await render(request)
        if isinstance(result, ErrorResponse):
            return JSONResponse(result.model_dump(mode="json"), result.error.code)
        tokens = len(result.engine_input["prompt_token_ids"])
        return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})


class _ToCount(ResponsesRequest):
    input: str | ResponseInputList = Field(default_factory=list)


@functools.cache
def _stamp_responses_and_items() -> None:
    def next_id() -> str:
        return f"{keeping.key}{next(keeping.numbers):x}" if (keeping := _keeping()) else random_uuid()

    for module in harmony, serving, streaming_events, utils:
        require(module.random_uuid is random_uuid, f"{module.__name__}.random_uuid")
        module.random_uuid = next_id

    def from_request(*arguments: Any, **options: Any) -> ResponsesResponse:
        response = plain(*arguments, **options)
        return response.model_copy(update=keeping.stamps) if (keeping := _keeping()) else response

    plain, ResponsesResponse.from_request = ResponsesResponse.from_request, staticmethod(from_request)


def check_items(array: bytes) -> None:
    """For a conversation, which has no model yet. An item that none takes would spoil all later turns."""
    try:
        settle_fields("/v1/responses", body := {"input": json.loads(array)}, _ANY_SERVER)
        ResponsesRequest.model_validate(body)
    except (Refusal, VLLMValidationError) as error:
        raise Refusal(str(error).replace(" in input[", " in items["), "items") from None
    except ValidationError as error:
        number = next((step for each in error.errors() for step in each["loc"] if isinstance(step, int)), 0)
        raise Refusal(f"items[{number}] lacks a field, or has one of the wrong type.", "items") from None


async def _recorded(
    results: AsyncGenerator[RequestOutput], prompt: list[int], exchange: Exchange, processor: OutputProcessor
) -> AsyncGenerator[RequestOutput]:
    """The earlier pieces, and then the results, each of which becomes a piece before it is passed on."""
    pieces = exchange.pieces
    assert pieces is not None
    is_resuming = bool(pieces)
    async with contextlib.aclosing(results):
        for piece in pieces:
            yield _as_result(piece, prompt, pieces[0].cached_tokens)
            await asyncio.sleep(0)
        if pieces and pieces[-1].finish:
            return
        async for result in results:
            if is_resuming and (state := processor.request_states.get(exchange.collectors[0].request_id)):
                # The replica tells no times of a request that it goes on with, and vLLM would count from 0.
                state.stats.queued_ts = state.stats.scheduled_ts = state.stats.first_token_ts
            is_resuming = False
            pieces.append(_as_piece(result, is_first=not pieces))
            result.num_cached_tokens = pieces[0].cached_tokens
            yield result


def take_up(state: RequestState, pieces: list[Piece]) -> None:
    """The detokenizer then holds back what it did before: half a character, or a stop string's beginning."""
    tokens = tokens_of(pieces)
    state.detokenizer.update(tokens, False)
    state.detokenizer._last_output_text_offset = sum(len(piece.text) for piece in pieces)
    state.sent_tokens_offset = len(tokens)


def _as_piece(result: RequestOutput, is_first: bool) -> Piece:
    [output] = result.outputs
    logprobs = output.logprobs and [
        {token: (max(_LOWEST_LOGPROB, x.logprob), x.rank, x.decoded_token) for token, x in position.items()}
        for position in output.logprobs
    ]
    cached = is_first * (result.num_cached_tokens or 0)
    return Piece(output.text, list(output.token_ids), logprobs, output.finish_reason, cached)


def _as_result(piece: Piece, prompt: list[int], cached: int) -> RequestOutput:
    logprobs = piece.logprobs and [
        {token: Logprob(*each) for token, each in position.items()} for position in piece.logprobs
    ]
    output = CompletionOutput(
        0, piece.text, piece.tokens, cumulative_logprob=None, logprobs=logprobs, finish_reason=piece.finish
    )
    return RequestOutput("", None, prompt, None, [output], bool(piece.finish), num_cached_tokens=cached)
