"""Shortens a prompt that is to be continued. vLLM would cut off its special tokens, and leave no room."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.params import TokenizeParams

from podline.workers.engine.hooks import wrap

_INSTRUCTING = ("system", "developer")
_MOST_SPECIAL_TOKENS = 16  # that are looked for at each end of a prompt
_USUAL_ANSWER = 4096  # tokens that are kept free for an answer without a limit
_takes_any_length = ContextVar("takes_any_length", default=False)


@contextlib.contextmanager
def at_any_length() -> Iterator[None]:
    """Within it, a chat that is too long for the model is rendered all the same."""
    token = _takes_any_length.set(True)
    try:
        yield
    finally:
        _takes_any_length.reset(token)


def _room_for(max_tokens: int | None, context: int) -> int:
    return min(context // 8, _USUAL_ANSWER) if max_tokens is None else max_tokens


def cut_only_text(renderer: BaseRenderer) -> None:
    @wrap(renderer, "render_cmpl_async")
    async def render_texts(render: Callable[..., Any], prompts: Any, params: Any = None, **more: Any) -> Any:
        if params is None or params.truncate_prompt_tokens is None:
            return await render(prompts, params, **more)
        inputs = await render(prompts, _unlimited(params), **more)
        for each in inputs:
            await _cut(renderer, each, params, ())
        return inputs

    @wrap(renderer, "render_chat_async")
    async def render_chats(
        render: Callable[..., Any], chats: Any, chat_params: Any, params: Any = None, **more: Any
    ) -> Any:
        params = _unlimited(params) if params and _takes_any_length.get() else params
        if params is None or params.truncate_prompt_tokens is None:
            return await render(chats, chat_params, params, **more)
        conversations, inputs = await render(chats, chat_params, _unlimited(params), **more)
        for messages, each in zip(conversations, inputs, strict=True):
            if len(each["prompt_token_ids"]) > _limit(params):
                _, samples = await render(_samples(messages), chat_params, _unlimited(params))
                await _cut(renderer, each, params, [sample["prompt_token_ids"] for sample in samples])
        return conversations, inputs


def _unlimited(params: TokenizeParams) -> TokenizeParams:
    return dataclasses.replace(params, truncate_prompt_tokens=None, max_total_tokens=None)


def _limit(params: TokenizeParams) -> int:
    """-1 asks for as much as leaves the answer room, though never for less than half of the context."""
    if params.truncate_prompt_tokens >= 0:
        return params.truncate_prompt_tokens
    context = params.max_total_tokens
    return context - min(_room_for(params.max_output_tokens, context), context // 2)


def _samples(messages: Sequence[Any]) -> list[list[Any]]:
    """Chats with next to no text. What a prompt shares with one at its ends is the template's own."""
    turns = [{"role": "user", "content": "\a"}]
    if messages[-1]["role"] == "assistant":
        turns.append({"role": "assistant", "content": "\a"})
    first = itertools.takewhile(lambda message: message["role"] in _INSTRUCTING, messages)
    instructions = [{"role": each["role"], "content": each["content"]} for each in first]
    return [instructions + turns, turns] if instructions else [turns]


def _count(marks: Iterable[bool]) -> int:
    return sum(itertools.takewhile(bool, marks))


