"""vLLM's own HTTP routes, tokenizer and detokenizer, in front of the cluster."""

import asyncio
import functools
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from prometheus_client import REGISTRY
from prometheus_client.registry import Collector
from starlette.types import ASGIApp
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.lora.request import LoRARequest
from vllm.tracing import otel
from vllm.v1.engine import async_llm

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.engine.config import vllm_settings
from podline.workers.engine.frontend.answers import write_large_answers_on_threads
from podline.workers.engine.frontend.budgets import Budgets
from podline.workers.engine.frontend.client import ClusterCore, ClusterLLM
from podline.workers.engine.frontend.defaults import check_template_defaults, set_generation_defaults
from podline.workers.engine.frontend.endings import end_failed_streams_properly
from podline.workers.engine.frontend.exchange import Exchanges
from podline.workers.engine.frontend.fields import describe_server
from podline.workers.engine.frontend.handling import complete_handlers
from podline.workers.engine.frontend.keeping import let_responses_be_kept
from podline.workers.engine.frontend.memory import room_for_a_front_end
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.engine.frontend.oversize import count_long_texts_first
from podline.workers.engine.frontend.rollouts import describe_rollouts
from podline.workers.engine.frontend.screening import SERVED_ROUTES, Screen
from podline.workers.engine.frontend.shortcuts import (
    copy_stats_quickly,
    render_by_size,
    share_logit_bias,
    write_plain_chunks,
)
from podline.workers.engine.frontend.tracing import RequestSpans, flush_spans, span_exporter
from podline.workers.engine.hooks import wrap
from podline.workers.engine.pooling.routes import form_inputs
from podline.workers.protocol.admin_tasks import AdapterTask
from podline.workers.protocol.keeping import ABORTED
from podline.workers.protocol.replica_messages import Source

# A model can be added while streams run. vLLM keeps some of its set-up in globals, hence only one thread.
_BUILDER = ThreadPoolExecutor(1, "front-ends")


@dataclass(frozen=True)
class FrontEnd:
    app: FastAPI
    screen: Screen
    exchanges: Exchanges
    llm: ClusterLLM
    outputs: OutputQueue
    collectors: list[Collector]  # Every front end has series of the same names, so no registry can hold them.

    async def run(self) -> None:
        """Ends only if one of its loops does."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.exchanges.watch())
            tasks.create_task(self.outputs.digest_scores(self.llm.output_processor))
            await asyncio.wait([self.llm.output_handler])
            raise RuntimeError("vLLM's output handler has ended")

    def shut_down(self) -> None:
        self.llm.shutdown()

    async def flush(self) -> None:
        if self.llm.observability_config.otlp_traces_endpoint:
            await flush_spans()

    def wrap_routes(self, wrapper: Callable[[ASGIApp], ASGIApp]) -> None:
        """Inside vLLM's middleware, so that the wrapper's answers too get CORS headers and are counted."""
        router: Any = self.app.router
        router.middleware_stack = wrapper(router.middleware_stack)
        if self.llm.observability_config.otlp_traces_endpoint:
            router.middleware_stack = RequestSpans(router.middleware_stack, self.screen.runs_model)

    def abort(self, request_ids: Collection[str] | None) -> int:
        """By the ids that their answers carry, or with None all. Gives how many sequences that ended."""
        wanted, ended = set(request_ids or ()), 0
        for exchange in self.exchanges.open:
            if request_ids is None or exchange.answer_id in wanted:
                exchange.aborted_for = ABORTED
            chosen = [each for each in exchange.sequences if exchange.aborted_for or each.outer in wanted]
            if chosen:
                ended += self.llm.engine_core.abort(exchange, chosen, ABORTED, self.llm.output_processor)
        return ended

    async def cards(self) -> list[dict[str, Any]]:
        """Its entries in /v1/models."""
        listed = await self.app.state.openai_serving_models.show_available_models()
        return [card.model_dump() for card in listed.data]

    def offer_adapters(self, adapters: Collection[AdapterTask]) -> None:
        """These are from now on in /v1/models, and what a request's `model` can choose."""
        self.llm.engine_core.adapters = {each.id: each for each in adapters}
        models = self.app.state.openai_serving_models
        models.lora_requests = models.registry.lora_requests = {
            each.name: LoRARequest(each.name, each.id, each.source.name, each.base_model_name)
            for each in adapters
        }


async def build_front_end(
    spec: ReplicaSpec,
    source: Source,
    outputs: OutputQueue,
    traces_endpoint: str | None = None,
    name: str = "",
) -> FrontEnd:
    """Each of several needs a `name`, or with --seed they would all draw the same samples."""
    building = _BUILDER.submit(_build, spec, source, outputs, traces_endpoint, name)
    front_end = await asyncio.wrap_future(building)
    front_end.llm._run_output_handler()
    return front_end


def _build(
    spec: ReplicaSpec, source: Source, outputs: OutputQueue, traces: str | None, name: str
) -> FrontEnd:
    before, collectors = set(REGISTRY._collector_to_names), list[Collector]()
    try:
        with room_for_a_front_end():
            return _assemble(spec, source, outputs, traces, name, collectors)
    finally:
        collectors += (each for each in list(REGISTRY._collector_to_names) if each not in before)
        for collector in collectors:
            REGISTRY.unregister(collector)


@functools.cache
def _share_one_tracer() -> None:
    wrap(otel, "get_span_exporter")(lambda _, endpoint: span_exporter(endpoint))
    async_llm.init_tracer = functools.cache(async_llm.init_tracer)


def _assemble(
    spec: ReplicaSpec,
    source: Source,
    outputs: OutputQueue,
    traces_endpoint: str | None,
    name: str,
    collectors: list[Collector],
) -> FrontEnd:
    (arguments, config), task = vllm_settings(spec), spec.last.model.task
    config.observability_config.otlp_traces_endpoint = traces_endpoint
    _share_one_tracer()
    seed = f"{spec.options.seed} {name}" if name and spec.options.seed is not None else spec.options.seed
    set_generation_defaults(config.model_config, spec)
    llm = ClusterLLM(config, ClusterCore(source, outputs, seed, spec))
    app = build_app(arguments, (task,), config.model_config)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) in SERVED_ROUTES]
    asyncio.run(init_app_state(llm, app.state, arguments, (task,)))
    check_template_defaults(app)
    if task != "generate":
        form_inputs(app.state, spec.last.model)
    else:
        llm.engine_core.budgets = Budgets(config, llm.renderer.get_tokenizer(), spec.options.reasoning_config)
        end_failed_streams_properly(app)
        describe_rollouts(app.state)
        let_responses_be_kept(app)
        complete_handlers(app.state)
        write_large_answers_on_threads(app, spec.last.returns_experts)
        # Around those, since it waits for more than results.
        write_plain_chunks(app.state.openai_serving_chat)
    # A stack that is built a second time counts no requests, since their series are taken.
    stack = app.middleware_stack or app.build_middleware_stack()
    app.middleware_stack = exchanges = Exchanges(stack, llm.engine_core.forget)
    copy_stats_quickly()
    share_logit_bias()
    count_long_texts_first(llm.renderer)
    # A client's own template can be short, and run for long.
    render_by_size(llm.renderer, small_in_place=not arguments.trust_request_chat_template)
    server = describe_server(
        app.state.online_renderer, spec.options.scheduling_policy == "priority", spec.last.returns_experts
    )
    screen = Screen(
        arguments.served_model_name[0], spec.last.model.purpose, spec.limits.max_model_len, server
    )
    return FrontEnd(app, screen, exchanges, llm, outputs, collectors)
