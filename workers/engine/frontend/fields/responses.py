"""The fields of OpenAI's Responses."""

from typing import Any

from podline.workers.engine.frontend.fields import shared
from podline.workers.engine.frontend.fields.rules import (
    REFUSED_EVEN_IF_EMPTY,
    Body,
    Feature,
    Object,
    Refused,
    Requires,
    RouteRules,
    Rule,
    Server,
    Variants,
    classed,
    fields,
    objects_in,
    only,
    words,
)
from podline.workers.protocol.replica_messages import Refusal

_LOGPROBS = "message.output_text.logprobs"
# A server's ingress sees to these, and takes them out of the request.
_OF_A_STORE = Refused("Offline work stores nothing")
_BUILT_IN = dict.fromkeys(
    (
        *("apply_patch", "clock", "code_interpreter", "computer", "computer_use", "computer_use_preview"),
        *("file_search", "image_generation", "local_shell", "mcp", "programmatic_tool_calling", "shell"),
        *("video_read", "web_search", "web_search_2025_08_26", "web_search_preview"),
        "web_search_preview_2025_03_11",
    ),
    Refused("This server has no built-in tools. Offer it as a function that the client runs"),
)


def _is_offline_search(tool: Any) -> bool:
    """Codex offers this unasked. It may read only the provider's own index, and ours is empty."""
    match tool:
        case {"type": "web_search", "external_web_access": False}:
            return True
    return False


_TOOL = classed(
    "defer_loading description name", "type", "async", allowed_callers=words("", "direct", "programmatic")
)
_FUNCTION = Object(_TOOL | classed("parameters strict", "output_schema"))
_EXECUTION = words(no_effect="client", refused="server")
_TOOLS = Variants(
    _BUILT_IN
    | classed(
        function=_FUNCTION,
        custom=Object(_TOOL | {"format": words(no_effect="text", refused="grammar")}),
        namespace=fields("description name", "type", tools=words(refused="custom", function=_FUNCTION)),
        tool_search=fields("description parameters", "type", execution=_EXECUTION),
        web_search=Refused(
            'This server has no built-in tools. For Codex, put web_search = "disabled" in its config.toml',
            unless=_is_offline_search,
        ),
    ),
    untagged="function",
)
_NAMED = Requires(Feature.TOOL_PARSER, fields("name", "type"))
_ALLOWED = fields(no_effect="type", mode=words("auto required"), tools=_TOOLS)
_TOOL_CHOICE = Variants(
    _BUILT_IN
    | classed(
        "auto none",
        required=Requires(Feature.TOOL_PARSER),
        function=_NAMED,
        custom=_NAMED,
        allowed_tools=Requires(Feature.TOOL_PARSER, _ALLOWED),
    )
)

_TEXT = fields("text", "type annotations id logprobs prompt_cache_breakpoint")
_IMAGE = Requires(
    Feature.IMAGES, fields("image_url", "type prompt_cache_breakpoint", "file_id", detail=shared.DETAIL)
)
_OUTPUT = Variants(
    classed(
        refused="input_audio input_file input_video_reference",
        text=_TEXT,
        input_text=_TEXT,
        output_text=_TEXT,
        input_image=_IMAGE,
    ),
    takes_text=True,
)
_CONTENT = Variants({**_OUTPUT.rules, "refusal": fields("refusal", "type")}, takes_text=True)
_THOUGHTS = words(reasoning_text=_TEXT, summary_text=_TEXT, text=_TEXT)
_CALLER = words(no_effect="direct", refused="program")
_STATUS = words("completed in_progress incomplete")  # An unfinished last item is continued.


def _item(honoured: str, no_effect: str = "", refused: str = "", **others: Rule) -> Object:
    records = "created_by id internal_chat_message_metadata_passthrough status type"
    return fields(honoured, f"{records} {no_effect}", refused, **others)


_RESULT = _item("call_id", "name namespace", caller=_CALLER, output=_OUTPUT)
_INPUT = Variants(
    classed(
        refused="apply_patch_call apply_patch_call_output clock_call clock_call_output code_interpreter_call "
        "compaction compaction_trigger computer_call computer_call_output configuration_update "
        "current_time_reminder file_search_call image_generation_call local_shell_call "
        "local_shell_call_output mcp_approval_request mcp_approval_response mcp_call mcp_list_tools program "
        "program_output reasoning_deadline shell_call shell_call_output video_metadata_call "
        "video_metadata_call_output video_read_call video_read_call_output web_search_call",
        message=_item(
            "", "phase", role=words("assistant developer system user"), content=_CONTENT, status=_STATUS
        ),
        reasoning=_item("", "", "encrypted_content", content=_THOUGHTS, summary=_THOUGHTS, status=_STATUS),
        function_call=_item("arguments call_id name namespace", "parsed_arguments", "async", caller=_CALLER),
        function_call_output=_RESULT,
        custom_tool_call=_item("call_id input name", "", "async namespace", caller=_CALLER),
        custom_tool_call_output=_RESULT,
        tool_search_call=_item("arguments call_id", execution=_EXECUTION),
        tool_search_output=_item("call_id", execution=_EXECUTION, tools=_TOOLS),
        item_reference=_OF_A_STORE,
        additional_tools=_item("", "role", tools=_TOOLS),
    ),
    untagged=lambda item: "message" if "role" in item else "item_reference",
    takes_text=True,
)

