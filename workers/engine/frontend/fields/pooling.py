"""The fields of the routes that embed, score and classify."""

from podline.workers.engine.frontend.fields import shared
from podline.workers.engine.frontend.fields.rules import (
    Body,
    Feature,
    Object,
    Requires,
    RouteRules,
    Server,
    classed,
    fields,
    only,
    refuse_beside,
    words,
)
from podline.workers.protocol.replica_messages import Refusal

_POOLING = classed(
    "add_special_tokens cache_salt chat_template_kwargs model prompt_name request_id truncate_prompt_tokens "
    "use_activation",
    "user",
    "mm_processor_kwargs",
    padding=only("do_not_pad"),  # The model would read it as text.
    priority=shared.PRIORITY,
    truncation_side=shared.TRUNCATION_SIDE,
)
_INPUTS = _POOLING | classed(
    "add_generation_prompt chat_template continue_final_message input return_token_ids",
    refused="media_io_kwargs",
    messages=shared.MESSAGES,
)
_ENCODING = classed(
    embed_dtype=words("bfloat16 float16 float32 fp8_e4m3 fp8_e5m2"),
    encoding_format=words("base64 bytes bytes_only float"),
    endianness=words("big little native"),
)
# A result is for a whole text, and there are no plugins. vLLM refuses the task that is not the model's.
_TASK = words("classify embed", refused="embed&token_classify plugin token_classify token_embed")
_SCORING = _POOLING | classed("instruction max_tokens_per_doc max_tokens_per_query")
_TEXTS = fields(content=Requires(Feature.IMAGES, shared.CONTENT))
_PAIRS = ("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")
_SIDES = sorted({name for pair in _PAIRS for name in pair})


def _check_inputs(body: Body, server: Server) -> None:
    if body.get("input") is not None:
        refuse_beside(body, {"messages": ()}, "beside 'input'")
    match body.get("input"):
        case str() | [str() | int() | [int(), *_], *_]:
            for_chats = ("add_generation_prompt", "chat_template", "continue_final_message")
            refuse_beside(body, dict.fromkeys(for_chats, ()), "unless the input is messages")
    if body.get("encoding_format") in (None, "float"):
        packing = {"embed_dtype": ("float32",), "endianness": ("native",)}
        refuse_beside(body, packing, "with the encoding_format 'float'")


def _check_one_pair(body: Body, server: Server) -> None:
    if len(given := [name for name in _SIDES if body.get(name) is not None]) > 2:
        raise Refusal(f"The request has {', '.join(map(repr, given))}, and can have only two.", given[-1])


EMBEDDINGS = RouteRules(
    Object(_INPUTS | _ENCODING | classed("dimensions", input=shared.MESSAGES)), (_check_inputs,)
)
CLASSIFY = RouteRules(Object(_INPUTS), (_check_inputs,))
POOLING = RouteRules(
    Object(_INPUTS | _ENCODING | classed(refused="data dimensions", task=_TASK)), (_check_inputs,)
)
SCORE = RouteRules(
    Object(_SCORING | classed("return_token_ids") | dict.fromkeys(_SIDES, _TEXTS)), (_check_one_pair,)
)
RERANK = RouteRules(Object(_SCORING | classed("return_documents top_n", query=_TEXTS, documents=_TEXTS)))
