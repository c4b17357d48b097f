"""What becomes of every field of every route: it is honoured, has no effect on an answer, or is refused.

A test walks vLLM's schemas and those of the official clients, and fails for whatever is not classed here.
"""

import re

from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.renderers.online_renderer import OnlineRenderer

from podline.workers.engine.frontend.fields import chat, messages, pooling, responses, tokens
from podline.workers.engine.frontend.fields.rules import Body, Feature, Objection, Server

ROUTES = {
    "/v1/chat/completions": chat.CHAT,
    "/v1/chat/completions/batch": chat.BATCH,
    "/v1/completions": chat.COMPLETIONS,
    "/inference/v1/generate": tokens.GENERATE,
    "/v1/messages": messages.MESSAGES,
    "/v1/messages/count_tokens": messages.COUNT_TOKENS,
    "/v1/responses": responses.RESPONSES,
    "/v1/responses/input_tokens": responses.INPUT_TOKENS,
    "/v1/embeddings": pooling.EMBEDDINGS,
    "/classify": pooling.CLASSIFY,
    "/pooling": pooling.POOLING,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pooling.RERANK),
    **dict.fromkeys(("/score", "/v1/score"), pooling.SCORE),
    "/tokenize": chat.TOKENIZE,
    "/detokenize": chat.DETOKENIZE,
}


def settle_fields(path: str, body: Body, server: Server) -> bool:
    """Refuses what would be ignored. Returns whether it has changed the body so that nothing is."""
    route = ROUTES[path]
    try:
        route.body.check(body, server)
    except Objection as objection:
        raise objection.refusal(path) from None
    changes = [step(body, server) for step in route.steps]
    return any(changes)


def describe_server(online: OnlineRenderer, has_priorities: bool, returns_experts: bool) -> Server:
    names = _template_names(online)
    has = {
        Feature.PRIORITIES: has_priorities,
        Feature.EXPERTS: returns_experts,
        Feature.TOOL_PARSER: online.parser and online.parser.tool_parser_cls,
        Feature.IMAGES: online.model_config.is_multimodal_model,
        Feature.DOCUMENTS: online.trust_request_chat_template or "documents" in (names or ()),
        Feature.TEMPLATE: not online.use_harmony,
        Feature.HARMONY: online.use_harmony,
    }
    return Server({feature for feature, is_there in has.items() if is_there}, names)


def _template_names(online: OnlineRenderer) -> set[str] | None:
    """They are unknown if a request may bring a template, or if Python code takes its place."""
    if online.use_harmony:
        return set()
    if online.trust_request_chat_template or not isinstance(online.renderer, HfRenderer):
        return None
    return {*re.findall(r"\w+", " ".join(chat_templates(online))), *online.default_chat_template_kwargs}


def chat_templates(online: OnlineRenderer) -> list[str]:
    """A model may have another one for requests with tools."""
    tokenizer, config = online.renderer.get_tokenizer(), online.model_config
    return [
        resolve_chat_template(tokenizer, online.chat_template, tools, model_config=config) or ""
        for tools in (None, list[Body]())
    ]
