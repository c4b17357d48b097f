"""vLLM's AsyncLLM, with the cluster where its engine process would be."""

import asyncio
import contextlib
import copy
import functools
import random
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest, async_llm
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.config.tenant import DEFAULT, Tenant
from podline.workers.engine.frontend.budgets import Budgets
from podline.workers.engine.frontend.defaults import add_banned_tokens, add_stopping_defaults
from podline.workers.engine.frontend.endings import Collector, explained_errors
from podline.workers.engine.frontend.exchange import Exchange, SequenceIds, current_exchange
from podline.workers.engine.frontend.keeping import take_up
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.engine.frontend.screening import check_params
from podline.workers.engine.frontend.tracing import MOST_SEQUENCES_TRACED, SequenceTrace, unrecorded
from podline.workers.engine.frontend.work import checked, prompt_of, work_of
from podline.workers.engine.hooks import hook, require
from podline.workers.protocol.admin_tasks import AdapterTask
from podline.workers.protocol.keeping import tokens_of
from podline.workers.protocol.kv_tiers import page_key
from podline.workers.protocol.page_hashes import PageHashes
from podline.workers.protocol.replica_messages import GROUP_SIZE, Job, Source
from podline.workers.protocol.work import ThinkingBudget, Work

_REPEATED_ARGUMENTS = ("reasoning_ended", "reasoning_parser_kwargs", "prompt_text")
_GRAMMAR_CHECKERS = ThreadPoolExecutor(8, "grammar")


class ClusterCore:
    """What AsyncLLM needs of an engine core."""

    forget: Callable[[str | list[str]], Awaitable[None]]  # Has the AsyncLLM drop requests.
    budgets: Budgets  # They need the AsyncLLM's tokenizer.

    def __init__(
        self, source: Source, outputs: OutputQueue, seed: int | str | None, spec: ReplicaSpec
    ) -> None:
        self.tasks, self.defaults = (spec.last.model.task,), spec.generation
        self._spec = spec
        self.adapters: dict[int, AdapterTask] = {}
        self._source = source
        self._outputs = outputs
        self._seeds = random.Random(seed)
        self.engine_ranks_managed = list(range(outputs.engines))
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return self.tasks

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        try:
            await self._submit(request)
        except BaseException:
            await self.forget(request.request_id)  # vLLM would keep its state for ever.
            raise

    async def _submit(self, request: EngineCoreRequest) -> None:
        exchange, place = current_exchange.get(), 0
        if request.sampling_params:
            self._settle_params(request, exchange)
        if exchange:
            place = len(exchange.sequences)
            if request.trace_headers and place >= MOST_SEQUENCES_TRACED:
                request.trace_headers = unrecorded(request.trace_headers)
            exchange.sequences.append(
                SequenceIds(request.request_id, request.external_req_id, request.trace_headers)
            )
        prompt, keys = self._prompt_of(request, exchange)
        thinking = self._budget_of(request, exchange)
        returns_experts = bool(self._spec.last.returns_experts and exchange and exchange.has_room_for_experts)
        work = functools.partial(work_of, request, prompt, self._spec.last.model, thinking, returns_experts)
        if place:
            await asyncio.sleep(0)
        else:  # The later sequences have the same options.
            work = functools.partial(replace, checked(request.request_id, work))
        if exchange and exchange.aborted_for:
            self._end_as_aborted(exchange, exchange.sequences[place], exchange.aborted_for)
            return
        params, tokens = request.sampling_params, request.prompt_token_ids
        self._source.submit(
            Job(
                request.request_id,
                work,
                len(tokens),
                keys,
                bool(params and params.prompt_logprobs is not None),
                prompt.adapter or None,
                _group_of(request),
                prompt.priority,
                place,
                prompt.call,
                SequenceTrace(request.trace_headers, place) if request.trace_headers else None,
                request.trace_headers,
                tenant=_tenant_of(exchange),
                repeats_prompt=bool(_choice_of(request)[0] or (exchange and exchange.extends_a_beam(tokens))),
                earlier_output=tokens_of((exchange and exchange.pieces) or ()),
                returns_experts=returns_experts,
                label=adapter.label if (adapter := self.adapters.get(prompt.adapter)) else "",
            )
        )

    def abort(
        self, exchange: Exchange, sequences: list[SequenceIds], reason: str, processor: OutputProcessor
    ) -> int:
        """On an administrator's word, so their client is told. Gives how many had not ended yet."""
        by_id = {each.inner: each for each in sequences}
        for request_id in (ended := self._source.abort(list(by_id))):
            state = processor.request_states.get(request_id)
            self._end_as_aborted(
                exchange, by_id[request_id], reason, state.stats.last_token_ts if state else 0
            )
        return len(ended)

    def _end_as_aborted(
        self, exchange: Exchange, sequence: SequenceIds, reason: str, time: float = 0
    ) -> None:
        # A batch's line is sent again, and must not pass for an answered one.
        if exchange.can_say_aborted and not exchange.tenant.is_in_a_batch:
            self._outputs.abort(sequence.inner, sequence.trace_headers, time)
        else:  # The other routes have no finish reason for it, and would answer as if all were well.
            self._outputs.fail(sequence.inner, reason, retryable=True)

    def _settle_params(self, request: EngineCoreRequest, exchange: Exchange | None) -> None:
        params = request.sampling_params
        request.sampling_params = copy.copy(params)  # The choices of one request may share `params`.
        add_banned_tokens(request.sampling_params, self.defaults)
        check_params(
            request.sampling_params, min(self._spec.limits.max_logprobs, self._spec.last.model.vocab_size)
        )
        # With a seed, any replica continues the same text. It isn't negative, since to vLLM -1 means none.
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed % 2**64
        request.sampling_params.seed, grammar = seed, params.structured_outputs
        if exchange and grammar == exchange.shared.setdefault("grammar", grammar):
            request.sampling_params.structured_outputs = exchange.shared["grammar"]

    def _budget_of(self, request: EngineCoreRequest, exchange: Exchange | None) -> ThinkingBudget | None:
        """All sequences of one call have the same."""
        if not (params := request.sampling_params) or params.thinking_token_budget is None:
            return None
        shared = exchange.shared if exchange else {}
        if "budget" not in shared:
            shared["budget"] = self.budgets.of(params.thinking_token_budget, request.reasoning_parser_kwargs)
        return shared["budget"]

    def _prompt_of(self, request: EngineCoreRequest, exchange: Exchange | None) -> tuple[Work, list[int]]:
        """With the keys of its pages. The choices of one prompt come in a row, and share its tokens."""
        shared = exchange.shared if exchange else {}
        if shared.get("tokens") is not request.prompt_token_ids:
            adapter = request.lora_request and request.lora_request.lora_int_id
            digest = self.adapters[adapter].digest if adapter in self.adapters else str(adapter)
            prompt = prompt_of(request, digest, _tenant_of(exchange))
            prompt = replace(prompt, call=exchange.call if exchange else 0)
            hashes = PageHashes(self._spec.last, prompt)
            if self._spec.options.enable_prefix_caching:
                hashes.cover(prompt.prompt)
            shared["tokens"] = request.prompt_token_ids
            shared["prompt"] = prompt, list(map(page_key, hashes))
        return shared["prompt"]

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        if request_ids:
            self._source.abort(request_ids)

    async def get_output_async(self) -> EngineCoreOutputs:
        return await self._outputs.get()

    def shutdown(self, timeout: float | None = None) -> None:
        self.resources.stop_requested = True


