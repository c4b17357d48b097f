"""Turns one of vLLM's requests into the `Work` that a replica takes."""

import hashlib
import json
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from podline.runner.batching.plan import Controls, Sampling
from podline.runner.models.config import ModelConfig
from podline.workers.config.tenant import DEFAULT, Tenant
from podline.workers.engine.grammars import pack_grammar
from podline.workers.engine.multimodal.images import images_of
from podline.workers.protocol.codec import Codec
from podline.workers.protocol.work import PoolingOptions, Repetition, ThinkingBudget, Work

_CONSTRAINTS = ("structured_outputs", "allowed_token_ids", "bad_words", "min_tokens", "logit_bias")
_CODEC = Codec[Work](Work)


def prompt_of(request: EngineCoreRequest, adapter_digest: str = "", tenant: Tenant = DEFAULT) -> Work:
    """All that decides what the prompt's pages hold. An adapter's name can come back with other weights."""
    lora, cache = request.lora_request, tenant.cache_scope or tenant.name
    scope = json.dumps([lora and lora.lora_name, adapter_digest, request.cache_salt or None, cache])
    return Work(
        np.array(request.prompt_token_ids, np.int32),
        images=images_of(request.mm_features or (), cache),
        adapter=lora.lora_int_id if lora else 0,
        scope=hashlib.sha256(scope.encode()).digest(),
        priority=tenant.priority_for(request.priority),
        tenant=tenant.name,
    )


def work_of(
    request: EngineCoreRequest,
    prompt: Work,
    model: ModelConfig,
    thinking: ThinkingBudget | None = None,
    returns_experts: bool = False,
) -> Work:
    """`prompt` is what `prompt_of` gives for it."""
    if (params := request.sampling_params) is None:
        return _pooling_work(request, prompt, model)
    constraints = [name for name in _CONSTRAINTS if getattr(params, name)]
    if thinking and constraints:  # By itself it always leaves a token.
        constraints.append("thinking_token_budget")
    return replace(
        prompt,
        max_tokens=params.max_tokens,
        sampling=_sampling(params, model.vocab_size, returns_experts),
        end_token=params.eos_token_id,
        stop_tokens=tuple(sorted(params.stop_token_ids)),  # `stop_token_ids_set` lacks the model's own.
        repetition=_repetition(params),
        logprobs=_columns(params.num_logprobs),
        prompt_logprobs=_columns(params.prompt_logprobs),
        grammar=pack_grammar(request),
        thinking=thinking,
        constraints=" and ".join(map(repr, constraints)),
    )


def checked(request_id: str, make: Callable[[], Work]) -> Work:
    """What can't be sent is refused here, and not found on a link."""
    try:
        request_id.encode()
        _CODEC.decode(_CODEC.encode(replace(work := make(), images=())))
    except (ValueError, OverflowError, TypeError) as error:
        raise VLLMValidationError(f"An option holds broken text or too large a number: {error}") from None
    return work


def _pooling_work(request: EngineCoreRequest, prompt: Work, model: ModelConfig) -> Work:
    params, tokens = request.pooling_params, prompt.prompt
    extras = params.extra_kwargs or {}
    if model.encoder and (second := extras.get("compressed_token_type_ids")):
        tokens = tokens.copy()
        tokens[slice(*second)] += model.vocab_size  # That is how an encoder is told a token's type.
    options = PoolingOptions(params.dimensions, bool(params.use_activation), extras.get("unpooled", 0))
    return replace(prompt, prompt=tokens, pooling=options)


def _sampling(params: SamplingParams, vocabulary: int, returns_experts: bool) -> Sampling:
    controls = Controls(
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=params.logit_bias or {},
        allowed_tokens=tuple(params.allowed_token_ids or ()),
        bad_words=tuple(map(tuple, params.bad_words_token_ids or ())),
        min_tokens=params.min_tokens,
        stop_tokens=tuple(params.all_stop_token_ids) if params.min_tokens else (),
    )
    return Sampling(
        temperature=params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocabulary else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=(params.seed or 0) % 2**64,
        logprobs=params.num_logprobs is not None,
        score_prompt=params.prompt_logprobs is not None,
        controls=None if controls == Controls() else controls,
        logprob_tokens=tuple(params.logprob_token_ids or ()),
        experts_from=params.routed_experts_prompt_start if returns_experts else None,
    )


def _repetition(params: SamplingParams) -> Repetition | None:
    wanted = params.repetition_detection
    if wanted is None or wanted.min_count < 2:
        return None
    most = params.max_tokens  # No longer pattern fits, and no more copies.
    lengths = range(min(max(wanted.min_pattern_size, 1), most + 1), min(wanted.max_pattern_size, most) + 1)
    return Repetition(lengths, wanted.min_count) if lengths and wanted.min_count <= most else None


def _columns(logprobs: int | None) -> int:
    return 0 if logprobs is None else 1 + logprobs
