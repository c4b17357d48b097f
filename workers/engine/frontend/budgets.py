"""Gives a request's thinking budget the markers of its reasoning, or says why it can't have one."""

from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.tokenizers import TokenizerLike

from podline.runner.errors import SetupError
from podline.workers.config.options import ReasoningMarkers
from podline.workers.protocol.work import Marker, ThinkingBudget

_THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
_MOST_TOKENS = 2**31  # No sequence is as long, and a message can carry it.


class Budgets:
    """vLLM asks a parser for its markers once. Here each request's is asked, since some depend on it."""

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike, given: dict[str, str] | None) -> None:
        self._parser_name = config.structured_outputs_config.reasoning_parser
        self._tokenizer, self._given = tokenizer, ReasoningMarkers(**given or {})
        config.reasoning_config = SimpleNamespace(enabled=True)  # vLLM then leaves the refusing to us.
        if given:
            try:
                self.of(0, None)
            except VLLMValidationError as error:
                raise SetupError(error.args[0]) from None

    def of(self, tokens: int, parser_options: dict[str, Any] | None) -> ThinkingBudget:
        parser, given = self._parser(parser_options or {}), self._given
        start = given.reasoning_start_str or (parser and parser.reasoning_start_str)
        end = (parser and parser.reasoning_end_str) or given.reasoning_end_str
        if not (start and end):
            if parser is None:
                raise _refusal("a server with --reasoning-parser, or with both markers in --reasoning-config")
            raise _refusal(
                f"the marker that {'begins' if end else 'ends'} the reasoning. The reasoning parser "
                f"{self._parser_name!r} names none, and neither does --reasoning-config"
            )
        if not (forced := given.reasoning_end_str or end).endswith(end):
            raise _refusal(f"a reasoning_end_str in --reasoning-config that ends with the parser's {end!r}")
        ending = self._spell(forced.removesuffix(end)) + self._spell(end)
        return ThinkingBudget(
            min(tokens, _MOST_TOKENS),
            Marker(start, self._spell(start)),
            Marker(end, self._spell(end)),
            ending,
            tuple(sorted(parser.reasoning_end_token_ids - set(ending))) if parser else (),
        )

    def _parser(self, options: dict[str, Any]) -> ReasoningParser | None:
        """Some name their markers only while thinking is switched on."""
        if not self._parser_name:
            return None
        make = ReasoningParserManager.get_reasoning_parser(self._parser_name)
        parser = make(self._tokenizer, **options)
        return parser if parser.reasoning_end_str else make(self._tokenizer, **_THINKING_ON)

    def _spell(self, text: str) -> tuple[int, ...]:
        """Mistral's tokenizers never make a special token of a text."""
        if (token := self._tokenizer.get_vocab().get(text)) is not None:
            return (token,)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))


def _refusal(need: str) -> VLLMValidationError:
    return VLLMValidationError(f"A thinking budget needs {need}.", parameter="thinking_token_budget")