def _tenant_of(exchange: Exchange | None) -> Tenant:
    return exchange.tenant if exchange else DEFAULT


def _group_of(request: EngineCoreRequest) -> str:
    number, prompt_id = _choice_of(request)
    return f"{number // GROUP_SIZE}_{prompt_id}"


def _choice_of(request: EngineCoreRequest) -> tuple[int, str]:
    """vLLM names a prompt's choices by putting their numbers before the prompt's own id."""
    number, _, prompt_id = request.request_id.partition("_")
    is_choice = number.isdecimal() and prompt_id.startswith(request.external_req_id)
    return (int(number), prompt_id) if is_choice else (0, request.request_id)


class ClusterLLM(AsyncLLM):
    def __init__(self, config: VllmConfig, core: ClusterCore) -> None:
        # AsyncLLM takes no core as an argument, and gets it from this name.
        async_llm.EngineCoreClient = SimpleNamespace(make_async_mp_client=lambda **_: core)
        super().__init__(config, executor_class=None, log_stats=True, log_requests=False)
        require(self.engine_core is core, "EngineCoreClient.make_async_mp_client")
        require(issubclass(Collector, async_llm.RequestOutputCollector), "RequestOutputCollector")
        async_llm.RequestOutputCollector = Collector
        core.forget = functools.partial(self.abort, internal=True)

    @hook(AsyncLLM)
    async def add_request(self, request_id: str, prompt: Any, params: SamplingParams, **options: Any) -> Any:
        """vLLM would take in all of a request's prompts in one turn of the event loop."""
        if options.get("data_parallel_rank") is not None:
            raise VLLMValidationError("The header X-data-parallel-rank is not supported.")
        if isinstance(params, SamplingParams):
            add_stopping_defaults(params, self.engine_core.defaults)
        exchange = current_exchange.get()
        async with exchange.turn if exchange else contextlib.nullcontext():
            with explained_errors():
                collector = await self._add(request_id, prompt, params, options)
        collector.processor, collector.exchange = self.output_processor, exchange and weakref.ref(exchange)
        if exchange:
            exchange.collectors.append(collector)
            if exchange.pieces:
                take_up(self.output_processor.request_states[collector.request_id], exchange.pieces)
        return collector

    async def _add(
        self, request_id: str, prompt: Any, params: SamplingParams, options: dict[str, Any]
    ) -> Any:
        """vLLM parses a grammar in order to check it. On the event loop, that would stall every stream."""
        if isinstance(params, SamplingParams) and params.structured_outputs is not None:
            options["prompt_text"], _, _ = extract_prompt_components(self.model_config, prompt)
            wanted = {key: value for key, value in options.items() if key not in _REPEATED_ARGUMENTS}
            process = self.input_processor.process_inputs
            prompt = await asyncio.wrap_future(
                _GRAMMAR_CHECKERS.submit(
                    process, request_id, prompt, params, self.engine_core.tasks, **wanted
                )
            )
        return await super().add_request(request_id, prompt, params, **options)
