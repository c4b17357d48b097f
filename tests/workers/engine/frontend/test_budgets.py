"""Thinking budgets, from each route and with each parser to the masks that a replica makes of them."""

import contextlib
import copy
import functools
import queue

import numpy as np
import pytest
from tokenizers import models
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config

from podline.cluster import grpc_api
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.generate_pb2 import GenerateRequest
from podline.runner.errors import SetupError
from podline.workers.engine.config import vllm_settings
from podline.workers.engine.frontend.budgets import Budgets
from podline.workers.engine.grammars import VllmGrammars, pack_grammar
from podline.workers.protocol.replica_messages import Submit
from podline.workers.protocol.work import Work
from podline.workers.scheduler.request import Request
from support.front_end import CONTEXT, MARKERS, byte_tokenizer, front_end_of
from support.models import configure, save_tiny_model

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
THINK = "<think>", "</think>"
# Each parser's start and end marker.
WORKING = dict.fromkeys(
    """beam deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm45 glm47 granite_thinking_parser hf
    holo2 hy_v3 hy_v4 kimi_k2 ling3 mimo minicpmv minimax_m2 nemotron_v3 olmo3 poolside_v1 qwen3 step3 step3p5
    step5 zaya""".split(),  # noqa: SIM905
    THINK,
) | {
    "cohere_command3": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "cohere_command4": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "gemma4": ("<|channel>", "<channel|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|>"),
    "k2_horizon": ("<ifm|think>", "</ifm|think>"),
    "kimi_k3": ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    "minimax_m3": ("<mm:think>", "</mm:think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "plamo3": ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    "ripple": ("<think>\n", "</think>\n"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
}
REFUSED = ["granite", "hunyuan_a13b", "minimax_m2_append_think", "muse", "muse_glimmer", "musespark"]
REFUSED += ["openai_gptoss"]
IN_PIECES = {"kimi_k3", "olmo3", "ripple"}  # Their markers are no single tokens.
OTHER_TOKENS = ["<|open|>", "<|close|>", "<|sep|>", "<assistant>", "[TOOL_CALLS]", "<|content_text|>"]
OTHER_TOKENS += ["<ifm|think_faster>", "</ifm|think_faster>"]
RESPONSE_TEMPLATE = {
    "start_anchor": "<turn>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "content": {"close": "</turn>"},
    },
}
THINKING_ON = {"enable_thinking": True, "reasoning_effort": "high", "thinking_mode": "enabled"}
AN_ANSWER = {"structured_outputs": {"regex": "ab"}}


def save(folder, tokenizer):
    save_tiny_model(folder, max_position_embeddings=CONTEXT, bos_token_id=256, eos_token_id=257)
    tokenizer.save_pretrained(folder)
    return configure(folder, "tokenizer_config.json", response_template=RESPONSE_TEMPLATE)


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    """OLMo's tokenizer has no token for a marker. The other one has those of all parsers."""
    markers = {marker for name in WORKING.keys() - IN_PIECES for marker in WORKING[name]}
    usual = save(
        tmp_path_factory.mktemp("usual"), byte_tokenizer(sorted({*MARKERS, *markers, *OTHER_TOKENS}))
    )
    olmos = byte_tokenizer([])
    merges = [("<", "/"), ("Ġ", "</"), ("t", "h"), ("th", "i"), ("thi", "n"), ("thin", "k")]
    pieces = {"".join(pair): token for token, pair in enumerate(merges, len(olmos))}
    olmos.backend_tokenizer.model = models.BPE(olmos.get_vocab() | pieces, merges)
    olmos = save(tmp_path_factory.mktemp("olmo"), olmos)
    return lambda parser: olmos if parser == "olmo3" else usual


@functools.cache
def settings_of(model):
    drafter = {"method": "ngram", "num_speculative_tokens": 3}
    spec = Pools.of(parse_config({"model": str(model), "speculative_config": drafter})).generating
    return spec, vllm_settings(spec).config


