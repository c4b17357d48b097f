"""Every route that vLLM mounts and every sampling parameter is listed here, as served or as refused.

Only /health, /metrics, /v1/models and those of stored responses are not, since the ingress replaces them.
"""

import codecs
import contextlib
import json
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from podline.runner.batching.plan import MAX_BAD_WORD_TOKENS
from podline.workers.engine.frontend.fields import ROUTES, settle_fields
from podline.workers.engine.frontend.fields.rules import Feature, Server
from podline.workers.engine.frontend.oversize import check_size
from podline.workers.engine.hooks import require
from podline.workers.protocol.replica_messages import Refusal, Screened

MAX_N = 256
MAX_PROMPTS = 1024
MAX_TEXTS = 2048  # to embed or to score, which is OpenAI's limit too
MAX_SEQUENCES = 4096  # prompts times n
MAX_GRAMMAR_BYTES = 1 << 20

_TOKENS_ROUTE = "/inference/v1/generate"
GENERATING_ROUTES = {
    _TOKENS_ROUTE,
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
}
SCORING_ROUTES = {"/rerank", "/score", "/v1/rerank", "/v1/score", "/v2/rerank"}
# Those that run the model, by its purpose. One that embeds scores a pair by the cosine of its two vectors.
MODEL_ROUTES = {
    "generate": GENERATING_ROUTES,
    "embed": SCORING_ROUTES | {"/pooling", "/v1/embeddings"},
    "score": SCORING_ROUTES | {"/classify", "/pooling"},
    "classify": {"/classify", "/pooling"},
}
_DOES = {
    "generate": "generates text. With --runner pooling it would embed",
    "embed": "embeds and scores texts, at /v1/embeddings, /pooling, /v1/rerank and /v1/score",
    "score": "scores texts at /classify and /pooling, and pairs of texts at /v1/rerank and /v1/score",
    "classify": "classifies texts, at /classify and /pooling. Only a model with one label scores pairs",
}
_ALL_MODEL_ROUTES = set().union(*MODEL_ROUTES.values())
_READ_PRIORITY_HEADER = GENERATING_ROUTES - {"/v1/chat/completions/batch"}
_PROMPT_FIELDS = dict.fromkeys(("/classify", "/pooling", "/v1/embeddings"), "input") | {
    _TOKENS_ROUTE: "token_ids"
}
_TEXT_FIELDS = ("input", "messages", "documents", "items", "text_2", "data_2")
SERVED_ROUTES = _ALL_MODEL_ROUTES | {
    "/detokenize",
    "/docs",
    "/docs/oauth2-redirect",
    "/openapi.json",
    "/redoc",
    "/tokenize",
    "/v1/messages/count_tokens",
    "/version",
}
REFUSED_ROUTES = {
    "/generative_scoring",
    "/health_generate",
    "/inference/v1/abort_requests",
    "/invocations",
    "/is_scaling_elastic_ep",
    "/kv_event_sources",
    "/load",
    "/ping",
    "/scale_elastic_ep",
    "/v1/chat/completions/derender",
    "/v1/chat/completions/render",
    "/v1/completions/derender",
    "/v1/completions/render",
    "/v1/decisions",
    "/v1/messages/render",
    "/v1/responses/render",
    "/v1/systemone",
    "/v2/embed",
}

# Fields of SamplingParams, by who acts on them.
ON_THE_DEVICE = {
    "allowed_token_ids",
    "bad_words",
    "frequency_penalty",
    "logit_bias",
    "logprob_token_ids",
    "logprobs",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "prompt_logprobs",
    "repetition_penalty",
    "routed_experts_prompt_start",
    "seed",
    "structured_outputs",
    "temperature",
    "thinking_token_budget",
    "top_k",
    "top_p",
}
IN_VLLM = {
    "detokenize",
    "flat_logprobs",
    "ignore_eos",
    "include_stop_str_in_output",
    "max_tokens",
    "n",
    "output_kind",
    "output_text_buffer_length",
    "repetition_detection",
    "skip_clone",
    "skip_reading_prefix_cache",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
    "stream_interval",
}
REFUSED_PARAMS = {
    "extra_args",
    "prompt_logprob_start",
    "prompt_logprob_token_ids",
    "trace_decode_token_ids",
    "watermarking",
}
_GRAMMAR_FIELDS = ("structured_outputs", "response_format", "text", "output_config", "tools")


class _Urgency(msgspec.Struct):
    priority: int = 0


