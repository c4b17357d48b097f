"""The fields of Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

from podline.workers.engine.frontend.fields import shared
from podline.workers.engine.frontend.fields.rules import (
    REFUSED,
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

_TOOL = Variants(
    {
        "custom": fields(
            "defer_loading description input_examples input_schema name strict",
            "cache_control eager_input_streaming type",
            allowed_callers=only(["direct"]),
        )
    },
    untagged="custom",
    other=Refused("This server has no built-in tools. Give it an input_schema, and run it in the client"),
)


def _block(honoured: str = "", no_effect: str = "", refused: str = "", **others: Rule) -> Object:
    return fields(honoured, f"cache_control type {no_effect}", refused, **others)


_TEXT = _block("text", "citations parsed_output")
_SOURCE = words(refused="file", base64=fields("data", "media_type type"), url=fields("url", "type"))
_IMAGE = Requires(Feature.IMAGES, _block(refused="transformations", source=_SOURCE))
_RESULT = Variants(
    classed(
        refused="browser_state document search_result",
        text=_TEXT,
        image=_IMAGE,
        tool_reference=_block("name tool_name"),
    ),
    takes_text=True,
)
_TOOL_CHANGE = _block(
    tool=words(
        refused="mcp_tool_reference mcp_toolset_reference",
        tool_reference=fields("name", "type"),
        tool_definition=fields("", "type", definition=_TOOL),
    )
)
_CONTENT = classed(
    refused="advisor_tool_result bash_code_execution_tool_result code_execution_tool_result compaction "
    "container_upload document fallback mcp_tool_listing mcp_tool_result mcp_tool_use search_result "
    "server_tool_use text_editor_code_execution_tool_result tool_addition tool_reference tool_removal "
    "tool_search_tool_result web_fetch_tool_result web_search_tool_result",
    text=_TEXT,
    image=_IMAGE,
    thinking=_block("thinking", "signature"),
    redacted_thinking=_block(no_effect="data"),  # Only Anthropic's own models could read it.
    tool_use=_block("id input name", "", "toolset_name", caller=only({"type": "direct"})),
    tool_result=_block("is_error tool_use_id", "", "toolset_name", content=_RESULT, status=only("completed")),
)
_SYSTEM = dict.fromkeys(_CONTENT, REFUSED) | classed(text=_TEXT)
_TURN = fields("role", content=Variants(_CONTENT, takes_text=True))
_SYSTEM_TURN = fields(
    "role",
    refused="output_config",
    clear_at=words("never next_user_message"),
    content=Variants(
        _SYSTEM | classed(tool_addition=_TOOL_CHANGE, tool_removal=_TOOL_CHANGE), takes_text=True
    ),
)
_CHOICE = fields("disable_parallel_tool_use", "type", "name")
_THINKING = "block_binding display type"  # The whole reasoning comes back.


def _edits_nothing(value: Any) -> bool:
    """Claude Code sends an edit that keeps everything."""
    edits = (value.get("edits") or []) if isinstance(value, dict) else [None]
    return isinstance(edits, list) and all(
        isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits
    )


_PROMPTING = classed(
    "model",
    "betas billing_policy cache_control diagnostics fallback_credit_token inference_geo metadata "
    "server_timeout_minutes service_tier speed user_profile_id workspace_id",
    "compaction container fallbacks mcp_servers resumption thread",
    chat_template_kwargs=shared.TEMPLATE_VARIABLES,
    context_management=Refused(unless=_edits_nothing),
    messages=Variants({"assistant": _TURN, "system": _SYSTEM_TURN, "user": _TURN}, tag="role"),
    output_config=fields(
        refused="task_budget",
        effort=words("low medium high xhigh max"),
        format=Variants({"json_schema": fields("schema", "type")}, untagged="json_schema"),
    ),
    system=Variants(_SYSTEM, takes_text=True),
    thinking=words(
        enabled=fields("budget_tokens", _THINKING),
        adaptive=fields(no_effect=_THINKING),
        between_tools=fields(no_effect="type"),
        disabled=fields(no_effect="type"),
    ),
    tool_choice=words(
        auto=_CHOICE,
        none=_CHOICE,
        any=Requires(Feature.TOOL_PARSER, _CHOICE),
        tool=Requires(Feature.TOOL_PARSER, fields("disable_parallel_tool_use name", "type")),
    ),
    tools=_TOOL,
)


def _blocks_of(body: Body) -> Iterator[Body]:
    return (block for turn in objects_in(body.get("messages")) for block in objects_in(turn.get("content")))


def _tools_of(body: Body) -> Iterator[Body]:
    yield from objects_in(body.get("tools"))
    for block in _blocks_of(body):
        match block:
            case {"tool": {"definition": dict(tool)}}:
                yield tool


def _show_examples(body: Body, server: Server) -> bool:
    """A template has no place for them but the description."""
    tools = [tool for tool in _tools_of(body) if tool.get("input_examples")]
    for tool in tools:
        examples = json.dumps(tool.pop("input_examples"), ensure_ascii=False)
        tool["description"] = f"{tool.get('description') or ''}\n\nExamples of input: {examples}".lstrip()
    return bool(tools)


def _mark_errors(body: Body, server: Server) -> bool:
    """vLLM would show a tool's failure as its result."""
    failures = [block for block in _blocks_of(body) if block.get("is_error")]
    for block in failures:
        match block.get("content") or "":
            case str(text):
                block["content"] = f"Error: {text}"
            case list(parts):
                block["content"] = [{"type": "text", "text": "Error:"}, *parts]
    return bool(failures)


def _clear_reminders(body: Body, server: Server) -> bool:
    turns = list(objects_in(body.get("messages")))
    last_user = max((number for number, turn in enumerate(turns) if turn.get("role") == "user"), default=0)
    expired = [turn for turn in turns[:last_user] if turn.get("clear_at") == "next_user_message"]
    for turn in expired:  # Its changes to the tools stay.
        turn["content"] = [block for block in objects_in(turn.get("content")) if block["type"] != "text"]
    return bool(expired)


def _switch_thinking_on(body: Body, server: Server) -> bool:
    """A budget that runs out no sooner than `max_tokens` needs no enforcing, so any server takes it."""
    match body.get("thinking"), body.get("chat_template_kwargs") or {}:
        case {"type": "enabled", "budget_tokens": budget}, dict(variables):
            most = body.get("max_tokens")
            if isinstance(budget, int) and (most is None or (isinstance(most, int) and budget >= most - 1)):
                body["thinking"] = None
            body["chat_template_kwargs"] = {"enable_thinking": True} | variables
            return True
    return False


def _check_schema_is_given(body: Body, server: Server) -> None:
    match body.get("output_config"):
        case {"format": dict(wanted)} if not wanted.get("schema"):
            raise Refusal("The option 'format' in output_config needs a 'schema'.", "output_config.format")


_STEPS = _show_examples, _mark_errors, _clear_reminders, _switch_thinking_on, _check_schema_is_given
_SAMPLING = classed("max_tokens min_tokens stop_sequences stream temperature top_k top_p")
MESSAGES = RouteRules(Object(_PROMPTING | shared.VLLM_EXTRAS | _SAMPLING), _STEPS)
COUNT_TOKENS = RouteRules(Object(_PROMPTING), _STEPS)
