"""The fields of chat completions, of text completions, and of the tokenizer's routes."""

from podline.workers.engine.frontend.fields import shared
from podline.workers.engine.frontend.fields.rules import (
    REFUSED_EVEN_IF_EMPTY,
    Body,
    Feature,
    Object,
    Requires,
    RouteRules,
    Server,
    Variants,
    classed,
    fields,
    only,
    refuse_beside,
    words,
)
from podline.workers.protocol.replica_messages import Refusal

_RESPONSE_FORMAT = words(
    text=fields(no_effect="type", refused="json_schema"),
    json_object=fields(no_effect="type", refused="json_schema"),
    # The grammar always holds, and the prompt never shows it.
    json_schema=fields(no_effect="type", json_schema=fields("schema", "description name strict")),
    structural_tag=fields("format triggers", "type", structures=fields("begin end schema")),
)
_COMPLETING = shared.OPENAI_SAMPLING | classed(
    "allowed_token_ids bad_words echo length_penalty logprob_token_ids logprobs max_tokens min_tokens n "
    "prompt_logprobs return_token_ids return_tokens_as_token_ids return_weight_versions stream_interval "
    "use_beam_search",
    refused="return_token_offsets",
    best_of=only(1),
    repetition_detection=shared.REPETITION,
    routed_experts_prompt_start=shared.EXPERTS_START,
    response_format=_RESPONSE_FORMAT,
    stream_options=shared.STREAM_OPTIONS,
    truncation_side=shared.TRUNCATION_SIDE,
)
_RENDERING = shared.MEDIA_OPTIONS | classed(
    add_generation_prompt=Requires(Feature.TEMPLATE, unless=lambda value: value is True),
    add_special_tokens=Requires(Feature.TEMPLATE),
    chat_template=Requires(Feature.TEMPLATE),
    chat_template_kwargs=shared.TEMPLATE_VARIABLES,
    continue_final_message=Requires(Feature.TEMPLATE),
    documents=Requires(Feature.DOCUMENTS),
    messages=shared.MESSAGES,
    reasoning_effort=shared.EFFORT,
    tools=shared.TOOLS,
)
_ONLY_OPENAIS = classed(
    no_effect="metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention "
    "safety_identifier service_tier",
    refused="audio function_call functions moderation",
    modalities=only(["text"]),
    verbosity=shared.VERBOSITY,
    web_search_options=REFUSED_EVEN_IF_EMPTY,  # An empty one too asks for a search.
)
_TOOL_CHOICE = Variants(
    classed(
        "auto none",
        refused="custom",
        required=Requires(Feature.TOOL_PARSER),
        function=Requires(Feature.TOOL_PARSER, fields(no_effect="type", function=fields("name"))),
        allowed_tools=Requires(
            Feature.TOOL_PARSER,
            fields(no_effect="type", allowed_tools=fields(mode=words("auto required"), tools=shared.TOOLS)),
        ),
    ),
    untagged="function",
)
_CHAT = (
    _COMPLETING
    | _RENDERING
    | _ONLY_OPENAIS
    | classed(
        "include_reasoning max_completion_tokens parallel_tool_calls return_prompt_text top_logprobs",
        tool_choice=_TOOL_CHOICE,
        truncate_prompt_tokens=Requires(Feature.TEMPLATE),
    )
)
_NOT_IN_BATCHES = {
    *("add_special_tokens", "allowed_token_ids", "bad_words", "documents", "ignore_eos", "min_tokens"),
    *("parallel_tool_calls", "prompt_logprobs", "reasoning_effort", "repetition_detection"),
    *("return_prompt_text", "return_weight_versions", "skip_special_tokens", "stop_token_ids", "stream"),
    *("spaces_between_special_tokens", "stream_interval", "stream_options", "tools"),
    *("routed_experts_prompt_start", "truncate_prompt_tokens", "truncation_side"),
}
_BATCH = {name: rule for name, rule in _CHAT.items() if name not in _NOT_IN_BATCHES} | classed(
    refused="early_stopping guided_decoding_backend use_beam_search",
    length_penalty=only(1),
    n=only(1),
    tool_choice=only("none"),
)
# vLLM's beam search reads none of these. Beside each are the values that ask for nothing.
_NOT_FOR_BEAMS = {
    **dict.fromkeys(("bad_words", "frequency_penalty", "logit_bias", "min_p", "min_tokens"), ()),
    **dict.fromkeys(("presence_penalty", "prompt_logprobs", "repetition_detection", "stop"), ()),
    **dict.fromkeys(("routed_experts_prompt_start", "stop_token_ids", "structured_outputs"), ()),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "top_k": (-1,),
    "top_p": (1,),
}


def _check_beams(body: Body, server: Server) -> None:
    if body.get("use_beam_search"):
        refuse_beside(body, _NOT_FOR_BEAMS, "with 'use_beam_search'")
        if body.get(name := "thinking_token_budget") not in (None, -1):  # Here 0 asks for something.
            raise Refusal(f"The option {name!r} has no effect with 'use_beam_search'.", name)
    elif body.get("length_penalty") not in (None, 1):
        raise Refusal("The option 'length_penalty' needs 'use_beam_search'.", "length_penalty")


def _check_experts(body: Body, server: Server) -> None:
    if body.get("stream"):
        refuse_beside(
            body, {"routed_experts_prompt_start": ()}, "with 'stream', whose chunks have no experts"
        )


def _name_of(tool: Body) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return ""


def _keep_allowed_tools(body: Body, server: Server) -> bool:
    match body.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            shared.allow_only(allowed, body, _name_of)
            return True
    return False


def _check_one_kind_of_prompt(body: Body, server: Server) -> None:
    if body.get("prompt") is not None:
        for_chats = dict.fromkeys(_RENDERING.keys() - {"add_special_tokens"}, ())
        refuse_beside(body, for_chats | {"add_generation_prompt": (True,)}, "beside 'prompt'")


CHAT = RouteRules(Object(_CHAT), (_check_beams, _check_experts, _keep_allowed_tools))
BATCH = RouteRules(Object(_BATCH))
COMPLETIONS = RouteRules(
    Object(
        _COMPLETING
        | classed("add_special_tokens prompt truncate_prompt_tokens", refused="prompt_embeds suffix")
    ),
    (_check_beams, _check_experts),
)
TOKENIZE = RouteRules(
    Object(_RENDERING | classed("add_special_tokens model prompt return_token_strs", "response_format")),
    (_check_one_kind_of_prompt,),
)
DETOKENIZE = RouteRules(fields("model tokens"))
