"""All that a model writes comes back as reasoning, content or a call. vLLM's parsers would drop some."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from starlette.datastructures import State
from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.parser.harmony_utils import is_function_recipient
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.harmony import HarmonyParser

from podline.workers.engine.frontend.handling import call_text
from podline.workers.engine.frontend.handling.tool_choice import (
    CALLS_ARE_JSON,
    ONLY_OFFERED_TOOLS,
    offered_names,
)
from podline.workers.engine.hooks import hook, wrap

_NAME = re.compile(r"[\w.:/-]+")


def keep_all_text(state: State) -> None:
    responses = state.openai_serving_responses
    chats = state.openai_serving_chat, state.openai_serving_chat_batch, state.anthropic_serving_messages
    # The one that is built on a tokenizer's response template has no parts to take hold of.
    if not issubclass(responses.parser or object, DelegatingParser):
        return
    responses.parser = lossless(responses.parser)
    wrap(responses, "_make_response_parser")(_make_for_request)
    for chat in chats:
        chat.parser_cls = responses.parser
        wrap(chat, "_make_parser")(_make_for_request)


def lossless(parser: type) -> type:
    bases = (_LosslessHarmony, parser) if issubclass(parser, HarmonyParser) else (_Streamed, parser, _Whole)
    return type(parser.__name__, bases, {})


def _make_for_request(make: Callable[..., Any], request: Any, *more: Any) -> Any:
    parser = make(request, *more)
    parser.prepare(request)
    return parser


def _takes_calls(request: Any) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def _is_object(arguments: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(arguments), dict)
    return False


def _prefill_of(request: Any) -> str | None:
    """The part of the answer's content that the client has written."""
    if not (getattr(request, "continue_final_message", False) and request.messages):
        return None
    return str(request.messages[-1].get("content") or "") or None


