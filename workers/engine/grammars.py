"""vLLM's grammars: as they travel with a request, and as a replica's scheduler uses them.

A thinking budget acts through the same masks, so it is followed here too.
"""

import copy
import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.reasoning.minimax_m3_reasoning_parser import MiniMaxM3ReasoningParser
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request as VllmRequest
from vllm.v1.structured_output import StructuredOutputManager

from podline.workers.engine.hooks import require
from podline.workers.engine.thinking import MarkerReader, Thinking
from podline.workers.scheduler.request import Request
from podline.workers.scheduler.scheduler import Compiled

_THREADS = 8  # With vLLM's one on a small machine, a slow grammar would hold up the rest.


class _Packed(NamedTuple):
    params: SamplingParams
    reasoning_ended: bool | None
    reasoning_parser_kwargs: dict[str, Any] | None


class _State(NamedTuple):
    grammar: VllmRequest | None
    thinking: Thinking | None


def pack_grammar(request: EngineCoreRequest) -> bytes | None:
    grammar = request.sampling_params.structured_outputs
    if grammar is None or grammar.all_constraints_none():
        return None
    params = copy.copy(request.sampling_params)
    params.logit_bias, params.structured_outputs = None, copy.copy(grammar)
    if isinstance(grammar.json, dict):  # As text, since a schema may hold larger numbers than a message can.
        params.structured_outputs.json = json.dumps(grammar.json)
    return msgspec.msgpack.encode(_Packed(params, request.reasoning_ended, request.reasoning_parser_kwargs))


class VllmGrammars:
    """The scheduler's `Grammars`. They compile on threads, from which `report` is called."""

    def __init__(self, config: VllmConfig, report: Callable[[Compiled], None]) -> None:
        self._manager = manager = StructuredOutputManager(config)
        require(manager._use_async_grammar_compilation, "StructuredOutputManager.grammar_init")
        manager._use_async_grammar_compilation = False
        self._drafts, self._report = config.num_speculative_tokens, report
        self._words = -(-config.model_config.get_vocab_size() // 32)
        self._markers = MarkerReader(manager.tokenizer)
        self.threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compiled: dict[Request, Future[_State]] = {}
        self._making_backend = threading.Lock()

    def compile(self, request: Request) -> None:
        def report(compiled: Future[_State]) -> None:
            if not compiled.cancelled():
                error = compiled.exception()
                self._report(Compiled(request, f"Invalid structured outputs: {error}" if error else None))

        self._compiled[request] = self.threads.submit(self._compile, request)
        self._compiled[request].add_done_callback(report)

    def forget(self, request: Request) -> None:
        self._compiled.pop(request).cancel()  # A compile that has begun can't be stopped.

    def accept(self, request: Request, tokens: list[int]) -> bool:
        grammar, thinking = self._compiled[request].result()
        if thinking:
            thinking.accept(tokens)
        return grammar is None or self._accept(grammar, tokens)

    def masks(self, drafts: Mapping[Request, list[int]]) -> np.ndarray:
        if not any(request.work.thinking for request in drafts):
            return self._grammar_masks(drafts).copy()  # The next call fills the same buffer.
        bits = np.full((len(drafts), 1 + self._drafts, self._words), -1, np.int32)
        if with_grammars := {each: drafts[each] for each in drafts if each.work.grammar is not None}:
            bits[[each in with_grammars for each in drafts]] = self._grammar_masks(with_grammars)
        for masks, (request, guesses) in zip(bits, drafts.items(), strict=True):
            if thinking := self._compiled[request].result().thinking:
                _force(masks, thinking.forced(guesses))
        return bits

    def masked_from(self, request: Request) -> int:
        grammar, thinking = self._compiled[request].result()
        return thinking.deadline if thinking and grammar is None else 0

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    def _grammar_masks(self, drafts: Mapping[Request, list[int]]) -> np.ndarray:
        keys = list(map(str, range(len(drafts))))
        requests = {
            key: self._compiled[each].result().grammar for key, each in zip(keys, drafts, strict=True)
        }
        padded = (each + [-1] * (self._drafts - len(each)) for each in drafts.values())
        bits = self._manager.grammar_bitmask(requests, keys, dict(zip(keys, padded, strict=True)))
        return bits.reshape(len(keys), 1 + self._drafts, -1)

    def _compile(self, request: Request) -> _State:
        """Both are then led through what another replica has already made."""
        work, thinking = request.work, None
        if work.thinking:
            thinking = Thinking(work.thinking, self._markers, work.prompt.tolist())
            thinking.accept(request.tokens[len(work.prompt) :].tolist())
        return _State(None if work.grammar is None else self._compile_grammar(request), thinking)

    def _compile_grammar(self, request: Request) -> VllmRequest:
        prompt = request.work.prompt
        params, has_reasoned, options = msgspec.msgpack.decode(request.work.grammar or b"", type=_Packed)
        theirs = VllmRequest(
            request.key.id,
            prompt.tolist(),
            params,
            None,
            reasoning_ended=has_reasoned,
            reasoning_parser_kwargs=options,
        )
        with self._making_backend:
            self._manager._get_backend(params.structured_outputs._backend)
        self._manager.grammar_init(theirs)
        if isinstance(parser := self._manager._get_reasoner(theirs), MiniMaxM3ReasoningParser):
            # Only writing a stream would clear this, so the grammar would never begin.
            parser._reasoning_active_streaming = False
        if isinstance(error := theirs.structured_output_request.grammar, Exception):
            raise error
        if not self._accept(theirs, request.tokens[len(prompt) :].tolist()):
            raise ValueError("the grammar does not allow the answer so far")
        return theirs

    def _accept(self, theirs: VllmRequest, tokens: list[int]) -> bool:
        theirs.append_output_token_ids(tokens)
        return self._manager.accept_tokens(theirs, tokens)


def _force(masks: np.ndarray, tokens: list[int | None]) -> None:
    """A token that the grammar forbids stays forbidden, which leaves the request at a dead end."""
    for mask, token in zip(masks.view(np.uint32), tokens, strict=False):
        if token is not None:
            word, bit = divmod(token, 32)
            kept = int(mask[word]) & 1 << bit
            mask[:] = 0
            mask[word] = kept