class Replica:
    """A real replica's masks, for a model that says x wherever it may."""

    def __init__(self, model, parser):
        self._spec, config = settings_of(model)
        self.config = copy.copy(config)
        self.config.structured_outputs_config = copy.copy(config.structured_outputs_config)
        self.config.structured_outputs_config.reasoning_parser = parser
        self.tokenizer = cached_tokenizer_from_config(config.model_config)

    def spell(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer(self, work, earlier=(), drafts=()):
        """`drafts` is a guess at the whole answer. A dead end is None."""
        reports, output = queue.SimpleQueue(), list(earlier)
        request = Request(self._spec, 0, Submit("id", work, 0, tuple(earlier)))
        with contextlib.closing(VllmGrammars(self.config, reports.put)) as grammars:
            grammars.compile(request)
            assert reports.get(timeout=60).error is None
            while len(output) < work.max_tokens and self.tokenizer.eos_token_id not in output:
                guesses, made = list(drafts[len(output) :][:3]), []
                for mask, guess in zip(grammars.masks({request: guesses})[0], [*guesses, None], strict=False):
                    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()
                    if not allowed:
                        return None
                    made.append(next(each for each in self.spell("x") + allowed if each in allowed))
                    if made[-1] != guess or guess == self.tokenizer.eos_token_id:
                        break
                assert grammars.accept(request, made)
                output += made
        return output[: work.max_tokens]


def test_every_parser_is_listed():
    """Other tests bring one more, as a plugin."""
    assert sorted([*WORKING, *REFUSED]) == sorted({*ReasoningParserManager.list_registered()} - {"spelled"})


@pytest.mark.parametrize("parser", WORKING)
def test_the_end_is_forced_and_then_the_grammar_begins(front_end, model_for, parser):
    replica, (start, end) = Replica(model_for(parser), parser), WORKING[parser]
    (theirs,) = front_end.post(COMPLETIONS, {"prompt": "a"} | AN_ANSWER).requests
    theirs.reasoning_parser_kwargs = options = {"chat_template_kwargs": THINKING_ON}
    has_grammar = parser != "ripple"  # There a grammar holds from the first token, and allows no reasoning.
    work = Work(
        np.array(replica.spell(f"<turn>assistant\n{start}y"), np.int32),
        40,
        grammar=pack_grammar(theirs) if has_grammar else None,
        thinking=Budgets(replica.config, replica.tokenizer, None).of(4, options),
    )
    thought = replica.spell(f"xxx{end}")
    answer = replica.spell("ab</turn>")
    expected = thought + answer
    if parser == "inkling":  # As after a natural end, its grammar waits for the model to open a text.
        assert replica.answer(work, earlier=thought + replica.spell("<|content_text|>"))[-3:] == answer
    if parser in ("inkling", "ripple"):
        expected = (thought + replica.spell(40 * "x"))[:40]
    assert replica.answer(work) == expected
    assert replica.answer(work, drafts=expected) == expected
    assert replica.answer(work, drafts=replica.spell(40 * "x")) == expected
    assert replica.answer(work, earlier=expected[:4]) == expected


@pytest.mark.parametrize("parser", REFUSED)
def test_a_parser_without_markers_is_named(model_for, parser):
    replica = Replica(model_for(parser), parser)
    with pytest.raises(VLLMValidationError, match=f"marker that ends the reasoning.*'{parser}' names none"):
        Budgets(replica.config, replica.tokenizer, None).of(4, {"chat_template_kwargs": THINKING_ON})


@pytest.mark.slow
# Cohere's need a package that is not installed.
@pytest.mark.parametrize("parser", [name for name in (*WORKING, *REFUSED) if "cohere" not in name])
def test_a_chat_with_each_parser(model_for, parser):
    with front_end_of(model_for(parser), reasoning_parser=parser) as front_end:
        answer = front_end.post(CHAT, {"messages": HELLO, "thinking_token_budget": 4})
    if parser in REFUSED:
        assert answer.status == 400 and parser in answer.text
    else:
        assert answer.status == 200, answer.text
        assert (answer.works[0].thinking.start.text, answer.works[0].thinking.end.text) == WORKING[parser]


@pytest.mark.parametrize(
    ("parser", "variables", "end"),
    [
        ("k2_horizon", {"reasoning_effort": "high"}, "</ifm|think>"),
        ("k2_horizon", {"reasoning_effort": "low"}, "</ifm|think_faster>"),
        ("glm45", {"enable_thinking": False}, "</think>"),
    ],
)
def test_the_markers_are_those_of_the_requests_own_parser(model_for, parser, variables, end):
    replica = Replica(model_for(parser), parser)
    budget = Budgets(replica.config, replica.tokenizer, None).of(4, {"chat_template_kwargs": variables})
    assert list(budget.ending) == replica.spell(end)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 2, "thinking_token_budget": 1024}),
        (
            COMPLETIONS,
            grpc_api._completion_request(
                GenerateRequest(text="a", sampling={"thinking_token_budget": 1024}), stream=False
            ),
        ),
        (CHAT, {"messages": HELLO, "thinking_token_budget": 1024} | AN_ANSWER),
        (f"{CHAT}/batch", {"messages": [HELLO, HELLO], "thinking_token_budget": 1024}),
        ("/v1/responses", {"input": "a", "thinking_token_budget": 1024}),
        (
            MESSAGES,
            {"messages": HELLO, "max_tokens": 1026, "thinking": {"type": "enabled", "budget_tokens": 1024}},
        ),
    ],
)
def test_every_way_in_passes_a_budget_on_or_names_the_flag_that_it_needs(front_end, parserless, path, body):
    answer = front_end.post(path, body)
    assert answer.status == 200, answer.text
    assert {work.thinking.tokens for work in answer.works} == {1024}
    assert answer.works[0].thinking.other_ends == (front_end.tokenizer.get_vocab()["<tool_call>"],)
    answer = parserless.post(path, body)
    assert answer.status == 400 and "--reasoning-parser" in answer.text and not answer.works


