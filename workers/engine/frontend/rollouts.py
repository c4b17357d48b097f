"""Has answers say what a trainer needs: which weights made which tokens, and which experts those chose.

Once a model's weights have been updated, every route names them.
"""

import contextlib
import dataclasses
import json
from collections.abc import AsyncGenerator, Callable
from itertools import accumulate, groupby
from typing import Any

from starlette.datastructures import State
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.outputs import RequestOutput, WeightVersionSpan

from podline.workers.engine.frontend.exchange import current_exchange
from podline.workers.engine.hooks import wrap

_MESSAGE_DELTA = "event: message_delta\ndata: "


class _Message(AnthropicMessagesResponse):
    weight_versions: list[WeightVersionSpan] | None = None


def describe_rollouts(state: State) -> None:
    chat, completions, messages = (
        state.openai_serving_chat,
        state.openai_serving_completion,
        state.anthropic_serving_messages,
    )
    wrap(chat, "create_chat_completion")(_complete)
    wrap(completions, "create_completion")(_complete)
    wrap(chat, "beam_search")(_search)
    wrap(completions, "beam_search")(_search)
    wrap(state.serving_tokens, "serve_tokens")(_generate)
    wrap(state.openai_serving_chat_batch, "chat_completion_full_generator_batch")(_answer_batch)
    wrap(state.openai_serving_responses, "responses_full_generator")(_respond)
    wrap(messages, "messages_full_converter")(_convert_message)
    wrap(messages, "message_stream_converter")(_stream_message)


async def _complete(create: Callable[..., Any], request: Any, *more: Any) -> Any:
    if exchange := current_exchange.get():
        exchange.completion = request
        exchange.beams = {} if request.use_beam_search else None
        exchange.can_say_aborted = not request.use_beam_search
        exchange.has_room_for_experts = not (request.stream or request.use_beam_search or exchange.is_grpc)
    return await create(request, *more)


async def _generate(serve: Callable[..., Any], *arguments: Any) -> Any:
    if exchange := current_exchange.get():
        exchange.can_say_aborted = exchange.has_room_for_experts = True
    return await serve(*arguments)


async def _search(
    search: Callable[..., Any], *arguments: Any, **options: Any
) -> AsyncGenerator[RequestOutput]:
    """Each token of a beam was a request of its own."""
    exchange = current_exchange.get()
    async with contextlib.aclosing(search(*arguments, **options)) as results:
        async for result in results:
            for beam in result.outputs if exchange and exchange.beams else ():
                whole, first = (*result.prompt_token_ids, *beam.token_ids), len(result.prompt_token_ids)
                versions = (exchange.beams[hash(whole[:end])] for end in range(first, len(whole)))  # type: ignore
                runs = [(version, len(list(run))) for version, run in groupby(versions)]
                ends = accumulate(count for _, count in runs)
                beam.weight_versions = [
                    WeightVersionSpan(version, end - count, end)
                    for (version, count), end in zip(runs, ends, strict=True)
                ]
            yield result


def _spans() -> dict[str, list[WeightVersionSpan]]:
    return exchange.spans if (exchange := current_exchange.get()) and exchange.has_updated_weights else {}


def _only_spans() -> list[dict[str, Any]]:
    return [dataclasses.asdict(span) for spans in _spans().values() for span in spans]


async def _answer_batch(answer: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    response = await answer(*arguments, **options)
    for choice in response.choices if isinstance(response, ChatCompletionResponse) else ():
        choice.weight_versions = _spans().get(f"{response.id}_{choice.index}")
    return response


async def _respond(respond: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    response = await respond(*arguments, **options)
    if isinstance(response, ResponsesResponse) and (spans := _only_spans()):
        response.weight_versions = spans
    return response


def _convert_message(convert: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return _Message(**dict(convert(*arguments, **options)), weight_versions=_only_spans() or None)


async def _stream_message(convert: Callable[..., Any], *arguments: Any) -> AsyncGenerator[str]:
    async with contextlib.aclosing(convert(*arguments)) as events:
        async for event in events:
            if event.startswith(_MESSAGE_DELTA) and (spans := _only_spans()):
                fields = json.loads(event.removeprefix(_MESSAGE_DELTA)) | {"weight_versions": spans}
                event = f"{_MESSAGE_DELTA}{json.dumps(fields)}\n\n"
            yield event
