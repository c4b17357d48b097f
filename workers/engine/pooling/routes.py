"""Has vLLM's routes for embeddings, scores and labels form their inputs with `InputFormer`."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from starlette.datastructures import State
from starlette.responses import JSONResponse, Response
from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids, truncate_text_to_tokens
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers import TokenizerLike

from podline.runner.models.config import ModelConfig
from podline.runner.pooling.config import Similarity
from podline.workers.engine.hooks import wrap
from podline.workers.engine.pooling.inputs import Choices, Formed, InputFormer

Item = dict[str, Any]  # what vLLM knows about one input before it renders it
_SIMILARITIES: dict[Similarity, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "dot": torch.dot,
    "euclidean": lambda one, other: -torch.dist(one, other, 2),
    "manhattan": lambda one, other: -torch.dist(one, other, 1),
}


def form_inputs(state: State, model: ModelConfig) -> None:
    assert model.pooling is not None
    form, pooling = model.pooling.inputs, state.serving_pooling
    former_of = cache(lambda form: InputFormer(pooling.renderer, form, pooling.chat_template_config))
    if scores := state.serving_scores:
        has_token_types = bool(model.encoder and model.encoder.token_types)
        _render_with(former_of(form), scores.io_processor, has_token_types)
        wrap(scores, "_build_response")(_with_token_ids)
    if model.purpose == "score":
        former_of(form).require_both_texts()
    if model.task == "classify":
        # A cross-encoder's template and default prompt are for pairs. A text is read as transformers would.
        form = replace(form, messages=None, default_prompt_name=None)
    elif similarity := _SIMILARITIES.get(model.pooling.similarity):
        _compare_by(similarity, scores.io_processor)
    own = state.serving_embedding or state.serving_classification
    for serving, processor in (own, own.io_processor), (pooling, pooling.io_processors[model.task]):
        _render_with(former_of(form), processor, has_token_types=False)
        wrap(serving, "_build_response")(_with_token_ids)


def _render_with(former: InputFormer, processor: PoolingIOProcessor, has_token_types: bool) -> None:
    @wrap(processor, "get_request_factory_online")
    def list_inputs(theirs: Callable[[Any], list[Item]], context: Any) -> list[Item]:
        items, choices = theirs(context), _choices(context.request)
        for place, item in enumerate(items):
            is_document = choices.prompt_name and place >= (context.n_queries or len(items))
            item["choices"] = replace(choices, prompt_name="document") if is_document else choices
            if "conversations" in item:
                item["conversations"] = list(map(_reusable, item["conversations"]))
                item["chat_params"] = _with_saved_template(item["chat_params"], former, context.request)
        return items

    @wrap(processor, "render")
    def render(theirs: Callable[[Item], Any], item: Item) -> Any:
        prompt = (rendered := render_whole(theirs, item))["prompts"]
        prompt["prompt_token_ids"] = former.drop_padding(prompt["prompt_token_ids"])
        return rendered

    def render_whole(theirs: Callable[[Item], Any], item: Item) -> Any:
        if (formed := _form(former, item, processor.renderer.get_tokenizer())) is None:
            return theirs(_for_vllm(former, item))
        ids, types = [token for token, _ in formed.tokens], [kind for _, kind in formed.tokens]
        extras: dict[str, Any] = {"unpooled": formed.unpooled} if formed.unpooled else {}
        if has_token_types and any(types):
            extras["compressed_token_type_ids"] = compress_token_type_ids(types)
        ready = {key: value for key, value in item.items() if key != "conversations"}
        ready["prompts"] = {"prompt_token_ids": ids}
        if extras:
            ready["params"] = item["params"].clone()
            ready["params"].extra_kwargs = extras
        return PoolingIOProcessor.render(processor, ready)


def _choices(request: Any) -> Choices:
    if not isinstance(prompt_name := getattr(request, "prompt_name", None), str | None):
        raise VLLMValidationError("'prompt_name' must be a string.", parameter="prompt_name")
    return Choices(
        prompt_name,
        request.truncate_prompt_tokens,
        request.truncation_side,
        request.add_special_tokens,
        getattr(request, "chat_template_kwargs", None) or {},
        spares_query=bool(getattr(request, "max_tokens_per_doc", 0)),
    )


def _reusable(message: Mapping[str, Any]) -> dict[str, Any]:
    """pydantic gives a message's parts as an iterator, and a conversation that is cut is rendered again."""
    return {key: list(value) if isinstance(value, Iterator) else value for key, value in message.items()}