async def _cut(renderer: BaseRenderer, prompt: Any, params: TokenizeParams, samples: Iterable[Any]) -> None:
    ids, limit, tokenizer = prompt["prompt_token_ids"], _limit(params), renderer.get_tokenizer()
    if len(ids) <= limit:
        return
    ends = ids[:_MOST_SPECIAL_TOKENS], ids[: -_MOST_SPECIAL_TOKENS - 1 : -1]
    # How many tokens to keep at the start and at the end. The first of these that leaves room is taken.
    frames = [
        *(
            (_count(map(int.__eq__, ids, each)), _count(map(int.__eq__, reversed(ids), reversed(each))))
            for each in samples
        ),
        tuple(_count(not tokenizer.decode([id], skip_special_tokens=True) for id in end) for end in ends),
    ]
    if not (fitting := [frame for frame in frames if sum(frame) < limit]):
        raise _refusal(limit, "leaves no room for text between the prompt's special tokens")
    (head, tail), excess = fitting[0], len(ids) - limit
    is_left = (params.truncation_side or tokenizer.truncation_side) == "left"
    start = head if is_left else len(ids) - tail - excess
    for places in prompt.get("mm_placeholders", {}).values():
        if any(place.offset < start + excess and start < place.offset + place.length for place in places):
            raise _refusal(limit, "would cut into an image's placeholder")
        places[:] = (
            dataclasses.replace(place, offset=place.offset - excess * (place.offset > start))
            for place in places
        )
    for name in {"prompt_token_ids", "prompt_echo_mask"} & prompt.keys():
        prompt[name] = prompt[name][:start] + prompt[name][start + excess :]
    if "prompt" in prompt:
        prompt["prompt"] = await renderer._async_tokenizer_decode(prompt["prompt_token_ids"])


def _refusal(limit: int, problem: str) -> VLLMValidationError:
    name = "truncate_prompt_tokens"
    return VLLMValidationError(f"Cutting the prompt to {limit} tokens {problem}.", parameter=name)


def drop_oldest_turns(online: OnlineRenderer) -> None:
    """For `truncation: "auto"` on Responses. If the last turn alone is too long, its text is cut."""
    context = online.model_config.max_model_len

    @wrap(online, "render_responses")
    async def render(whole: Callable[..., Any], request: ResponsesRequest, **options: Any) -> Any:
        async def fits(items: list[Any]) -> bool:
            trial = request.model_copy(update={"input": items, "truncation": "disabled"})
            try:
                prompt = getattr(await whole(trial, **options), "engine_input", None)
            except VLLMValidationError as error:
                return error.parameter not in ("input_text", "input_tokens")  # It comes again below.
            room = _room_for(request.max_output_tokens, context)
            return prompt is None or len(prompt["prompt_token_ids"]) + room <= context

        items = request.input
        if request.truncation == "auto" and isinstance(items, list) and not await fits(items):
            starts = _turn_starts(items)
            low, high = min(1, len(starts) - 1), len(starts) - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if await fits(_from(items, starts[middle])) else (middle + 1, high)
            request.input = _from(items, starts[low])
        return await whole(request, **options)

    @wrap(online, "render_responses_harmony_messages")
    def render_uncut(whole: Callable[..., Any], messages: Any, *, tok_params: Any = None, **more: Any) -> Any:
        """Harmony's prompt has no template whose ends could be kept, so it fits or is refused."""
        params = tok_params and dataclasses.replace(tok_params, truncate_prompt_tokens=None)
        params = _unlimited(params) if params and _takes_any_length.get() else params
        return whole(messages, tok_params=params, **more)


def _field(item: Any, name: str) -> str:
    return (item.get(name) if isinstance(item, dict) else getattr(item, name, None)) or ""


def _turn_starts(items: Sequence[Any]) -> list[int]:
    """A turn begins with a user's message, or after tools' results, so that no call loses its result."""
    results = [_field(item, "type").endswith("_output") for item in items]
    return [0] + [
        number
        for number in range(1, len(items))
        if _field(items[number], "role") == "user" or (results[number - 1] and not results[number])
    ]


def _from(items: list[Any], start: int) -> list[Any]:
    """Instructions stay, and so does the user's message that the first turn is working on."""
    asked = max(
        (at for at, item in enumerate(items[: start + 1]) if _field(item, "role") == "user"), default=-1
    )
    kept = (
        item for at, item in enumerate(items[:start]) if at == asked or _field(item, "role") in _INSTRUCTING
    )
    return [*kept, *items[start:]]
