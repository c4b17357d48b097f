"""Tells which of a model's text has not become a tool call. That part belongs in the answer's content."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# From the outside in: what vLLM's parser engines call the markers, and what its other parsers do.
_TERMINALS = (
    ("TOOL_SECTION_START", "TOOL_SECTION_END"),
    ("TOOL_START", "TOOL_END"),
    ("INVOKE_PREFIX", "INVOKE_END"),
    ("INVOKE_PREFIX_DQ", "INVOKE_END"),
    ("FUNC_PREFIX", "FUNC_END"),
)
_ATTRIBUTES = (
    ("tool_calls_start_token", "tool_calls_end_token"),
    ("tool_call_start_token", "tool_call_end_token"),
)
_JSON_START = re.compile(r"\[\s*{|{")


class Markers(NamedTuple):
    start: str
    end: str  # Without one, a call ends where its JSON does.


def markers_of(tool_parser: Any) -> list[Markers]:
    """Those around a group of calls come first, and those around one call last."""
    if engine := getattr(tool_parser, "_parser_engine", None):
        terminal = engine.parser_engine_config.terminal_literal
        if mistrals := terminal("TOOL_CALLS"):
            return [Markers(mistrals, "")]
        pairs = [[terminal(name) for name in each] for each in _TERMINALS]
    else:
        pairs = [[getattr(tool_parser, name, None) for name in each] for each in _ATTRIBUTES]
    return [Markers(start, end) for start, end in pairs if start and end]


def text_beside_calls(text: str, markers: Sequence[Markers], names: Iterable[str]) -> str | None:
    """`names` are those of the calls that were made of it. None means that they were not all found."""
    unfound = deque(names)
    rest = "".join(_beside_calls(text, markers, unfound))
    return None if unfound else rest


def _beside_calls(text: str, markers: Sequence[Markers], names: deque[str]) -> Iterator[str]:
    (opening, closing), *inner = markers
    done = 0
    while names and (start := text.find(opening, done)) >= 0:
        yield text[done:start]
        if not closing:
            end = done = end_of_json(text, start + len(opening))
        elif (end := text.find(closing, start + len(opening))) < 0:
            end = done = len(text)
        else:  # An argument may itself hold the closing marker.
            following = text.find(opening, end + len(closing))
            end = text.rfind(closing, end, following if following >= 0 else len(text))
            done = end + len(closing)
        inside = text[start + len(opening) : end]
        if names[0] not in inside:
            yield text[start:done]
        elif not inner:
            names.popleft()
        elif (rest := "".join(_beside_calls(inside, inner, names))).strip():
            yield rest
    yield text[done:]


def end_of_json(text: str, start: int = 0) -> int:
    """Where the first object or list of objects ends. One that is unfinished takes up the rest."""
    if opening := _JSON_START.search(text, start):
        with contextlib.suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, opening.start())[1]
    return len(text)


def ends_inside_a_call(text: str, markers: Sequence[Markers]) -> bool:
    opening, closing = markers[-1]
    return bool(closing) and text.rfind(opening) > text.rfind(closing)


def unsent_end(text: str, sent: str) -> str:
    """If `sent` is not how the text begins, the parser has taken out markup, and is trusted."""
    if not sent:
        return text
    text, sent = text.lstrip(), sent.lstrip()
    return text[len(sent) :] if text.startswith(sent) else ""


class StreamedText:
    """Follows a tool parser through one stream, and decides what content goes out.

    From the first marker on, content waits for the end, when it is known which parts became calls.
    """

    def __init__(self, markers: Sequence[Markers]) -> None:
        self._markers = markers
        self._read: list[str] = []
        self._recent = ""  # A marker may be split between chunks.
        self.has_marker = False
        self._content: list[str] = []  # the parser's: sent before the first marker, and held after it
        self._held_from: int | None = None
        self.names: list[str] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._read)

    def read(self, text: str) -> None:
        self._read.append(text)
        if self._markers and not (self.has_marker or self.names):
            opening = self._markers[0].start
            self._recent = self._recent[-len(opening) :] + text
            self.has_marker = opening in self._recent

    def forget(self) -> None:
        """For when some of the text has gone out as reasoning, and must not also become content."""
        if self._held_from is None and not self.has_marker:
            self._read, self._content = [""], []

    def let_through(self, content: str) -> str:
        if self._held_from is not None:
            self._content.append(content)
            return ""
        if not self.has_marker:
            self._content.append(content)
            return content
        before = "".join(self._read).partition(self._markers[0].start)[0]
        sent, self._content = "".join(self._content), []
        self._held_from = len(before) if before.strip() else 0
        return unsent_end(before, sent) if before.strip() else ""

    def finish(self) -> str:
        text, content = "".join(self._read), "".join(self._content)
        if self._held_from is None:
            return "" if self.names else unsent_end(text, content)
        rest = text_beside_calls(text[self._held_from :], self._markers, self.names)
        return content if rest is None else rest if rest.strip() else ""
