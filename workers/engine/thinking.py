"""Follows a sequence into and out of its reasoning, and says which token a spent budget forces."""

import functools
from collections.abc import Sequence

from vllm.tokenizers import TokenizerLike

from podline.workers.protocol.work import Marker, ThinkingBudget


class MarkerReader:
    """Finds markers by their tokens. One of several tokens is also found by its text.

    A tokenizer joins the ends of such a marker with the characters beside it, in many ways.
    """

    def __init__(self, tokenizer: TokenizerLike) -> None:
        self._tokenizer = tokenizer
        self._text_of_token = functools.cache(lambda token: self._text_of([token]))
        self.end_of_turn: int | None = tokenizer.eos_token_id

    def ends_at(self, marker: Marker, tokens: list[int], end: int) -> bool:
        text, spelling = marker
        if len(spelling) == 1:
            return tokens[end - 1] == spelling[0]
        if tuple(tokens[max(end - len(spelling), 0) : end]) == spelling:
            return True
        if text[-1] not in self._text_of_token(tokens[end - 1]):
            return False
        tail = tokens[max(end - len(text.encode()), 0) : end]
        return self._text_of(tail).count(text) > self._text_of(tail[:-1]).count(text)

    def _text_of(self, tokens: list[int]) -> str:
        """A model may have more tokens than its tokenizer."""
        known = [token for token in tokens if token <= self._tokenizer.max_token_id]
        return self._tokenizer.decode(known, skip_special_tokens=False)


class Thinking:
    """All that it says follows from the tokens alone, so any replica goes on as the last one would have."""

    def __init__(self, budget: ThinkingBudget, reader: MarkerReader, prompt: list[int]) -> None:
        self._budget, self._reader, self._tokens = budget, reader, prompt
        # A start marker that an earlier turn only mentions has opened nothing.
        turn = next((end for end in range(len(prompt), 0, -1) if prompt[end - 1] == reader.end_of_turn), 0)
        self._began = self._beginning(turn, None)  # the position of the open reasoning's first token

    def accept(self, tokens: Sequence[int]) -> None:
        known = len(self._tokens)
        self._tokens += tokens
        self._began = self._beginning(known, self._began)

    @property
    def deadline(self) -> int:
        """No token before this position is forced, whatever comes until then."""
        return (len(self._tokens) + 1 if self._began is None else self._began) + self._budget.tokens

    def forced(self, drafts: Sequence[int]) -> list[int | None]:
        """What must come next, and after each of the drafts. None leaves the choice to the model."""
        known, began = len(self._tokens), self._began
        forced = [self._next_forced()]
        for draft in (each for each in drafts if each >= 0):
            self.accept([draft])
            forced.append(self._next_forced())
        del self._tokens[known:]
        self._began = began
        return forced

    def _next_forced(self) -> int | None:
        """If the model has begun the ending by itself, it is led on from there."""
        if len(self._tokens) < self.deadline:
            return None
        ending = self._budget.ending
        begun = (size for size in range(1, len(ending)) if tuple(self._tokens[-size:]) == ending[:size])
        return ending[max(begun, default=0)]

    def _beginning(self, known: int, before: int | None) -> int | None:
        """The last marker decides. With none beyond the `known` tokens, it stays as it was `before`."""
        budget, tokens, ends_at = self._budget, self._tokens, self._reader.ends_at
        for end in range(len(tokens), known, -1):
            if tokens[end - 1] in budget.other_ends or ends_at(budget.end, tokens, end):
                return None
            if ends_at(budget.start, tokens, end):
                return end
        return before
