"""Adds up the tokens that a batch's rows report."""

from typing import Any

import msgspec


class _Details(msgspec.Struct):
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0


class _Counts(msgspec.Struct):
    """Responses has its own names for them."""

    prompt_tokens: int | None = 0
    input_tokens: int | None = 0
    completion_tokens: int | None = 0
    output_tokens: int | None = 0
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Body(msgspec.Struct):
    usage: _Counts | None = None


class _Response(msgspec.Struct):
    body: _Body | None = None


class _Written(msgspec.Struct):
    response: _Response | None = None


class BatchUsage:
    def __init__(self) -> None:
        self._input = self._cached = self._output = self._reasoning = 0

    def add(self, row: bytes) -> None:
        response = msgspec.json.decode(row, type=_Written).response
        if counts := response and response.body and response.body.usage:
            self._input += counts.prompt_tokens or counts.input_tokens or 0
            self._output += counts.completion_tokens or counts.output_tokens or 0
            self._cached += (
                counts.prompt_tokens_details or counts.input_tokens_details or _Details()
            ).cached_tokens or 0
            details = counts.completion_tokens_details or counts.output_tokens_details or _Details()
            self._reasoning += details.reasoning_tokens or 0

    def as_json(self) -> dict[str, Any]:
        return {
            "input_tokens": self._input,
            "input_tokens_details": {"cached_tokens": self._cached},
            "output_tokens": self._output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning},
            "total_tokens": self._input + self._output,
        }
