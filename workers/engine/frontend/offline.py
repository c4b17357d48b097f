"""What an `LLM`'s own server needs of vLLM's front end: its defaults, and the answers of vLLM's `LLM`."""

import contextlib
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.common.offline import OfflineInferenceMixin
from vllm.sampling_params import SamplingParams

from podline.workers.engine.hooks import wrap


def default_max_tokens(app: FastAPI) -> int | None:
    """None if neither sets one, or if the model doesn't generate."""
    chat = getattr(app.state, "openai_serving_chat", None)
    return chat.default_sampling_params.get("max_tokens") if chat else None


def answer_as_llm(app: FastAPI) -> None:
    """No parser changes a chat's request, or takes anything out of its answer."""
    if not (chat := getattr(app.state, "openai_serving_chat", None)):
        return
    chat.online_renderer.parser, chat.online_renderer.exclude_tools_when_tool_choice_none = None, False
    # vLLM's LLM keeps the special tokens with which some models mark their thoughts and calls.
    OfflineInferenceMixin._adjust_params_for_parsing(chat, [for_parsing := SamplingParams()])

    @wrap(chat, "render_chat_request")
    def render(render: Callable[..., Any], request: Any, *more: Any, **options: Any) -> Any:
        has_marks = request.tools or (request.chat_template_kwargs or {}).get("enable_thinking")
        if has_marks and not for_parsing.skip_special_tokens:
            request.skip_special_tokens = False
        return render(request, *more, **options)

    @wrap(chat, "_make_parser")
    def make_parser(make: Callable[..., Any], request: Any, tokenizer: Any, *more: Any) -> Any:
        @wrap(parser := make(request, tokenizer, *more), "parse")
        def parse(
            split: Callable[..., Any], text: str, *more: Any, **rest: Any
        ) -> tuple[str | None, str, None]:
            tokens, reasoning = rest["model_output_token_ids"], None
            # What a parser can't read is the model's answer all the same.
            with contextlib.suppress(Exception):
                reasoning = split(tokenizer.decode(tokens, skip_special_tokens=False), *more, **rest)[0]
            return reasoning, text, None

        return parser

    @wrap(chat, "_create_chat_logprobs")
    def list_logprobs(create: Callable[..., Any], **options: Any) -> Any:
        """The route counts the sampled token among the best ones, and so may drop the last of them."""
        return create(**options | {"num_output_top_logprobs": -1})
