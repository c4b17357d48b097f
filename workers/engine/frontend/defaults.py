"""Puts the server's defaults where vLLM's handlers look for them, and adds those that they don't know."""

import functools
from typing import Any

from fastapi import FastAPI
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer, resolve_chat_template_kwargs
from vllm.sampling_params import SamplingParams

from podline.runner.errors import SetupError
from podline.workers.config.generation import GenerationDefaults
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.engine.frontend.fields import chat_templates
from podline.workers.engine.hooks import require

_SAMPLING = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
}
_FLAG = "--default-chat-template-kwargs"
# Every request has a value of its own for these, which wins.
_OF_THE_REQUEST = {"messages", "tools", "add_generation_prompt", "continue_final_message"}
# vLLM's parsers learn from these whether a prompt has left the model thinking.
_FOR_PARSERS = {
    "enable_thinking",
    "thinking",
    "thinking_mode",
    "reasoning_effort",
    "force_nonempty_content",
    "tool_call_format",
}


def set_generation_defaults(model: ModelConfig, spec: ReplicaSpec) -> None:
    """vLLM would read the file itself, take a damaged one for none, and override no end token."""
    defaults, options = spec.generation, spec.options
    sampling = defaults.model_dump(include=_SAMPLING, exclude_none=True)
    if not defaults.do_sample:
        sampling["temperature"] = 0.0
    if defaults.max_new_tokens:
        sampling["max_tokens"] = defaults.max_new_tokens
    try:
        SamplingParams(**sampling, stop=defaults.stop_strings, stop_token_ids=defaults.eos_token_id)
    except (VLLMValidationError, ValueError) as error:
        raise SetupError(f"generation_config.json or --override-generation-config: {error}") from None
    answers = {
        "get_diff_sampling_param": sampling,
        "try_get_generation_config": {"eos_token_id": defaults.eos_token_id},
    }
    for method, answer in answers.items():
        require(hasattr(model, method), f"ModelConfig.{method}")
        setattr(model, method, functools.partial(dict, answer))
    # As in vLLM, a length that the operator has chosen is also the most that a request gets.
    if options.generation_config != "auto" or "max_new_tokens" in (options.override_generation_config or ()):
        model.override_generation_config = {"max_new_tokens": defaults.max_new_tokens}


def add_stopping_defaults(params: SamplingParams, defaults: GenerationDefaults) -> None:
    """A grammar says by itself where an answer ends."""
    if params.structured_outputs:
        return
    if least := defaults.min_new_tokens:
        params.min_tokens = params.min_tokens or min(least, params.max_tokens or least)
    if defaults.stop_strings and params.detokenize:
        params.stop = params.stop or list(defaults.stop_strings)


def add_banned_tokens(params: SamplingParams, defaults: GenerationDefaults) -> None:
    """Once vLLM has turned the request's own bad words into tokens."""
    if banned := defaults.banned:
        params._bad_words_token_ids = [*(params.bad_words_token_ids or ()), *banned]


def check_template_defaults(app: FastAPI) -> None:
    """vLLM drops the variables that a template doesn't read. Its other renderers are code, and take any."""
    online = app.state.online_renderer
    given: dict[str, Any] = online.default_chat_template_kwargs
    if fixed := sorted(given.keys() & _OF_THE_REQUEST):
        raise SetupError(f"{_FLAG} can't set {fixed[0]!r}, which each request decides.")
    if given and online.use_harmony:
        raise SetupError(
            f"{_FLAG} can't set {min(given)!r}: this model's prompts are made without a template."
        )
    if not (given and isinstance(online.renderer, HfRenderer)):
        return
    tokenizer, read = online.renderer.tokenizer, set(_FOR_PARSERS if online.parser else ())
    for template in chat_templates(online):
        read.update(resolve_chat_template_kwargs(tokenizer, template, given, raise_on_unexpected=False))
    if unread := sorted(given.keys() - read):
        raise SetupError(f"{_FLAG} has {unread[0]!r}, which the model's chat template does not read.")
