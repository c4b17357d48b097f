"""Results, with the names and shapes of vLLM's."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # None for a sampled token that is not among the best that were asked for
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # at one position, by token id


@dataclass
class WeightVersionSpan:
    version: str
    start: int
    end: int


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: Any = None
    reasoning: str | None = None  # the part of a chat's text that a reasoning parser finds
    routed_experts: Any = None  # a NumPy array, [tokens - 1, layers, choices]
    weight_versions: list[WeightVersionSpan] | None = None  # once the weights have been updated

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    lora_request: Any = None
    num_cached_tokens: int | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ClassificationOutput:
    probs: list[float]
    label: str | None = None  # of the highest

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class _PoolingRequestOutput[Output]:
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(_PoolingRequestOutput[EmbeddingOutput]):
    """A prompt's vector."""


class ClassificationRequestOutput(_PoolingRequestOutput[ClassificationOutput]):
    """A prompt's score for each label."""


class ScoringRequestOutput(_PoolingRequestOutput[ScoringOutput]):
    """A pair's score."""
