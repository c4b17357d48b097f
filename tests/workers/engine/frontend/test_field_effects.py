"""Every field that is classed as honoured changes what the engine is sent, or what the client gets back."""

import copy
import dataclasses
import re

import pytest
from msgspec.structs import replace

from podline.workers.engine.frontend.fields import ROUTES
from podline.workers.engine.frontend.fields.rules import HONOURED, Feature, Object, Requires, Variants
from podline.workers.engine.frontend.screening import MODEL_ROUTES
from support.front_end import scripted_front_end

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS, TOKENS = "/v1/completions", "/inference/v1/generate"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells.", "parameters": SCHEMA, "strict": True}
DEFERRED = FUNCTION | {"defer_loading": True}
HELLO = [{"role": "user", "content": "Hello there, how are you today?"}]
SAYS = "Hm.</think>Hi"


def text(kind, words="Words."):
    return [{"type": kind, "text": words}]


def chat_call(**more):
    return {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}} | more


CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
DEFERRED_TOOLS = [{"function": DEFERRED}, {"function": {"name": "b"}, "defer_loading": True}]
CHAT_MESSAGES = [
    {"role": "developer", "content": text("text"), "tools": DEFERRED_TOOLS},
    {"role": "system", "content": "Be brief.", "name": "a", "task": "b"},
    {"role": "assistant", "name": "a", "task": "b", "reasoning": "Hm.", "tool_calls": [chat_call()]},
    {"role": "assistant", "refusal": "No.", "reasoning_content": "Hm."},
    {"role": "tool", "content": [{"type": "tool_reference", "name": "weather"}], "tool_call_id": "c"},
    {
        "role": "assistant",
        "content": [{"type": "refusal", "refusal": "No."}, {"type": "thinking", "thinking": "Hm."}],
    },
    *HELLO,
]
RESPONSES_TOOLS = [
    {"type": "function"} | DEFERRED,
    {"type": "custom", "name": "patch", "description": "Edits.", "defer_loading": True},
    {
        "type": "namespace",
        "name": "files",
        "description": "Files.",
        "tools": [{"type": "function"} | FUNCTION],
    },
    {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": SCHEMA},
]
ITEMS = [
    {"role": "user", "content": text("input_text")},
    {"type": "reasoning", "summary": text("summary_text")},
    {
        "type": "function_call",
        "call_id": "a",
        "name": "weather",
        "namespace": "files",
        "arguments": '{"a": 1}',
    },
    {"type": "function_call_output", "call_id": "a", "output": text("input_text")},
    {"type": "reasoning", "content": text("reasoning_text")},
    {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "Diff."},
    {"type": "tool_search_call", "call_id": "c", "arguments": {"a": 1}},
    {
        "type": "tool_search_output",
        "call_id": "c",
        "tools": [{"type": "function"} | FUNCTION | {"name": "found"}],
    },
    {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "function"} | FUNCTION | {"name": "more"}],
    },
]
CLAUDES_TOOL = {"name": "weather", "description": "Tells.", "input_schema": SCHEMA, "strict": True}
EXAMPLE = {"defer_loading": True, "input_examples": [{"city": "Oslo"}]}
TURNS = [
    {"role": "system", "content": text("text"), "clear_at": "next_user_message"},
    {"role": "user", "content": text("text")},
    {
        "role": "system",
        "content": [
            {
                "type": "tool_addition",
                "tool": {"type": "tool_definition", "definition": CLAUDES_TOOL | EXAMPLE | {"name": "more"}},
            }
        ],
    },
    {
        "role": "system",
        "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "tool_use", "id": "c", "name": "weather", "input": {"a": 1}},
        ],
    },
    {
        "role": "user",
        "content": [
            {
                "type": "tool_result",
                "tool_use_id": "c",
                "is_error": True,
                "content": [
                    {"type": "tool_reference", "tool_name": "a"},
                    {"type": "tool_reference", "name": "b"},
                ],
            }
        ],
    },
]
STRUCTURES = [{"begin": "<a>", "schema": SCHEMA, "end": "</a>"}]

