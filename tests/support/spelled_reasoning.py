"""A file for --reasoning-parser-plugin, since the tiny tokenizers have no tokens for vLLM's own parsers."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.identity_reasoning_parser import IdentityReasoningParser


class SpelledReasoning(IdentityReasoningParser):
    """Reasoning is optional, and its markers are spelled in several tokens."""

    reasoning_start_str, reasoning_end_str = "<think>", "</think>"

    def is_reasoning_end(self, input_ids):
        text = self.model_tokenizer.decode(list(input_ids))
        return text.rfind(self.reasoning_start_str) <= text.rfind(self.reasoning_end_str)

    def is_reasoning_end_streaming(self, input_ids, delta_ids):
        return self.is_reasoning_end(input_ids)


ReasoningParserManager.register_module("spelled", module=SpelledReasoning)
