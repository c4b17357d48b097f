"""The fields that several routes have."""

from collections.abc import Callable

from podline.workers.engine.frontend.fields.rules import (
    HONOURED,
    NO_EFFECT,
    REFUSED_EVEN_IF_EMPTY,
    Body,
    Feature,
    Object,
    Refused,
    Requires,
    Rule,
    Variants,
    classed,
    fields,
    objects_in,
    only,
    words,
)
from podline.workers.engine.frontend.handling.tool_choice import ONLY_OFFERED_TOOLS
from podline.workers.protocol.replica_messages import Refusal

PRIORITY = Requires(Feature.PRIORITIES)
EXPERTS_START = Requires(Feature.EXPERTS)
REPETITION = fields("max_pattern_size min_count min_pattern_size")
STREAM_OPTIONS = fields("continuous_usage_stats include_usage", "include_obfuscation")
EFFORT = words("none minimal low medium high xhigh max")
VERBOSITY = words(no_effect="medium", refused="low high")
TRUNCATION_SIDE = words("left right")
# An image is always read at its own size.
DETAIL = words(no_effect="auto high original", low=Refused("Send a smaller image, or leave detail out"))

# vLLM's own additions to every route that generates.
VLLM_EXTRAS = classed(
    "cache_salt",
    refused="ec_transfer_params return_mm_kwargs vllm_xargs watermarking",
    kv_transfer_params=REFUSED_EVEN_IF_EMPTY,  # A client must never choose an address that a worker dials.
    mm_payload=only("tensors"),
)
MEDIA_OPTIONS = classed(refused="media_io_kwargs mm_processor_kwargs")
_FOR_THE_SERVER = Refused("Set it for the whole server, in --structured-outputs-config")
OPENAI_SAMPLING = VLLM_EXTRAS | classed(
    "frequency_penalty ignore_eos include_stop_str_in_output logit_bias min_p model presence_penalty "
    "repetition_penalty request_id seed skip_special_tokens spaces_between_special_tokens stop "
    "stop_token_ids stream temperature thinking_token_budget top_k top_p",
    "session_id store user",
    priority=PRIORITY,
    structured_outputs=fields(
        "choice grammar json json_object regex structural_tag",
        refused="_backend _backend_was_auto whitespace_pattern",
        disable_additional_properties=_FOR_THE_SERVER,
        disable_any_whitespace=_FOR_THE_SERVER,
    ),
)

TEMPLATE_VARIABLES = Object(
    classed(
        # Clients send these to every model, and vLLM's parsers read them too.
        "enable_thinking reasoning_effort thinking",
        add_generation_prompt=Refused("Give it beside 'messages'", unless=lambda value: value is True),
        continue_final_message=Refused("Give it beside 'messages'"),
    ),
    reaches_template=True,
)

# Clients and gateways leave these on the messages that they send back.
_RECORDS = "annotations cache_control id index provider_specific_fields"


def _part(honoured: str, no_effect: str = "", **others: Rule) -> Object:
    known = classed(honoured, f"type prompt_cache_breakpoint {_RECORDS} {no_effect}") | others
    return Object(known, reaches_template=True)


_MEDIA = "audio_embeds audio_url file image_embeds image_pil input_audio prompt_embeds video_embeds video_url"


def _kind_of_part(part: Body) -> str:
    """vLLM takes a part without a type by the key that it has."""
    return next((kind for kind in (*_MEDIA.split(), "image_url") if kind in part), "")


_TEXT = _part("text", "logprobs")
_IMAGE = Requires(Feature.IMAGES, _part("", "uuid", image_url=fields("url", detail=DETAIL), detail=DETAIL))
CONTENT = Variants(
    classed(
        refused=_MEDIA,
        text=_TEXT,
        input_text=_TEXT,
        output_text=_TEXT,
        image_url=_IMAGE,
        input_image=_IMAGE,
        refusal=_part("refusal"),
        thinking=_part("thinking", "closed signature"),
        tool_reference=_part("name"),
    ),
    untagged=_kind_of_part,
    takes_text=True,
)

_FUNCTION = fields("defer_loading description name parameters strict")
TOOLS = Variants(
    classed(refused="custom", function=fields("defer_loading", "type cache_control", function=_FUNCTION)),
    untagged="function",
)
_CALL = fields(
    "id", "type index provider_specific_fields", function=fields("arguments name", "parsed_arguments")
)
_MESSAGE = classed(
    "name role task",
    f"{_RECORDS} metadata",
    "author channel content_type reasoning reasoning_content recipient tool_call_id tool_calls tools",
    content=CONTENT,
)
_REASONING = Variants(classed(refused="prompt_embeds"), takes_text=True)
_ASSISTANT = classed(
    "refusal",
    "parsed reasoning_details thinking_blocks",  # Each repeats the content or the reasoning.
    "audio function_call",
    reasoning=_REASONING,
    reasoning_content=_REASONING,
    tool_calls=Variants(classed(refused="custom", function=_CALL), untagged="function"),
)
_PLAIN_MESSAGE = Object(_MESSAGE)
MESSAGES = Variants(
    dict.fromkeys(("function", "system", "user"), _PLAIN_MESSAGE)
    | {
        "assistant": Object(_MESSAGE | _ASSISTANT),
        "developer": Object(_MESSAGE | {"tools": TOOLS}),
        "tool": Object(_MESSAGE | {"tool_call_id": HONOURED, "status": NO_EFFECT}),
    },
    tag="role",
    other=_PLAIN_MESSAGE,  # A template may have roles of its own.
    takes_text=True,
)


def allow_only(allowed: Body, body: Body, name_of: Callable[[Body], str]) -> None:
    """Turns `allowed_tools` into a plain choice among fewer tools."""
    tools = {name_of(tool): tool for tool in objects_in(body.get("tools"))}
    names = dict.fromkeys(map(name_of, objects_in(allowed.get("tools"))))
    if (mode := allowed.get("mode")) not in ("auto", "required"):
        raise Refusal("'allowed_tools' needs the mode 'auto' or 'required'.", "tool_choice")
    if missing := [name for name in names if name not in tools]:
        raise Refusal(f"'allowed_tools' has {missing[0][:100]!r}, which is not in 'tools'.", "tool_choice")
    if mode == "required" and not names:
        raise Refusal("'allowed_tools' requires a call, and allows no tool.", "tool_choice")
    kept = [tool for name, tool in tools.items() if name in names]
    body |= {"tool_choice": mode, ONLY_OFFERED_TOOLS: True, "tools": kept}
