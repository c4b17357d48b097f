"""A model for a script or a notebook, shaped like vLLM's `LLM`. docs/offline.md is the manual."""

from podline.cluster.offline.client import ServerLost
from podline.cluster.offline.llm import LLM
from podline.cluster.offline.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from podline.cluster.offline.params import LoRARequest, PoolingParams, SamplingParams
from podline.runner.errors import SetupError

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "ServerLost",
    "SetupError",
]