def _with_saved_template(chat: Any, former: InputFormer, request: Any) -> Any:
    """What a request sets itself goes before what was saved."""
    given = request.model_fields_set | (request.chat_template_kwargs or {}).keys()
    saved = {key: value for key, value in former.template_options.items() if key not in given}
    template = chat.chat_template or former.template
    return replace(chat, chat_template=template, chat_template_kwargs=chat.chat_template_kwargs | saved)


def _form(former: InputFormer, item: Item, tokenizer: TokenizerLike) -> Formed | None:
    """None for token ids, for an input with images, and for a chat that Mistral's library tokenizes."""
    choices = item["choices"]
    match item:
        case {"data_1": str(query), "data_2": str(document)}:
            if most := item["max_tokens_per_query"]:
                query = truncate_text_to_tokens(query, tokenizer, most)
            if most := item["max_tokens_per_doc"]:
                document = truncate_text_to_tokens(document, tokenizer, most)
            return former.pair(query, document, choices)
        case {"prompts": {"prompt": str(text), **rest}} if "multi_modal_data" not in rest:
            return former.text(text, choices)
        case {"conversations": messages, "chat_params": chat}:
            if not chat.chat_template_kwargs.get("tokenize") and all(map(_is_text, messages)):
                return former.conversation(messages, chat, choices)
    return None


def _is_text(message: Mapping[str, Any]) -> bool:
    parts = message.get("content") or ""
    return isinstance(parts, str) or all(
        isinstance(part, str) or part.get("type") == "text" for part in parts
    )


def _for_vllm(former: InputFormer, item: Item) -> Item:
    """It would cut the end off a template. So where that would happen, the input is refused as too long."""
    if "prompts" not in item and (most := item["choices"].truncate_prompt_tokens) is not None:
        limit = {"max_total_tokens": most} if most > 0 else {}
        item = item | {"tok_params": replace(item["tok_params"], truncate_prompt_tokens=None, **limit)}
    if "conversations" in item:
        return item | {"conversations": former.with_prompt(item["conversations"], item["choices"])}
    if item["choices"].prompt_name:
        raise VLLMValidationError("'prompt_name' needs inputs that are text.", parameter="prompt_name")
    if "data_1" not in item:
        return item
    options = former.template_options | item["choices"].template_options
    extras = (item["prompt_extras"] or {}) | {"chat_template_kwargs": options}
    return item | {"chat_template": former.template, "prompt_extras": extras}


def _with_token_ids(build: Callable[[Any], Response], context: Any) -> Response:
    """With `return_token_ids`, each result comes with the tokens that the model has read for it."""
    response = build(context)
    if not getattr(context.request, "return_token_ids", False):
        return response
    if response.media_type != JSONResponse.media_type:
        raise VLLMValidationError("'return_token_ids' needs an answer in JSON.", parameter="return_token_ids")
    answer = json.loads(bytes(response.body))
    for entry, result in zip(answer["data"], context.final_res_batch, strict=True):
        entry["prompt_token_ids"] = result.prompt_token_ids
    return JSONResponse(answer)


def _compare_by(similarity: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], scoring: Any) -> None:
    @wrap(scoring, "_post_process")
    def compare(by_cosine: Callable[..., list[Any]], outputs: list[Any], n_queries: int) -> list[Any]:
        pairs = by_cosine(outputs, n_queries)
        for place, (pair, document) in enumerate(zip(pairs, outputs[n_queries:], strict=True)):
            pair.outputs = similarity(outputs[place % n_queries].outputs.data, document.outputs.data)
        return pairs