class _Whole(DelegatingParser):
    """Reads a finished answer. It comes after vLLM's class, whose own `parse` may build on this one."""

    _reasoning_parser: Any
    _tool_parser: Any
    _markers: Sequence[call_text.Markers]
    _offered: set[str]
    _takes_other_names: bool

    def _reasoning_markers(self) -> tuple[str, str]:
        parser = self._reasoning_parser
        return (parser.reasoning_start_str or "", parser.reasoning_end_str or "") if parser else ("", "")

    def _follow_grammar(self, request: Any) -> None:
        if self._tool_parser and getattr(request, CALLS_ARE_JSON, False):
            self._tool_parser.supports_required_and_named = True

    def _is_allowed(self, name: str) -> bool:
        """A client can tell the model that it has made a tool up, but prose is no name."""
        return name in self._offered or (self._takes_other_names and bool(_NAME.fullmatch(name)))

    @hook(DelegatingParser)
    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Any = (),
    ) -> tuple[str | None, str | None, Any]:
        self._initialize_history_tool_call_cnt(request)
        reasoning, content = self._reasoning_in(model_output, request)
        calls, content = self._calls_in(content, request, enable_auto_tools)
        return reasoning, content, calls

    def _reasoning_in(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        reasoning, content = self.extract_reasoning(model_output, request)
        opening, closing = self._reasoning_markers()
        before = model_output.partition(opening)[0] if opening and opening in model_output else ""
        if closing and closing in before and not self._reasoning_parser.engine_based_streaming:
            reasoning, _, content = model_output.partition(closing)  # The answer only mentions the marker.
        elif closing not in before and before.strip() not in f"{reasoning or ''}{content or ''}":
            reasoning = before + (reasoning or "")
        return reasoning, content

    def _calls_in(self, content: str | None, request: Any, enable_auto_tools: bool) -> Any:
        self._follow_grammar(request)
        found, parsed = self._extract_tool_calls(content, request, enable_auto_tools)
        if not (content and self._tool_parser):
            return found, parsed
        found = found or []
        calls = list(
            itertools.takewhile(lambda c: self._is_allowed(c.name) and _is_object(c.arguments), found)
        )
        start = content.find(self._markers[0].start) if self._markers else -1
        if start >= 0 and calls == found and self._is_cut_off(content, request):
            calls = calls[: content.count(self._markers[-1].end)]
        if not calls:
            is_lost = found or start >= 0 or call_text.unsent_end(content, parsed or "")
            return [], content if is_lost else parsed
        names = (call.name for call in calls)
        rest = None if start < 0 else call_text.text_beside_calls(content[start:], self._markers, names)
        if rest is None:
            return (calls, parsed) if calls == found else ([], content)
        return calls, content[:start] + rest if rest.strip() else parsed

    def _is_cut_off(self, content: str, request: Any) -> bool:
        """A parser engine would make a call of what there is, less the argument that was being written."""
        is_stop = self._markers[-1].end in (request.stop or ())
        is_open = call_text.ends_inside_a_call(content, self._markers)
        return self._tool_parser.engine_based_streaming and is_open and not is_stop


class _Streamed(_Whole):
    """Reads an answer as it comes."""

    def __init__(self, tokenizer: Any, tools: Any = None, *more: Any, **options: Any) -> None:
        super().__init__(tokenizer, tools, *more, **options)
        if not tools:
            self._tool_parser = None
        self._markers = call_text.markers_of(self._tool_parser)
        self._stream = call_text.StreamedText(self._markers)
        self._offered = set()
        self._takes_other_names = True
        self._forbidden_calls: set[int] = set()
        self._arguments: dict[int, str] = {}
        self._waiting: tuple[str, list[int]] = "", []

    def prepare(self, request: Any) -> None:
        if not _takes_calls(request):
            self._tool_parser = None
        self._offered = offered_names(request)
        self._takes_other_names = not getattr(request, ONLY_OFFERED_TOOLS, False)
        opening, closing = self._reasoning_markers()
        if (prefill := _prefill_of(request)) and not (
            opening and opening in prefill and closing not in prefill
        ):
            self._reasoning_parser = None  # It would wait for the end of reasoning that is already over.
        # vLLM chose its way of streaming by the parsers that it had.
        parsers = filter(None, (self._reasoning_parser, self._tool_parser))
        self._engine_based = self._stream_state.engine_based = all(p.engine_based_streaming for p in parsers)
        self._reasoning_engine_streams_all = self._tool_parser is None and getattr(
            self._reasoning_parser, "opens_reasoning_in_content", False
        )

    @hook(DelegatingParser)
    def _extract_tool_calls_streaming(self, *, delta_text: str, **others: Any) -> Any:
        self._stream.read(delta_text)
        return super()._extract_tool_calls_streaming(delta_text=delta_text, **others)

    @hook(DelegatingParser)
    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        self._follow_grammar(request)
        pieces = list(self._split_at_markers(delta_text, delta_token_ids, request, finished))
        content, reasoning, calls = "", "", list[Any]()
        for number, (text, ids) in enumerate(pieces, 1):
            is_last = finished and number == len(pieces)
            had_begun = self._stream.has_begun
            delta = super().parse_delta(text, ids, request, prompt_token_ids, finished=is_last)
            said = (delta and delta.content) or ""
            content += self._stream.let_through(said) if self._stream.has_begun else said
            if delta:
                if delta.reasoning and had_begun:
                    self._stream.forget()
                reasoning += delta.reasoning or ""
                calls += filter(self._note_call, delta.tool_calls)
        if finished:
            content += self._stream.finish()
        parts = {"content": content, "reasoning": reasoning, "tool_calls": calls}
        parts = {name: part for name, part in parts.items() if part}
        return DeltaMessage(**parts) if parts else None

    def _note_call(self, call: Any) -> bool:
        if name := call.function and call.function.name:
            if self._is_allowed(name):
                self._stream.names.append(name)
            else:
                self._forbidden_calls.add(call.index)
        more = call.function and call.function.arguments
        if more and self._markers and not self._markers[-1].end:
            # With no marker to end a call, the parser takes the text after it for more arguments.
            sent = self._arguments.get(call.index, "")
            whole = sent + more
            end = call_text.end_of_json(whole) if "}" in sent[-1:] + more else len(whole)
            self._arguments[call.index], call.function.arguments = whole[:end], whole[len(sent) : end]
        return call.index not in self._forbidden_calls

    @functools.cached_property
    def _marker_tokens(self) -> dict[int, str]:
        vocabulary = self.model_tokenizer.get_vocab()
        markers = itertools.chain(self._reasoning_markers(), *self._markers)
        return {vocabulary[marker]: marker for marker in markers if marker in vocabulary}

    def _split_at_markers(
        self, text: str, ids: list[int], request: Any, finished: bool
    ) -> Iterator[tuple[str, list[int]]]:
        """Parsers expect a marker to come alone, and its text to come with its token.

        A busy ingress merges chunks, and with stop strings the text lags behind the tokens.
        """
        text, ids, self._waiting = self._waiting[0] + text, self._waiting[1] + ids, ("", [])
        # Inside a call, a parser that is no engine takes one step for a chunk, however much that holds.
        is_stepwise = self._tool_parser and not self._tool_parser.engine_based_streaming
        done = 0
        for place, token in enumerate(ids):
            piece = marker = self._marker_tokens.get(token)
            if not marker and len(ids) > 1 and is_stepwise and (done or self._stream.has_marker):
                piece = self.model_tokenizer.decode([token])
            before, found, after = text.partition(piece) if piece else ("", "", "")
            if found:
                if before or place > done:
                    yield before, ids[done:place]
                yield found, [token]
                text, done = after, place + 1
            elif marker and request.stop and not finished:
                self._waiting = text, ids[done:]
                return
        if text or ids[done:] or finished:
            yield text, ids[done:]


class _LosslessHarmony(HarmonyParser):
    """A message to a tool that the request can't call becomes one to the user."""

    _takes_calls = False

    def prepare(self, request: Any) -> None:
        can_parse = self.tool_parser is not None or isinstance(request, ResponsesRequest)
        self._takes_calls = can_parse and _takes_calls(request)

    @hook(HarmonyParser)
    def _normalize_recipient(self, recipient: str | None) -> str | None:
        name = super()._normalize_recipient(recipient)
        return name if name and self._takes_calls and is_function_recipient(name) else None