# Each is a set of options, for every route that has them all. Taking out any one of its parts must show.
OPTIONS = [
    {"temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 1, "priority": 1, "cache_salt": "a"},
    {"temperature": 0.5, "top_k": 3, "top_p": 0.5, "cache_salt": "a"},
    {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 2, "logit_bias": {"1": 1}},
    {"stop": ["a"], "include_stop_str_in_output": True, "request_id": "mine"},
    {"stop_token_ids": [1], "ignore_eos": True, "spaces_between_special_tokens": False},
    {"skip_special_tokens": False},
    {"allowed_token_ids": [1], "bad_words": ["a"], "prompt_logprobs": 1, "return_weight_versions": True},
    {"repetition_detection": {"max_pattern_size": 3, "min_pattern_size": 2, "min_count": 2}},
    {
        "stream": True,
        "stream_interval": 2,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    },
    *(
        {name: 5}
        for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "top_logprobs")
    ),
    *(
        {name: True}
        for name in (
            "stream",
            "return_token_ids",
            "return_prompt_text",
            "return_token_strs",
            "enable_response_messages",
        )
    ),
    *({name: False} for name in ("add_generation_prompt", "include_reasoning")),
    {"logprobs": True, "top_logprobs": 2},
    {"logprobs": 1, "return_tokens_as_token_ids": True},
    {"logprobs": True, "logprob_token_ids": [5]},
    {"logprobs": 1, "logprob_token_ids": [5]},
    {"echo": True},
    {"prompt": "Hi", "add_special_tokens": False},
    {"n": 2},
    {"use_beam_search": True, "length_penalty": -1, "n": 2, "max_tokens": 3},
    {"model": "absent"},
    {"tokens": [70]},
    {"add_special_tokens": True},
    {"truncate_prompt_tokens": 24, "truncation_side": "right"},
    {"add_generation_prompt": False, "continue_final_message": True},
    {"add_generation_prompt": False, "echo": True},
    {"documents": [{"text": "A fact."}]},
    {"reasoning_effort": "low"},
    {
        "chat_template_kwargs": {
            "enable_thinking": False,
            "thinking": True,
            "reasoning_effort": "low",
            "mood": "a",
        }
    },
    *(
        {"structured_outputs": {name: value}}
        for name, value in {
            "choice": ["a"],
            "grammar": 'root ::= "a"',
            "json": SCHEMA,
            "json_object": True,
            "regex": "a",
            "structural_tag": '{"type": "structural_tag", "format": {"type": "any_text"}}',
        }.items()
    ),
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"response_format": {"type": "structural_tag", "format": {"type": "any_text"}}},
    {"response_format": {"type": "structural_tag", "structures": STRUCTURES, "triggers": ["<a"]}},
    {"stop_sequences": ["a"]},
    {
        "instructions": "Be brief.",
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
    },
    {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}, "truncation": "auto"},
    {
        "system": text("text"),
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    },
    {"thinking": {"type": "disabled"}},
    {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000},
    {"thinking_token_budget": 0},
]
ALLOWED = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
CHATS = [
    {"messages": CHAT_MESSAGES},
    {"tools": DEFERRED_TOOLS},
    {"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "weather"}}},
    {"tools": CHAT_TOOLS, "parallel_tool_calls": False},
    {"tools": CHAT_TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED}},
]
CLAUDES = [
    {"messages": TURNS, "tools": [CLAUDES_TOOL]},
    {"tools": [CLAUDES_TOOL | EXAMPLE]},
    {"tools": [CLAUDES_TOOL], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
    {
        "tools": [CLAUDES_TOOL],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    },
]
OWN_OPTIONS = {
    CHAT: CHATS,
    "/tokenize": CHATS,
    f"{CHAT}/batch": [{"messages": [CHAT_MESSAGES]}],
    MESSAGES: CLAUDES,
    f"{MESSAGES}/count_tokens": CLAUDES,
    RESPONSES: [
        {"input": ITEMS},
        {"input": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *HELLO]},
        {"input": [*HELLO, {"role": "assistant", "content": text("output_text"), "status": "incomplete"}]},
        {"tools": RESPONSES_TOOLS, "parallel_tool_calls": False},
        {"tools": RESPONSES_TOOLS[:1], "tool_choice": {"type": "function", "name": "weather"}},
        {
            "tools": RESPONSES_TOOLS[:1],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "weather"}],
            },
        },
    ],
}
SAMPLING = ROUTES[TOKENS].body.fields["sampling_params"].fields.keys()
OWN_OPTIONS[TOKENS] = [
    *({"sampling_params": {name: each[name] for name in each.keys() & SAMPLING}} for each in OPTIONS),
    {"token_ids": [71, 72], "cache_salt": "a", "priority": 1, "request_id": "mine", "output_mode": "text"},
    {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"stream": True, "sampling_params": {"stream_interval": 2}},
    {"sampling_params": {"detokenize": False}},
]
TOO_LONG = [{"role": "user", "content": "word " * 2000}, {"role": "assistant", "content": "Hm."}, *HELLO]
OWN_OPTIONS[f"{RESPONSES}/input_tokens"] = [
    *OWN_OPTIONS[RESPONSES],
    {"instructions": "Be brief.", "reasoning": {"effort": "low"}},
    {
        "tools": [{"type": "function", "name": name} for name in "ab"],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "a"}],
        },
    },
    {"input": TOO_LONG, "truncation": "auto"},
]
TWO = ["A first text.", "A second, which is longer."]
POOLING = [
    {"model": "absent"},
    {
        "add_special_tokens": False,
        "cache_salt": "a",
        "priority": 1,
        "request_id": "mine",
        "use_activation": False,
    },
    {"truncate_prompt_tokens": 4},
    *({"truncate_prompt_tokens": 4, "truncation_side": side} for side in ("left", "right")),
    {"dimensions": 8},
    {"return_token_ids": True},
    {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"},
    {"input": CHAT_MESSAGES, "add_generation_prompt": True, "chat_template_kwargs": {"mood": "a"}},
    {"input": None, "messages": CHAT_MESSAGES, "add_generation_prompt": True},
    {"input": None, "messages": CHAT_MESSAGES, "continue_final_message": True},
    {"max_tokens_per_doc": 3, "max_tokens_per_query": 3},
    {"top_n": 1, "return_documents": False},
]
PLAIN = {
    **{path: {"input": TWO} for path in ("/v1/embeddings", "/classify", "/pooling")},
    "/v1/rerank": {"query": "Which text?", "documents": TWO},
    "/v1/score": {"queries": "Which text?", "documents": TWO},
    "/v1/completions": {"prompt": HELLO[0]["content"]},
    f"{CHAT}/batch": {"messages": [HELLO]},
    **{path: {"input": HELLO} for path in (RESPONSES, f"{RESPONSES}/input_tokens")},
    MESSAGES: {"messages": HELLO, "max_tokens": 99},
    "/detokenize": {"tokens": [71]},
    TOKENS: {"token_ids": [71], "sampling_params": {}},
}
SHOWN_ELSEWHERE = {
    ("", "chat_template"),  # vLLM refuses it, unless the server trusts its clients.
    ("", "return_weight_versions"),  # Only real replicas have versions.
}
# Messages shows these.
UNCOUNTED = {
    ("tool_choice", "disable_parallel_tool_use"),
    ("format", "schema"),
    ("thinking", "budget_tokens"),
}
# These need a checkpoint that has saved prompts, as those in tests/workers/engine/pooling have.
OF_SAVED_PROMPTS = {("", "prompt_name"), ("", "instruction"), ("", "chat_template_kwargs")}
ONLY_CHECKED = {("", "task")}  # A model has one, and test_routes.py shows that another is refused.
FOR_THE_PARSER = {("", "skip_special_tokens")}  # It needs them, and takes them out. Completions has none.
WORDS = {
    "clear_at",
    "effort",
    "model",
    "output_mode",
    "reasoning_effort",
    "status",
    "tool_choice",
    "truncation_side",
}
FOR_TEXT = (
    "detokenize",
    "stop",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
)
SHOWN = "id", "input_messages", "output"
VOLATILE = re.compile(r'"(created|created_at|signature)": ?[^,}]+|[0-9a-f]{16,}')


def unwrapped(rule):
    return rule.rule if isinstance(rule, Requires) else rule


def is_honoured(rule):
    return rule is HONOURED or (
        isinstance(rule, Variants) and HONOURED in map(unwrapped, rule.rules.values())
    )


def honoured_names(rule, parent="", name=""):
    """Images, experts and Harmony need models of their own, and have their tests in tests/serving."""
    if isinstance(rule, Requires) and rule.feature in (Feature.IMAGES, Feature.EXPERTS, Feature.HARMONY):
        return
    if is_honoured(rule := unwrapped(rule)):
        yield parent, name
    for key, inner in getattr(rule, "fields", {}).items():
        yield from honoured_names(inner, name, key)
    for inner in getattr(rule, "rules", {}).values():
        yield from honoured_names(inner, parent, name)


def honoured_places(rule, value, place=()):
    rule = unwrapped(rule)
    if isinstance(value, list) and isinstance(value[0], dict | list) and isinstance(rule, Object | Variants):
        for number, item in enumerate(value):
            yield from honoured_places(rule, item, (*place, number))
    elif isinstance(rule, Variants) and isinstance(value, dict):
        yield from honoured_places(rule.rules[rule.word_of(value)], value, place)
    elif isinstance(rule, Object) and isinstance(value, dict):
        for key in value.keys() & rule.fields.keys():
            yield from honoured_places(rule.fields[key], value[key], (*place, key))
    if is_honoured(rule) and isinstance(place[-1], str):
        yield place


def altered(body, place):
    """With other text at that place, or with nothing there."""
    owner = body = copy.deepcopy(body)
    *steps, name = place
    for step in steps:
        owner = owner[step]
    if isinstance(owner[name], str) and name not in WORDS:
        owner[name] = owner[name].replace("1", "22") if "1" in owner[name] else owner[name] + "s"
    else:
        del owner[name]
    return body


def effect_of(work, request):
    """What a replica is sent, and the options by which the front end turns its tokens into text."""
    params, seed = request.sampling_params, int(work.sampling.seed == 1)  # The others are drawn at random.
    grammar = work.grammar and params.structured_outputs
    steady = replace(
        work, prompt=work.prompt.tolist(), sampling=dataclasses.replace(work.sampling, seed=seed)
    )
    return replace(steady, grammar=grammar, constraints="", call=0), [
        getattr(params, name, None) for name in FOR_TEXT
    ]


def outcome(answer):
    sent = list(map(effect_of, answer.works, answer.requests))
    # Responses repeat the request's options, which shows nothing.
    shown = (
        {name: answer.json.get(name) for name in SHOWN}
        if '"object":"response"' in answer.text[:999] and not answer.events
        else answer.text
    )
    return answer.status, sent, VOLATILE.sub("", str(shown))


def unshown(front_end, path, examples):
    """The fields that are classed as honoured, and that changed nothing in any example."""
    rule, shown = ROUTES[path].body, set()
    for options in examples:
        body = PLAIN.get(path, {} if "prompt" in options else {"messages": HELLO}) | options
        body = {name: value for name, value in body.items() if value is not None}
        if not options.keys() <= rule.fields.keys():
            continue
        answer = front_end.post(path, body, SAYS)
        if answer.status != (404 if "model" in options else 200):
            continue  # They are for another route. If a field is then left over, the test fails below.
        assert outcome(front_end.post(path, body, SAYS)) == outcome(answer)
        for place in honoured_places(rule, body):
            key = ("", *(step for step in place if isinstance(step, str)))[-2:]
            if key not in shown and outcome(front_end.post(path, altered(body, place), SAYS)) != outcome(
                answer
            ):
                shown.add(key)
    return set(honoured_names(rule)) - shown - SHOWN_ELSEWHERE


@pytest.mark.parametrize("path", sorted(ROUTES.keys() - MODEL_ROUTES["embed"] - MODEL_ROUTES["classify"]))
def test_every_honoured_field_has_an_effect(front_end, path):
    excused = UNCOUNTED if path.endswith("_tokens") else set() if path == COMPLETIONS else FOR_THE_PARSER
    assert unshown(front_end, path, OPTIONS + OWN_OPTIONS.get(path, [])) - excused == set()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    with scripted_front_end(folder, runner="pooling", scheduling_policy="priority") as front_end:
        yield front_end


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v1/score", "/pooling"])
def test_every_honoured_field_of_pooling_has_an_effect(embedder, path):
    assert unshown(embedder, path, POOLING) - OF_SAVED_PROMPTS - ONLY_CHECKED == set()


def test_every_honoured_field_of_a_classifier_has_an_effect(tmp_path):
    overrides = {"architectures": ["LlamaForSequenceClassification"]}
    with scripted_front_end(tmp_path, hf_overrides=overrides, scheduling_policy="priority") as classifier:
        assert unshown(classifier, "/classify", POOLING) - OF_SAVED_PROMPTS == set()