class Screen:
    """Looks at a request's body before vLLM does, which would ignore what it doesn't know."""

    def __init__(self, model: str, purpose: str, most_tokens: int, server: Server) -> None:
        self._purpose, self._routes = purpose, MODEL_ROUTES[purpose]
        decided = ON_THE_DEVICE | IN_VLLM | REFUSED_PARAMS
        require(
            decided == {name for name in SamplingParams.__struct_fields__ if name[0] != "_"}, "SamplingParams"
        )
        self._model = model
        self.most_tokens = most_tokens
        self._server = server

    def runs_model(self, method: str, path: str) -> bool:
        return method == "POST" and path in self._routes

    @staticmethod
    def names_model(method: str, path: str) -> bool:
        """Whether such a request says in its body which model it is for."""
        return method == "POST" and path in ROUTES

    def priority_of(self, path: str, raw: bytes, header: bytes) -> int:
        """Skips over the rest of the body, so that a full queue still refuses cheaply.

        As in vLLM, a number in the header X-Vllm-Priority goes before the body's field.
        """
        has_priorities = Feature.PRIORITIES in self._server.features
        with contextlib.suppress(ValueError):
            if (priority := int(header)) and not has_priorities:
                raise Refusal(f"The header X-Vllm-Priority {Feature.PRIORITIES.value}.", "priority")
            if path in _READ_PRIORITY_HEADER:
                return priority
        if has_priorities:
            with contextlib.suppress(ValueError, RecursionError):  # The full check says what is wrong.
                body = raw.removeprefix(codecs.BOM_UTF8)
                return msgspec.json.decode(body, type=_Urgency, strict=False).priority
        return 0

    def __call__(self, method: str, path: str, raw: bytes) -> Screened:
        if path in REFUSED_ROUTES:
            raise Refusal(f"The route {path} is not supported.", status=404)
        if path in _ALL_MODEL_ROUTES and path not in self._routes:
            raise Refusal(f"This model can't serve {path}. It {_DOES[self._purpose]}.", status=404)
        if method != "POST" or path not in ROUTES:
            return Screened(raw, 0)
        check_size(raw, self.most_tokens, _PROMPT_FIELDS.get(path, "prompt"))
        try:
            body = json.loads(raw, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The request's body is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal("The request's body must be a JSON object.")
        for name in _GRAMMAR_FIELDS:
            if name in body and len(json.dumps(body.get(name))) > MAX_GRAMMAR_BYTES:
                raise Refusal(f"{name!r} is larger than {MAX_GRAMMAR_BYTES >> 20} MiB.", name)
        is_changed = settle_fields(path, body, self._server)
        if path.startswith("/v1/messages") and body.get("model") is None:  # as the other routes allow
            body["model"], is_changed = self._model, True
        if is_changed:
            raw = json.dumps(body).encode()
        if path not in self._routes:
            return Screened(raw, 0)
        generates = self._purpose == "generate"
        return Screened(raw, _count_sequences(path, body) if generates else _count_texts(body))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _count_sequences(path: str, body: dict[str, Any]) -> int:
    if path == _TOKENS_ROUTE and isinstance(body.get("sampling_params"), dict):
        body = body["sampling_params"]
    name = "messages" if path.endswith("/batch") else "prompt"
    inputs = body.get(name)
    several = isinstance(inputs, list) and inputs and isinstance(inputs[0], str | list)
    prompts = len(body[name]) if several else 1
    try:
        n = max(int(float(body.get("n") or 1)), 1)
    except (TypeError, ValueError, OverflowError):
        raise Refusal("'n' must be a whole number.", "n") from None
    if n > MAX_N:
        raise Refusal(f"'n' is {n}, and the most is {MAX_N}.", "n")
    if prompts > MAX_PROMPTS:
        raise Refusal(f"{name!r} has {prompts} prompts, and the most is {MAX_PROMPTS}.", name)
    if prompts * n > MAX_SEQUENCES:
        raise Refusal(f"{prompts} prompts times 'n' is more than {MAX_SEQUENCES} sequences.", "n")
    return prompts * n


def _count_texts(body: dict[str, Any]) -> int:
    for name in _TEXT_FIELDS:
        if isinstance(texts := body.get(name), list) and texts and not isinstance(texts[0], int):
            if len(texts) > MAX_TEXTS:
                raise Refusal(f"{name!r} has {len(texts)} texts, and the most is {MAX_TEXTS}.", name)
            return len(texts)
    return 1


def check_params(params: SamplingParams, most_logprobs: int) -> None:
    """The last look, whichever route the request came by."""
    for name in sorted(REFUSED_PARAMS):
        if getattr(params, name):
            raise VLLMValidationError(f"The option {name!r} is not supported.", parameter=name)
    if (count := len(params.logprob_token_ids or ())) > most_logprobs:
        message = f"'logprob_token_ids' has {count} tokens, and --max-logprobs is {most_logprobs}."
        raise VLLMValidationError(message, parameter="logprob_token_ids")
    if sum(map(len, params.bad_words_token_ids or ())) > MAX_BAD_WORD_TOKENS:
        message = f"'bad_words' has more than {MAX_BAD_WORD_TOKENS} tokens."
        raise VLLMValidationError(message, parameter="bad_words")
