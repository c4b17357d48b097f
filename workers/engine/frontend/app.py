"""vLLM's own HTTP routes, tokenizer and detokenizer, in front of the cluster."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, get_args

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.serve import create_error_response
from vllm.lora.request import LoRARequest

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.engine.config import vllm_settings
from podline.workers.engine.frontend.answers import write_large_answers_on_threads
from podline.workers.engine.frontend.client import TASKS, ClusterCore, ClusterLLM
from podline.workers.engine.frontend.exchange import Exchanges
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.engine.frontend.oversize import count_long_texts_first
from podline.workers.engine.frontend.page_keys import PageKeys
from podline.workers.engine.frontend.screening import SERVED_ROUTES, Screen
from podline.workers.engine.frontend.shortcuts import (
    copy_stats_quickly,
    render_by_size,
    share_logit_bias,
    write_plain_chunks,
)
from podline.workers.protocol.admin_tasks import AdapterTask
from podline.workers.protocol.replica_messages import Source


@dataclass(frozen=True)
class FrontEnd:
    app: FastAPI
    screen: Screen
    exchanges: Exchanges
    llm: ClusterLLM
    outputs: OutputQueue

    async def run(self) -> None:
        """Ends only if one of its loops does."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.exchanges.watch())
            tasks.create_task(self.outputs.digest_scores(self.llm.output_processor))
            await asyncio.wait([self.llm.output_handler])
            raise RuntimeError("vLLM's output handler has ended")

    def wrap_routes(self, wrap: Callable[[ASGIApp], ASGIApp]) -> None:
        """Inside vLLM's middleware, so that the wrapper's answers too get CORS headers and are counted."""
        router: Any = self.app.router
        router.middleware_stack = wrap(router.middleware_stack)

    def offer_adapters(self, adapters: Collection[AdapterTask]) -> None:
        """These are from now on in /v1/models, and what a request's `model` can choose."""
        self.llm.engine_core.adapter_digests = {each.id: each.digest for each in adapters}
        models = self.app.state.openai_serving_models
        models.lora_requests = models.registry.lora_requests = {
            each.name: LoRARequest(each.name, each.id, each.source.name, each.base_model_name)
            for each in adapters
        }


async def build_front_end(spec: ReplicaSpec, source: Source, outputs: OutputQueue) -> FrontEnd:
    arguments, config = vllm_settings(spec)
    llm = ClusterLLM(config, ClusterCore(source, outputs, PageKeys(config), spec.options.seed))
    app = build_app(arguments, TASKS, config.model_config)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) in SERVED_ROUTES]
    app.add_api_route("/v1/models/{name:path}", _show_model, methods=["GET"])
    await init_app_state(llm, app.state, arguments, TASKS)
    write_large_answers_on_threads(app)
    write_plain_chunks(app.state.openai_serving_chat)  # Around those, since it waits for more than results.
    # A stack that is built a second time counts no requests, since their series are taken.
    app.middleware_stack = exchanges = Exchanges(app.middleware_stack or app.build_middleware_stack())
    copy_stats_quickly()
    share_logit_bias()
    count_long_texts_first(llm.renderer)
    # A client's own template can be short, and run for long.
    render_by_size(llm.renderer, small_in_place=not arguments.trust_request_chat_template)
    screen = Screen(
        _body_fields(app),
        arguments.served_model_name[0],
        spec.limits.max_model_len,
        has_priorities=spec.options.scheduling_policy == "priority",
        takes_images=config.model_config.is_multimodal_model,
    )
    return FrontEnd(app, screen, exchanges, llm, outputs)


async def _show_model(name: str, request: Request) -> Response:
    models = request.app.state.openai_serving_models
    for card in (await models.show_available_models()).data:
        if card.id == name:
            return JSONResponse(card.model_dump())
    error = create_error_response(
        f"The model {name[:256]!r} does not exist.", "NotFoundError", HTTPStatus.NOT_FOUND
    )
    return JSONResponse(error.model_dump(), HTTPStatus.NOT_FOUND)


def _body_fields(app: FastAPI) -> dict[str, set[str]]:
    fields = {}
    for route in app.routes:
        if isinstance(route, APIRoute) and (body := route.body_field):
            models: Any = get_args(body.field_info.annotation) or [body.field_info.annotation]
            fields[route.path] = {
                field.alias or name for m in models for name, field in m.model_fields.items()
            }
    return fields
