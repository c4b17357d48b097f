"""The fields of vLLM's /inference/v1/generate, which takes and gives token ids."""

from podline.workers.engine.frontend.fields import shared
from podline.workers.engine.frontend.fields.rules import (
    REFUSED_EVEN_IF_EMPTY,
    Body,
    RouteRules,
    Server,
    fields,
    words,
)
from podline.workers.protocol.replica_messages import Refusal

_SAMPLING = fields(
    "allowed_token_ids bad_words detokenize frequency_penalty ignore_eos include_stop_str_in_output "
    "logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n presence_penalty prompt_logprobs "
    "repetition_penalty seed skip_special_tokens spaces_between_special_tokens stop stop_token_ids "
    "stream_interval temperature thinking_token_budget top_k top_p",
    "flat_logprobs output_kind output_text_buffer_length skip_clone skip_reading_prefix_cache",
    "extra_args prompt_logprob_start prompt_logprob_token_ids trace_decode_token_ids watermarking",
    repetition_detection=shared.REPETITION,
    routed_experts_prompt_start=shared.EXPERTS_START,
    structured_outputs=shared.OPENAI_SAMPLING["structured_outputs"],
)


def _check_stream(body: Body, server: Server) -> None:
    match body:
        case {"stream": True, "sampling_params": {"prompt_logprobs": int()}}:
            raise Refusal("The option 'prompt_logprobs' has no effect with 'stream'.", "prompt_logprobs")


GENERATE = RouteRules(
    fields(
        "cache_salt model request_id return_token_ids stream token_ids",
        "token_offsets",
        "content_parts ec_transfer_params features parse_context reasoning_parser_kwargs",
        kv_transfer_params=REFUSED_EVEN_IF_EMPTY,
        output_mode=words("text tokens", refused="derender"),
        priority=shared.PRIORITY,
        reasoning_ended=REFUSED_EVEN_IF_EMPTY,
        sampling_params=_SAMPLING,
        stream_options=shared.STREAM_OPTIONS,
    ),
    (_check_stream,),
)
