"""Gets one prompt's result from the server's routes, and makes up for where they differ from vLLM's `LLM`."""

import asyncio
import base64
import io
import os
import threading
from typing import Any

import msgspec
import numpy as np

from podline.cluster.offline.arguments import Fields, Prompt, encode, unsupported
from podline.cluster.offline.client import Client
from podline.cluster.offline.messages import Ready
from podline.cluster.offline.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    Logprobs,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    WeightVersionSpan,
)

_POLL_SECONDS = 0.05
_AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_TOKENIZE_FIELDS = {
    "prompt",
    "messages",
    "add_special_tokens",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "chat_template_kwargs",
    "tools",
}


class Routes:
    def __init__(self, client: Client, ready: Ready) -> None:
        self._client, self._ready = client, ready
        self._token_texts: dict[int, str] = {}
        self._adapters: set[str] = set()
        self._loading = threading.Lock()

    async def complete(self, request_id: str, prompt: Prompt, fields: Fields) -> RequestOutput:
        body = fields | prompt.fields | {"prompt": prompt.content}
        return await self._generate("/v1/completions", request_id, body, prompt.text, fields.get("logprobs"))

    async def chat(self, request_id: str, messages: Any, fields: Fields) -> RequestOutput:
        body = fields | {"messages": messages, "return_prompt_text": True}
        if body.get("tools"):  # The template still sees them, and the calls stay in the text.
            body["tool_choice"] = "none"
        if (best := fields.get("logprobs")) is not None:
            body |= {"logprobs": True, "top_logprobs": best}
        return await self._generate("/v1/chat/completions", request_id, body, None, best)

    async def embed(self, request_id: str, prompt: Prompt, fields: Fields) -> EmbeddingRequestOutput:
        item, ids = await self._pool("/v1/embeddings", fields | prompt.fields | {"input": prompt.content})
        return EmbeddingRequestOutput(request_id, EmbeddingOutput(item["embedding"]), ids)

    async def classify(self, request_id: str, prompt: Prompt, fields: Fields) -> ClassificationRequestOutput:
        item, ids = await self._pool("/classify", fields | prompt.fields | {"input": prompt.content})
        return ClassificationRequestOutput(
            request_id, ClassificationOutput(item["probs"], item["label"]), ids
        )

    async def score(self, request_id: str, pair: tuple[Any, Any], fields: Fields) -> ScoringRequestOutput:
        item, ids = await self._pool("/v1/score", fields | {"data_1": pair[0], "data_2": pair[1]})
        return ScoringRequestOutput(request_id, ScoringOutput(item["score"]), ids)

    async def load_adapter(self, adapter: Any) -> str:
        """Returns the name by which a request chooses it. Scripts often give all their adapters one name."""
        if getattr(adapter, "is_3d_lora_weight", False):
            raise unsupported("is_3d_lora_weight", "lora_request")
        path = os.path.expanduser(adapter.lora_path)
        path = os.path.abspath(path) if os.path.isdir(path) else path
        name = f"{adapter.lora_name} {adapter.lora_int_id} at {path}"[-256:]
        # Not an asyncio lock, since each thread's call has a loop of its own. The load has a deadline.
        while not self._loading.acquire(blocking=False):
            await asyncio.sleep(_POLL_SECONDS)
        try:
            if adapter.load_inplace or name not in self._adapters:
                body = {"lora_name": name, "lora_path": path, "load_inplace": True}
                await self._ask("/v1/load_lora_adapter", body)
                self._adapters.add(name)
        finally:
            self._loading.release()
        return name

    async def _pool(self, path: str, body: Fields) -> tuple[Fields, list[int]]:
        """The one result, and the tokens that the model has read for it."""
        (item,) = (await self._ask(path, body | {"return_token_ids": True}))["data"]
        return item, item["prompt_token_ids"]

    async def _generate(
        self, path: str, request_id: str, body: Fields, text: str | None, best: int | None
    ) -> RequestOutput:
        detokenize, best = body.pop("detokenize", True), -1 if body.get("logprob_token_ids") else best
        result = read_generation(await self._ask_within_context(path, body | _AS_IDS), request_id, text, best)
        for output in result.outputs:
            if not detokenize:
                output.text = ""
                continue
            for table in output.logprobs or ():
                for token, entry in table.items():
                    entry.decoded_token = await self._text_of(token)
        return result

    async def _ask_within_context(self, path: str, body: Fields) -> Any:
        """vLLM's `LLM` stops at the context's end, where a route refuses a `max_tokens` that goes beyond."""
        if (wanted := body["max_tokens"]) is None:
            return await self._ask(path, body | {"max_tokens": max(await self._room_after(body), 1)})
        try:
            return await self._ask(path, body)
        except ValueError as refusal:
            try:
                fits_with_fewer = 0 < (room := await self._room_after(body)) < wanted
            except (ValueError, TypeError):
                fits_with_fewer = False
            if not fits_with_fewer:
                raise refusal from None
        return await self._ask(path, body | {"max_tokens": room})

    async def _room_after(self, body: Fields) -> int:
        length, most = len(await self._tokenize(body)), body.get("truncate_prompt_tokens") or -1
        return self._ready.max_model_len - (length if most < 0 else min(length, most))

    async def _tokenize(self, body: Fields) -> list[int]:
        if isinstance(ids := body.get("prompt"), list):
            return ids
        asked = {name: value for name, value in body.items() if name in _TOKENIZE_FIELDS}
        return (await self._ask("/tokenize", asked))["tokens"]

    async def _text_of(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = (await self._ask("/detokenize", {"tokens": [token]}))["prompt"]
        return self._token_texts[token]

    async def _ask(self, path: str, body: Fields) -> Any:
        answer = await self._client.post(path, encode(body))
        if answer.status != 200:
            is_callers_fault = answer.status < 500 and answer.status != 429
            raise (ValueError if is_callers_fault else RuntimeError)(answer.complaint)
        return msgspec.json.decode(answer.body) if answer.body.startswith(b"{") else None


def read_generation(answer: Fields, request_id: str, prompt: str | None, best: int | None) -> RequestOutput:
    """Of a completion or a chat, with tokens as ids. `best` is how many logprobs the caller asked for."""
    first = answer["choices"][0]
    about_prompt = answer if "message" in first else first
    tables = about_prompt.get("prompt_logprobs")
    return RequestOutput(
        request_id,
        answer.get("prompt_text") or prompt,
        about_prompt["prompt_token_ids"],
        tables and [table and {int(k): Logprob(**each) for k, each in table.items()} for table in tables],
        [_read_choice(choice, best) for choice in answer["choices"]],
        num_cached_tokens=(answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
    )


def _read_choice(choice: Fields, best: int | None) -> CompletionOutput:
    message, ids = choice.get("message", {}), choice["token_ids"]
    tables, total = None, None
    if best is not None:
        positions = zip(ids, _read_positions(choice["logprobs"]), strict=True)
        tables = [_ranked(token, found, best) for token, found in positions]
        total = sum(table[token].logprob for token, table in zip(ids, tables, strict=True))
    text = choice.get("text") or message.get("content") or ""
    reasons = choice["finish_reason"], choice.get("stop_reason")
    output = CompletionOutput(
        choice["index"], text, ids, total, tables, *reasons, reasoning=message.get("reasoning")
    )
    if experts := choice.get("routed_experts"):
        output.routed_experts = np.load(io.BytesIO(base64.b64decode(experts)))
    if spans := choice.get("weight_versions"):
        output.weight_versions = [WeightVersionSpan(**each) for each in spans]
    return output


def _read_positions(logprobs: Any) -> list[dict[int, float]]:
    if "content" in logprobs:
        return [
            {_id_of(each["token"]): each["logprob"] for each in (position, *position["top_logprobs"])}
            for position in logprobs["content"]
        ]
    return [{_id_of(token): value for token, value in top.items()} for top in logprobs["top_logprobs"]]


def _ranked(sampled: int, found: dict[int, float], best: int) -> Logprobs:
    """The sampled token first, and then the best ones in their order."""
    order = sorted(found, key=found.__getitem__, reverse=True)[: None if best < 0 else best]
    ranked = {token: Logprob(found[token], rank) for rank, token in enumerate(order, 1)}
    return {sampled: Logprob(found[sampled])} | ranked


def _id_of(token: str) -> int:
    return int(token.removeprefix("token_id:"))
