"""The fields that OpenAI's and Anthropic's own clients send, and that vLLM's routes don't have.

A test compares these with the types of the `openai` and `anthropic` packages.
"""

from collections.abc import Callable, Mapping
from typing import Any

Accepts = Callable[[Any], bool]


def _always(value: Any) -> bool:
    return True


def _if_empty(value: Any) -> bool:
    return not value


def _edits_nothing(value: Any) -> bool:
    """Claude Code sends an edit that keeps everything."""
    edits = (value.get("edits") or []) if isinstance(value, dict) else [None]
    return isinstance(edits, list) and all(
        isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits
    )


def _table(harmless: str, refused: str, **others: Accepts) -> Mapping[str, Accepts]:
    """The harmless ones are about billing, the provider's caches, speed or records, and never the answer."""
    return dict.fromkeys(harmless.split(), _always) | dict.fromkeys(refused.split(), _if_empty) | others


_CHAT = _table(
    "metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier "
    "service_tier store",
    "audio function_call functions moderation",
    modalities=lambda value: value == ["text"],
    verbosity=lambda value: value == "medium",
    web_search_options=lambda value: False,  # An empty one too asks for a search.
)
_MESSAGES = _table(
    "betas billing_policy cache_control diagnostics fallback_credit_token inference_geo "
    "server_timeout_minutes service_tier speed user_profile_id workspace_id",
    "compaction container fallbacks mcp_servers resumption thread",
    context_management=_edits_nothing,
)
# For each route and field: whether a value leaves the answer as it is.
SDK_FIELDS: Mapping[str, Mapping[str, Accepts]] = {
    "/v1/chat/completions": _CHAT,
    "/v1/chat/completions/batch": _CHAT,
    "/v1/completions": _table("store", "", best_of=lambda value: value == 1),
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/responses": _table(
        "access_programs client_metadata storage_routing stream_options",  # Codex sends client_metadata.
        "background_options context_management conversation image moderation",
    ),
}
