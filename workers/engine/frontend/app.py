"""vLLM's own HTTP routes, tokenizer and detokenizer, in front of the cluster."""

import logging
from collections.abc import Callable, Iterable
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
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.engine.config import vllm_settings
from podline.workers.engine.frontend.client import TASKS, ClusterCore, ClusterLLM
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.engine.frontend.screening import SERVED_ROUTES, Screen
from podline.workers.engine.frontend.shortcuts import (
    Shortcuts,
    copy_stats_quickly,
    render_small_requests_in_place,
    write_plain_chunks,
)
from podline.workers.protocol.admin_tasks import AdapterTask
from podline.workers.protocol.replica_messages import Source


@dataclass(frozen=True)
class FrontEnd:
    app: FastAPI
    screen: Screen

    def wrap_routes(self, wrap: Callable[[ASGIApp], ASGIApp]) -> None:
        """Inside vLLM's middleware, so that the wrapper's answers too get CORS headers and are counted."""
        router: Any = self.app.router
        router.middleware_stack = wrap(router.middleware_stack)

    def offer_adapters(self, adapters: Iterable[AdapterTask]) -> None:
        """These are from now on in /v1/models, and what a request's `model` can choose."""
        models = self.app.state.openai_serving_models
        models.lora_requests = models.registry.lora_requests = {
            each.name: LoRARequest(each.name, each.id, each.source.name, each.base_model_name)
            for each in adapters
        }


async def build_front_end(spec: ReplicaSpec, source: Source, outputs: OutputQueue) -> FrontEnd:
    arguments, config = vllm_settings(spec)
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_is_not_the_clients_fault)
    llm = ClusterLLM(config, ClusterCore(source, outputs, spec.options.seed))
    app = build_app(arguments, TASKS, config.model_config)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) in SERVED_ROUTES]
    app.add_api_route("/v1/models/{name:path}", _show_model, methods=["GET"])
    await init_app_state(llm, app.state, arguments, TASKS)
    app.middleware_stack = Shortcuts(app.middleware_stack or app.build_middleware_stack())
    copy_stats_quickly()
    write_plain_chunks(app.state.openai_serving_chat)
    if not arguments.trust_request_chat_template:  # A short template can run for long.
        render_small_requests_in_place(llm.renderer)
    screen = Screen(
        _body_fields(app),
        arguments.served_model_name[0],
        has_priorities=spec.options.scheduling_policy == "priority",
        takes_images=config.model_config.is_multimodal_model,
    )
    return FrontEnd(app, screen)


async def _show_model(name: str, request: Request) -> Response:
    models = request.app.state.openai_serving_models
    for card in (await models.show_available_models()).data:
        if card.id == name:
            return JSONResponse(card.model_dump())
    error = create_error_response(
        f"The model {name[:256]!r} does not exist.", "NotFoundError", HTTPStatus.NOT_FOUND
    )
    return JSONResponse(error.model_dump(), HTTPStatus.NOT_FOUND)


def _is_not_the_clients_fault(record: logging.LogRecord) -> bool:
    """The client is told of its own mistakes, and their messages may quote its text."""
    return not (record.exc_info and isinstance(record.exc_info[1], VLLMClientError))


def _body_fields(app: FastAPI) -> dict[str, set[str]]:
    fields = {}
    for route in app.routes:
        if isinstance(route, APIRoute) and (body := route.body_field):
            models: Any = get_args(body.field_info.annotation) or [body.field_info.annotation]
            fields[route.path] = {
                field.alias or name for m in models for name, field in m.model_fields.items()
            }
    return fields
