"""Which token a budget forces, against vLLM's own sampler, and where that one misreads a sequence."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

from podline.workers.engine.thinking import MarkerReader, Thinking
from podline.workers.protocol.work import Marker, ThinkingBudget
from support.front_end import byte_tokenizer

# The last two are what a trained tokenizer makes of a marker's end and its neighbours.
TOKENIZER = get_cached_tokenizer(byte_tokenizer(["<think>", "</think>", "<tool_call>", ".[", "]\n"]))
READER = MarkerReader(TOKENIZER)


def spell(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def budget_of(tokens, start, end, phrase="", other_ends=""):
    markers = (Marker(text, tuple(spell(text))) for text in (start, end))
    return ThinkingBudget(tokens, *markers, tuple(spell(phrase + end)), tuple(spell(other_ends)))


def forced_by_vllm(budget, sequence):
    arrays = {"total_len": [len(sequence)], "all_token_ids": np.array([sequence])}
    markers = SimpleNamespace(
        reasoning_start_token_ids=budget.start.tokens,
        reasoning_end_token_ids=budget.ending,
        natural_reasoning_end_token_ids=budget.end.tokens,
    )
    theirs = CPUThinkingBudgetState(SimpleNamespace(max_num_reqs=1, device="cpu", **arrays), markers)
    theirs.add_request(0, SamplingParams(thinking_token_budget=budget.tokens))
    logits, row = torch.zeros(1, len(TOKENIZER)), np.zeros(1, int)
    rows = dict.fromkeys(("idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos", "input_ids"), row)
    theirs.apply(logits, SimpleNamespace(**rows))
    return int(logits.argmax()) if logits.any() else None


@pytest.mark.parametrize(
    "markers", [("<think>", "</think>"), ("<think>", "</think>", "aab"), ("ab", "cac"), ("ab", "cc", "ca")]
)
def test_it_forces_what_vllm_does_with_any_drafts_and_from_any_point(markers):
    dice, words, forcings = random.Random(0), spell("aaabbcc<think></think>"), 0
    for _ in range(40):
        budget, sequence = budget_of(dice.randrange(6), *markers), dice.choices(words, k=dice.randint(1, 9))
        prompt, promised = list(sequence), 0
        thinking = Thinking(budget, READER, list(prompt))
        for _ in range(8):
            drafts, promised = dice.choices(words, k=dice.randrange(4)), max(promised, thinking.deadline)
            expected = [forced_by_vllm(budget, sequence + drafts[:count]) for count in range(len(drafts) + 1)]
            assert thinking.forced([*drafts, -1]) == expected
            assert all(token is None for token in expected[: max(promised - len(sequence), 0)])
            moved = Thinking(budget, READER, list(prompt))
            moved.accept(sequence[len(prompt) :])
            assert moved.forced(drafts) == expected
            forcings += expected[0] is not None
            thinking.accept(made := drafts if expected[0] is None else expected[:1])
            sequence += made
    assert forcings > 10


@pytest.mark.parametrize(
    ("markers", "prompt", "output", "forced"),
    [
        (("<think>", "</think>"), "<think>12", "3", "</think>"),
        (("<think>", "</think>"), "Use <think> tags.</turn>", "123", None),
        (("<think>", "</think>"), "<think>", "1</turn>3", "</think>"),  # With ignore_eos it thinks on.
        (("<think>", "</think>", "", "<tool_call>"), "<think>", "1<tool_call>234", None),
        (("[on]", "[off]"), "[on]", "1.[off]\n234", None),
        (("[on]", "[off]"), "", ".[on]\n1]", None),
        (("[on]", "[off]"), "", ".[on]\n1]3", "["),
    ],
)
def test_only_reasoning_is_cut_short(markers, prompt, output, forced):
    thinking = Thinking(budget_of(3, *markers), READER, spell(prompt))
    thinking.accept(spell(output))
    assert thinking.forced([]) == (spell(forced) if forced else [None])


def test_a_token_that_the_tokenizer_lacks_counts_like_any_other():
    thinking = Thinking(budget_of(2, "[on]", "[off]"), READER, spell("[on]"))
    assert thinking.forced([len(TOKENIZER), *spell("]")]) == [None, None, *spell("[")]
