"""vLLM's `LLM`, over a private server."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self
from urllib.parse import urlencode

from tqdm.auto import tqdm

from podline.cluster.offline.arguments import (
    Fields,
    one_for_each,
    pooling_fields,
    read_conversations,
    read_flags,
    read_pairs,
    read_prompts,
    sampling_fields,
    tokenization_fields,
)
from podline.cluster.offline.client import Client, HttpAnswer
from podline.cluster.offline.messages import Invocation
from podline.cluster.offline.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from podline.cluster.offline.params import SamplingParams
from podline.cluster.offline.process import ServerProcess
from podline.cluster.offline.routes import Routes
from podline.cluster.updating.update import Update, UpdateFailed, Weights

UseTqdm = bool | Callable[..., Any]

# The only client is the server's owner, and results have `num_cached_tokens`.
_FLAGS = {"trust_request_chat_template": True, "enable_prompt_tokens_details": True}


class LLM:
    """A model that runs until `close`, or until this process ends. The flags are those of `podline serve`."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        self._flags = _FLAGS | read_flags(flags | {"model": model})
        self._server = ServerProcess(Invocation(keys=self._flags), lambda text: tqdm.write(text, sys.stderr))
        self._client = Client(self._server)
        self._routes = Routes(self._client, self._server.ready)
        self._request_ids = itertools.count()
        self._owner = os.getpid()
        self._tokenizer: Any = None
        self._refuses = False

    def generate(
        self,
        prompts: Any,
        sampling_params: Any = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Any = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Fields | None = None,
        mm_processor_kwargs: Fields | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, which is text, token ids, or a dict with `prompt` or `prompt_token_ids`."""
        inputs = read_prompts(prompts)
        shared = _given(mm_processor_kwargs=mm_processor_kwargs) | tokenization_fields(tokenization_kwargs)
        fields = self._sampling(len(inputs), sampling_params, priority, shared)
        return self._run(self._routes.complete, inputs, fields, lora_request, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Any = None,
        use_tqdm: UseTqdm = True,
        lora_request: Any = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Fields] | None = None,
        chat_template_kwargs: Fields | None = None,
        tokenization_kwargs: Fields | None = None,
        mm_processor_kwargs: Fields | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        self._require_flag("chat_template_content_format", chat_template_content_format, "auto")
        inputs = read_conversations(messages)
        shared = tokenization_fields(tokenization_kwargs) | _given(
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools or None,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        fields = self._sampling(len(inputs), sampling_params, priority, shared)
        return self._run(self._routes.chat, inputs, fields, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Any,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: Any = None,
        lora_request: Any = None,
        tokenization_kwargs: Fields | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt."""
        inputs = read_prompts(prompts)
        fields = _pooling(len(inputs), pooling_params, tokenization_kwargs, "embed")
        return self._run(self._routes.embed, inputs, fields, lora_request, use_tqdm)

    def classify(
        self,
        prompts: Any,
        *,
        pooling_params: Any = None,
        use_tqdm: UseTqdm = True,
        lora_request: Any = None,
        tokenization_kwargs: Fields | None = None,
    ) -> list[ClassificationRequestOutput]:
        """For each prompt, the probability of each label."""
        inputs = read_prompts(prompts)
        fields = _pooling(len(inputs), pooling_params, tokenization_kwargs, "classify")
        return self._run(self._routes.classify, inputs, fields, lora_request, use_tqdm)

    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: Any = None,
        lora_request: Any = None,
        tokenization_kwargs: Fields | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
    ) -> list[ScoringRequestOutput]:
        """Scores one query with each document, or each of several queries with its own document."""
        self._require_flag("chat_template", chat_template, None)
        self._require_flag("chat_template_content_format", chat_template_content_format, "auto")
        inputs = read_pairs(data_1, data_2)
        fields = _pooling(len(inputs), pooling_params, tokenization_kwargs, "classify", "embed")
        return self._run(self._routes.score, inputs, fields, lora_request, use_tqdm)

    def update_weights(self, weights: Weights, **options: Any) -> int:
        """As `podline.cluster.training.update_weights`, without its address and key."""

        def post(path: str, body: Fields, seconds: float) -> Any:
            if (answer := self._post(path, body)).status != 200:
                raise UpdateFailed(answer.complaint, answer.status)
            return json.loads(answer.body)

        return Update(**options).make(weights, post)

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """With the mode `keep`, calls on other threads wait, and go on with the newest weights."""
        self._administer("/pause", mode=mode, clear_cache=clear_cache)
        self._refuses = mode != "keep"

    def resume_generation(self) -> None:
        self._administer("/resume")
        self._refuses = False

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Frees the devices' memory of pages and weights. At level 2 the hosts keep no copy of those."""
        self._administer("/sleep", level=level, mode=mode, reset_connector=reset_connector)
        self._refuses = mode != "keep"

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Says whether all is awake, which with the tag `weights` or `kv_cache` alone it may not be."""
        is_awake = self._administer("/wake_up", tags=tags or ())["status"] == "awake"
        self._refuses &= not is_awake
        return is_awake

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer, from the files that the server uses. Changing it changes no result."""
        if self._tokenizer is None:
            from transformers import AutoTokenizer  # Slow to import, and most scripts do without.

            trusts = bool(self._flags.get("trust_remote_code"))
            self._tokenizer = AutoTokenizer.from_pretrained(
                self._server.ready.tokenizer, trust_remote_code=trusts
            )
        return self._tokenizer

    def close(self) -> None:
        """Returns when the model's processes have ended. It can be called again."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._flags['model']!r})"

    def _require_open(self) -> None:
        if self._server.is_closed:
            raise RuntimeError("This LLM is closed.")
        if os.getpid() != self._owner:
            raise RuntimeError("An LLM can be used only by the process that made it, and not by a fork.")

    def _post(self, path: str, body: Fields) -> HttpAnswer:
        """Once only, since a change that gave no answer may have been made."""
        self._require_open()
        return self._client.run(self._client.post_once(path, json.dumps(body).encode()))

    def _administer(self, path: str, **options: Any) -> Fields:
        if (answer := self._post(f"{path}?{urlencode(options, doseq=True)}", {})).status != 200:
            raise (ValueError if answer.status == 400 else RuntimeError)(answer.complaint)
        return json.loads(answer.body)

    def _require_flag(self, name: str, value: Any, default: Any) -> None:
        if value not in (default, self._flags.get(name)):
            raise ValueError(f"{name} can't change with each call. Give it to LLM().")

    def _sampling(self, count: int, params: Any, priority: Any, shared: Fields) -> list[Fields]:
        """Without params, the routes take the model's own defaults, as vLLM does."""
        defaults = {"max_tokens": self._server.ready.default_max_tokens or SamplingParams.max_tokens}
        each = one_for_each(params, count, "sampling_params")
        distinct = {id(one): one for one in each}
        fields = {key: defaults if one is None else sampling_fields(one) for key, one in distinct.items()}
        return [
            fields[id(one)] | shared | _given(priority=rank)
            for one, rank in zip(each, one_for_each(priority, count, "priority"), strict=True)
        ]

    def _run(
        self,
        ask: Callable[[str, Any, Fields], Awaitable[Any]],
        inputs: Sequence[Any],
        fields: Sequence[Fields],
        lora_request: Any,
        use_tqdm: UseTqdm,
    ) -> list[Any]:
        self._require_open()
        if self._refuses:
            raise RuntimeError("This LLM is paused or asleep. Call resume_generation or wake_up first.")
        adapters = self._adapters(lora_request, len(inputs))
        ids = [str(next(self._request_ids)) for _ in inputs]
        results: list[Any] = [None] * len(inputs)
        names: dict[int, str] = {}

        async def answer(index: int) -> None:
            chosen = _given(model=names.get(id(adapter := adapters[index])))
            try:
                results[index] = result = await ask(ids[index], inputs[index], fields[index] | chosen)
            except (ValueError, TypeError) as error:
                kind = ValueError if isinstance(error, ValueError) else TypeError
                raise kind(f"Prompt {index}: {error}") from None
            if isinstance(result, RequestOutput):
                result.lora_request = adapter
                for output in result.outputs:
                    output.lora_request = adapter
            bar.update()

        async def answer_all() -> None:
            for adapter in filter(None, adapters):
                if id(adapter) not in names:
                    is_loaded = isinstance(adapter, str)  # by `update_weights`
                    names[id(adapter)] = adapter if is_loaded else await self._routes.load_adapter(adapter)
            await self._client.for_each(range(len(inputs)), answer)

        with contextlib.closing(_progress_bar(use_tqdm, len(inputs))) as bar:
            self._client.run(answer_all())
        return results

    def _adapters(self, lora_request: Any, count: int) -> Sequence[Any]:
        adapters = one_for_each(lora_request, count, "lora_request")
        for adapter in adapters:
            if not isinstance(adapter, str | None) and not hasattr(adapter, "lora_path"):
                raise TypeError(f"lora_request must be a LoRARequest, and not {type(adapter).__name__}.")
        return adapters


def _pooling(count: int, params: Any, tokenization: Fields | None, *tasks: str) -> list[Fields]:
    shared = tokenization_fields(tokenization, "prompt_name")
    return [pooling_fields(each, *tasks) | shared for each in one_for_each(params, count, "pooling_params")]


def _given(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _progress_bar(use_tqdm: UseTqdm, total: int) -> Any:
    options = {"total": total, "desc": "Processed prompts", "dynamic_ncols": True}
    return use_tqdm(**options) if callable(use_tqdm) else tqdm(**options, disable=not use_tqdm)
