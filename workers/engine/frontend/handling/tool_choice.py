"""Makes a grammar hold the model to `tool_choice`, whichever route and parser a request has."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import DelegatingParser
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tool_parsers import ToolParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import get_function_tools

from podline.workers.engine.hooks import hook

# vLLM's requests keep fields that they don't know. No client can set these, since no route takes them.
ONLY_OFFERED_TOOLS = "only_offered_tools"
CALLS_ARE_JSON = "calls_are_json"


def offered_names(request: Any) -> set[str]:
    return {getattr(tool, "function", tool).name for tool in get_function_tools(request.tools or [])}


def enforce_tool_choice(online: OnlineRenderer) -> None:
    if issubclass(online.parser or object, DelegatingParser) and online.parser.tool_parser_cls:
        online.parser = type(online.parser.__name__, (_Enforcing, online.parser), {})


class _Enforcing(DelegatingParser):
    tool_strict_level: Any

    @hook(DelegatingParser)
    def adjust_request(self, request: Any) -> Any:
        if request.tool_choice in (None, "none"):
            return super().adjust_request(request)
        if request.tool_choice != "auto":
            return self._force_a_call(request)
        # Without a grammar for calls, any tool could be named, and one for the answer would forbid them all.
        if getattr(request, ONLY_OFFERED_TOOLS, False) or request.extract_structured_outputs():
            self.tool_strict_level = max(self.tool_strict_level or 0, ToolStrictLevel.FUNCTION)
        return super().adjust_request(request)

    def _force_a_call(self, request: Any) -> Any:
        offered, named = offered_names(request), getattr(request.tool_choice, "function", request.tool_choice)
        if not offered or (named != "required" and named.name not in offered):
            message = "'tool_choice' asks for a tool that is not in 'tools'."
            raise VLLMValidationError(message, parameter="tool_choice")
        if self.tool_strict_level is None:
            self.tool_strict_level = ToolStrictLevel.PARAMETER
        for function in (getattr(tool, "function", tool) for tool in request.tools):
            if hasattr(function, "parameters"):  # vLLM would take a missing schema to allow any JSON.
                function.parameters = {"type": "object"} | (function.parameters or {"properties": {}})
        before = request.extract_structured_outputs()
        request = super().adjust_request(request)
        if request.extract_structured_outputs() == before:
            # This parser has no grammar for its own syntax, so the model writes plain JSON.
            self.tool_parser.supports_required_and_named, request.structured_outputs = True, None
            request = ToolParser.adjust_request(self.tool_parser, request)
            setattr(request, CALLS_ARE_JSON, True)
        return request