@pytest.fixture(scope="module")
def parserless(model_for):
    with front_end_of(model_for(None)) as front_end:
        yield front_end


def test_no_limit_needs_no_parser(parserless):
    thinking = {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    for path, body in [
        (CHAT, {"messages": HELLO, "thinking_token_budget": -1}),
        (MESSAGES, thinking | {"max_tokens": 1025}),
        (f"{MESSAGES}/count_tokens", thinking),
    ]:
        answer = parserless.post(path, body)
        assert answer.status == 200 and not any(work.has_masks for work in answer.works)


@pytest.mark.parametrize(
    ("budget", "status"), [(-2, 400), (1.5, 400), (True, 400), ("9", 400), (10**30, 200)]
)
def test_odd_budgets(front_end, budget, status):
    assert front_end.post(CHAT, {"messages": HELLO, "thinking_token_budget": budget}).status == status


def test_a_grammar_that_holds_in_the_reasoning_is_never_broken(front_end, model_for):
    """Without a parser it holds from the first token."""
    body = {"prompt": "<think>", "thinking_token_budget": 1} | AN_ANSWER
    (work,) = front_end.post(COMPLETIONS, body).works
    assert work.constraints == "'structured_outputs' and 'thinking_token_budget'"
    assert Replica(model_for(None), "").answer(work) is None


def test_the_flag_gives_a_phrase_before_the_end_and_markers_to_a_parser_without_any(model_for):
    for parser, given, says in [
        ("qwen3", {"reasoning_end_str": " Enough.</think>"}, "x Enough.</think>x"),
        ("granite", {"reasoning_start_str": "<think>", "reasoning_end_str": "Here:"}, "xHere:xx"),
    ]:
        replica = Replica(model_for(parser), parser)
        with front_end_of(model_for(parser), reasoning_parser=parser, reasoning_config=given) as front_end:
            body = {"prompt": "<think>", "thinking_token_budget": 1, "max_tokens": len(replica.spell(says))}
            (work,) = front_end.post(COMPLETIONS, body).works
        assert replica.answer(work) == replica.spell(says)


@pytest.mark.parametrize(
    ("parser", "given", "named"),
    [
        ("qwen3", {"reasoning_end_str": "Enough."}, "ends with the parser's '</think>'"),
        ("granite", {"reasoning_end_str": "Here:"}, "marker that begins"),
        ("", {"reasoning_start_str": "<think>"}, "both markers"),
    ],
)
def test_markers_that_could_end_no_reasoning_end_start_up(model_for, parser, given, named):
    replica = Replica(model_for(parser), parser)
    with pytest.raises(SetupError, match=named):
        Budgets(replica.config, replica.tokenizer, given)
