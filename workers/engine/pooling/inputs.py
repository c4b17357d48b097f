"""Forms a request's texts, pairs and conversations into what the model was trained on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.chat_utils import ChatTemplateConfig
from vllm.renderers.hf import (
    resolve_chat_template,
    resolve_chat_template_content_format,
    resolve_chat_template_kwargs,
    safe_apply_chat_template,
)

from podline.runner.errors import SetupError
from podline.runner.pooling.config import InputForm
from podline.workers.engine.pooling.cutting import Token
from podline.workers.engine.pooling.tokenizing import Tokenization, Tokenizer

Message = dict[str, Any]
_TASKS = {"query": "query", "document": "document", "passage": "document", "corpus": "document"}
_NOT_FOR_TEMPLATES = ("chat_template", "tokenize", "tools")


@dataclass(frozen=True)
class Choices:
    """What a request says about one of its inputs."""

    prompt_name: str | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    add_special_tokens: bool | None
    template_options: Mapping[str, Any]
    spares_query: bool = False  # when a pair is cut


class Formed(NamedTuple):
    tokens: list[Token]
    unpooled: int = 0


class InputFormer:
    """--chat-template replaces a saved template, and a reranker that has none takes it too."""

    def __init__(self, renderer: BaseRenderer, form: InputForm, flags: ChatTemplateConfig) -> None:
        self._renderer, self._form = renderer, form
        self._tokenizer = Tokenizer(renderer, form)
        self._prompts, self._lengths = dict(form.prompts), dict(form.lengths)
        defaults = flags.default_chat_template_kwargs or {}
        self.template_options: dict[str, Any] = json.loads(form.template_options) | defaults
        saved_name = self.template_options.pop("chat_template", None)
        self.template: str | None = None
        self._is_structured = form.messages == "structured"
        if not (form.messages or flags.chat_template):
            return
        tokenizer, config = renderer.get_tokenizer(), renderer.model_config
        wanted, content_format = flags.chat_template or saved_name, flags.chat_template_content_format
        self.template = resolve_chat_template(tokenizer, wanted, None, model_config=config)
        if self.template is None or self.template == saved_name:
            raise SetupError("The model was saved with a chat template that it lacks. Use --chat-template.")
        if flags.chat_template or form.messages == "auto" or content_format != "auto":
            found = resolve_chat_template_content_format(
                self.template, None, content_format, tokenizer, model_config=config
            )
            # vLLM knows only the templates that loop over a message's parts.
            self._is_structured = found == "openai" or (
                content_format == "auto" and "content[0]" in self.template
            )

    def require_both_texts(self) -> None:
        """A template for chats may drop the roles of a pair, and every document would then score the same."""
        choices = Choices(None, None, None, None, {})
        try:
            rendered = {self._render(pair, choices) for pair in ("ab", "cb", "ac")} if self.template else None
        except VLLMValidationError:  # It may need a request's options. If not, each request is told.
            return
        if rendered and len(rendered) < 3:
            raise SetupError("The chat template must show the messages with the roles query and document.")

    def text(self, text: str, choices: Choices) -> Formed:
        how = self._tokenization(choices)
        if self._form.messages:
            return Formed(self._tokenizer.tokens([text], lambda own: [self._render(own, choices)], how))
        self._refuse_template_options(choices)
        prompt = self._prompt(choices)
        tokens = self._tokenizer.tokens([prompt + text], list, how)
        return Formed(tokens, self._unpooled(prompt, how))

    def pair(self, query: str, document: str, choices: Choices) -> Formed:
        how = self._tokenization(choices)
        if self.template or choices.spares_query:  # sentence-transformers cuts a template's last text.
            how = replace(how, strategy="only_second")
        if self.template:
            return Formed(
                self._tokenizer.tokens([query, document], lambda own: [self._render(own, choices)], how)
            )
        self._refuse_template_options(choices)
        prompt = self._prompt(choices)
        compose = (lambda own: ["".join(own)]) if self._form.joins_pairs else list
        return Formed(
            self._tokenizer.tokens([prompt + query, document], compose, how), self._unpooled(prompt, how)
        )

    def conversation(self, messages: Sequence[Message], chat: ChatParams, choices: Choices) -> Formed:
        """All from its first message to its last counts as one text, but for what the system says."""
        how = self._tokenization(choices)

        def render(own: Sequence[Message]) -> str:
            prompt = self._renderer.render_messages(self.with_prompt(own, choices), chat)[1]
            return prompt["prompt"]

        whole = self._tokenizer.abridged(render(messages), how)

        def compose(texts: Sequence[str]) -> list[str]:
            if texts[0] == whole:
                return [whole]
            filled = [each if each["role"] == "system" else each | {"content": texts[0]} for each in messages]
            return [render(filled)]

        return Formed(self._tokenizer.tokens([whole], compose, how))

    def drop_padding(self, ids: list[int]) -> list[int]:
        """A decoder's padding token is often the one that ends its inputs, and then goes unread."""
        end = len(ids)
        while end > 1 and ids[end - 1] == self._form.padding_token:
            end -= 1
        return ids[:end]

    def with_prompt(self, messages: Sequence[Message], choices: Choices) -> list[Message]:
        prompt = self._prompt(choices)
        return [self._message("system", prompt), *messages] if prompt else list(messages)

    def _prompt(self, choices: Choices) -> str:
        if (name := choices.prompt_name or self._form.default_prompt_name) is None:
            return ""
        if name not in self._prompts:
            raise VLLMValidationError(
                f"The model has no prompt {name[:100]!r}. It has: {', '.join(self._prompts)}.",
                parameter="prompt_name",
            )
        return self._prompts[name]

    def _unpooled(self, prompt: str, how: Tokenization) -> int:
        if self._form.pools_prompt or not prompt:
            return 0
        return self._tokenizer.length_of_prompt(prompt, how.adds_special_tokens)

    def _tokenization(self, choices: Choices) -> Tokenization:
        asked, longest = choices.truncate_prompt_tokens, self._renderer.model_config.max_model_len
        saved = self._lengths.get("text") or self._lengths.get(_TASKS.get(choices.prompt_name or "", ""))
        most = min(saved or longest, longest) if asked is None or asked < 0 else asked
        adds = choices.add_special_tokens
        return Tokenization(
            most,
            cuts=asked is not None or saved is not None,
            side=choices.truncation_side or self._tokenizer.side,
            strategy=self._form.truncation,
            adds_special_tokens=self._tokenizer.adds_special_tokens if adds is None else adds,
        )

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self._is_structured else text}

    def _render(self, texts: Sequence[str], choices: Choices) -> str:
        """An instruction for which the template has no variable takes the place of the prompt."""
        tokenizer, given = self._renderer.get_tokenizer(), dict(choices.template_options)
        for key in filter(given.__contains__, _NOT_FOR_TEMPLATES):
            raise VLLMValidationError(
                f"chat_template_kwargs can't set {key}.", parameter="chat_template_kwargs"
            )
        instruction = given.get("instruction")
        if instruction and "instruction" in resolve_chat_template_kwargs(tokenizer, self.template, given):
            instruction = None
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        messages = list(map(self._message, roles, texts))
        task = _TASKS.get(choices.prompt_name or "") if len(texts) == 1 else None
        rendered: str = safe_apply_chat_template(
            self._renderer.model_config,
            tokenizer,
            [self._message("system", instruction), *messages]
            if instruction
            else self.with_prompt(messages, choices),
            chat_template=self.template,
            tokenize=False,
            **({"task": task} if task else {}) | self.template_options | given,
        )
        if instruction and str(instruction).strip() not in rendered:
            raise VLLMValidationError(
                "This model's chat template takes no instruction.", parameter="instruction"
            )
        return rendered

    def _refuse_template_options(self, choices: Choices) -> None:
        if choices.template_options:
            name = "instruction" if "instruction" in choices.template_options else "chat_template_kwargs"
            raise VLLMValidationError(
                f"{name!r} needs a chat template, and these texts go through none.", parameter=name
            )