_FIELDS = classed(
    "enable_response_messages include_reasoning instructions max_output_tokens parallel_tool_calls "
    "top_logprobs",
    # `max_tool_calls` counts only those of built-in tools.
    "access_programs client_metadata max_tool_calls metadata prompt_cache_key prompt_cache_retention "
    "safety_identifier service_tier storage_routing stream_options",
    "background_options context_management image moderation personality prompt",
    **dict.fromkeys(("background", "conversation", "previous_response_id"), _OF_A_STORE),
    chat_template_kwargs=shared.TEMPLATE_VARIABLES,
    include=words(
        _LOGPROBS,
        # No answer has such items, and reasoning comes back unencrypted.
        "code_interpreter_call.outputs computer_call_output.output.image_url file_search_call.results "
        "message.input_image.image_url reasoning.encrypted_content",
        "web_search_call.action.sources web_search_call.results",
    ),
    input=_INPUT,
    previous_input_messages=Requires(Feature.HARMONY),
    prompt_cache_options=fields(no_effect="comparison_response_id mode ttl", refused="prewarm"),
    reasoning=fields(
        no_effect="generate_summary summary",  # The whole reasoning comes back.
        context=only("auto"),
        effort=shared.EFFORT,
        experimental=REFUSED_EVEN_IF_EMPTY,
        mode=only("standard"),
    ),
    text=fields(
        format=words(
            text=fields(no_effect="type"),
            json_object=fields(no_effect="type"),
            json_schema=fields("schema", "description name strict type"),
        ),
        verbosity=shared.VERBOSITY,
    ),
    tool_choice=_TOOL_CHOICE,
    tools=_TOOLS,
    truncation=words("auto disabled"),
)


def _settle_options(body: Body, server: Server) -> bool:
    """To vLLM, a null `truncation` is "auto", and `top_logprobs` alone asks for nothing."""
    changes: Body = {}
    if body.get("truncation", "disabled") is None:
        changes["truncation"] = "disabled"
    match body.get("top_logprobs"), body.get("include") or []:
        case int(best), list(included) if best and _LOGPROBS not in included:
            changes["include"] = [*included, _LOGPROBS]
    body |= changes
    return bool(changes)


def _settle_tools(body: Body, server: Server) -> bool:
    """vLLM would leave out a search that the server is to run, and a namespace's description."""
    is_changed = False
    for owner in (body, *objects_in(body.get("input"))):
        for tool in objects_in(owner.get("tools")):
            match tool:
                case {"type": "tool_search"} if tool.get("execution") != "client":
                    raise Refusal("A tool of the type 'tool_search' needs the execution 'client'.", "tools")
                case {"type": "namespace", "description": str(about), "tools": [dict(first), *_]} if about:
                    first["description"] = f"{about}\n\n{first.get('description') or ''}".rstrip()
                    is_changed = True
        if any(map(_is_offline_search, objects_in(owner.get("tools")))):
            owner["tools"] = [tool for tool in owner["tools"] if not _is_offline_search(tool)]
            is_changed = True
    return is_changed


def _keep_allowed_tools(body: Body, server: Server) -> bool:
    match body.get("tool_choice"):
        case {"type": "allowed_tools"}:
            # vLLM would add the tools of such items to those that are allowed.
            items = [item for item in objects_in(body.get("input")) if item.get("tools")]
            if items:
                message = f"'allowed_tools' is not supported beside an item of the type {items[0]['type']!r}."
                raise Refusal(message, "tool_choice")
            shared.allow_only(body["tool_choice"], body, _name_of)
            return True
    return False


def _name_of(tool: Body) -> str:
    return str(tool.get("name") or tool.get("type"))


def _join_parts(body: Body, server: Server) -> bool:
    """Of an assistant's message or reasoning, vLLM reads only the first part, and only if it is text."""
    is_changed = False
    for item in objects_in(body.get("input")):
        if item.get("type") == "reasoning":
            kinds = {"content": "reasoning_text", "summary": "summary_text"}
        else:
            kinds = {"content": "output_text"} if item.get("role") == "assistant" else {}
        for name, kind in kinds.items():
            parts = list(objects_in(item.get(name)))
            if len(parts) > 1 or (parts and "text" not in parts[0]):
                texts = [part.get("text", part.get("refusal")) for part in parts]
                if len(parts) < len(item[name]) or not all(isinstance(text, str) for text in texts):
                    raise Refusal(f"The {name} of an assistant can have only parts with text.", "input")
                item[name], is_changed = [{"type": kind, "text": "\n".join(map(str, texts))}], True
    return is_changed


def _check_continuing(body: Body, server: Server) -> None:
    match body.get("input"):
        case [*_, {"role": "assistant", "status": "in_progress" | "incomplete"}]:
            if Feature.TEMPLATE not in server.features:
                raise Refusal(f"Continuing an unfinished message {Feature.TEMPLATE.value}.", "input")


_STEPS = _settle_options, _settle_tools, _keep_allowed_tools, _join_parts, _check_continuing
_PROMPTING = (
    "chat_template_kwargs conversation input instructions personality previous_response_id reasoning tools"
)
RESPONSES = RouteRules(Object(shared.OPENAI_SAMPLING | shared.MEDIA_OPTIONS | _FIELDS), _STEPS)
INPUT_TOKENS = RouteRules(
    Object(
        classed("model", "parallel_tool_calls")
        | {name: _FIELDS[name] for name in (*_PROMPTING.split(), "text", "tool_choice", "truncation")}
    ),
    _STEPS,
)
