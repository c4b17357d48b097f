"""vLLM's options under vLLM's names, for callers who would rather not import vLLM. Its own are taken too."""

from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class SamplingParams:
    """But for `detokenize`, each is an option of the routes too."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprobs: int | None = None
    routed_experts_prompt_start: int = 0
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: Any = None  # a dict, or vLLM's StructuredOutputsParams
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    repetition_detection: Any = None  # a dict, or vLLM's RepetitionDetectionParams
    thinking_token_budget: int | None = None


@dataclass(kw_only=True)
class PoolingParams:
    use_activation: bool | None = None
    dimensions: int | None = None


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False
