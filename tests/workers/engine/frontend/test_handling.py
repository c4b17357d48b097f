"""Options that vLLM's handlers take and then drop, through a real front end."""

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from podline.workers.engine.frontend.fields import settle_fields
from podline.workers.engine.frontend.fields.rules import Feature, Server
from podline.workers.protocol.replica_messages import Refusal
from support.front_end import CONTEXT

CHAT, RESPONSES, MESSAGES, COMPLETIONS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/completions",
)
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMES = "weather", "delete"
ASK = {
    CHAT: {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES],
    },
    RESPONSES: {
        "input": HELLO,
        "tools": [{"type": "function", "name": name, "parameters": SCHEMA} for name in NAMES],
    },
    MESSAGES: {
        "messages": HELLO,
        "max_tokens": 200,
        "tools": [{"name": name, "input_schema": SCHEMA} for name in NAMES],
    },
}


def call(name="weather", arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def permitted(answer, texts):
    """Those that the request's grammar lets the model write."""
    assert answer.status == 200, answer.text
    grammar = xgrammar.Grammar.from_structural_tag(
        answer.requests[0].sampling_params.structured_outputs.structural_tag
    )
    return [text for text in texts if _is_grammar_accept_string(grammar, text)]


def text_of(answer):
    """The content of an answer on any route, streamed or not."""
    assert answer.status == 200, answer.text
    if not answer.events:
        whole = answer.json
        if "choices" in whole:
            return whole["choices"][0]["message"]["content"]
        parts = whole.get("content") or [part for item in whole["output"] for part in item.get("content", ())]
        return "".join(part.get("text", "") for part in parts)
    text = ""
    for event in answer.events:
        match event:
            case (
                {"choices": [{"delta": {"content": str(more)}}]}
                | {"type": "response.output_text.delta", "delta": more}
                | {"delta": {"type": "text_delta", "text": more}}
            ):
                text += more
    return text


def allowing(path, mode, *names):
    if path == CHAT:
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        return {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}}
    tools = [{"type": "function", "name": name} for name in names]
    return {"tool_choice": {"type": "allowed_tools", "mode": mode, "tools": tools}}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(("mode", "expected"), [("required", [call()]), ("auto", ["Plain text", call()])])
def test_allowed_tools(front_end, path, mode, expected):
    answer = front_end.post(path, ASK[path] | allowing(path, mode, "weather"), f"</think>{call()}")
    assert permitted(answer, ["Plain text", call(), call("delete")]) == expected
    assert "Oslo" in answer.text and not text_of(answer)
    refused = front_end.post(path, ASK[path] | allowing(path, mode, "absent"))
    assert refused.status == 400 and "'absent'" in refused.text


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        (MESSAGES, {"type": "tool", "name": "weather"}),
        (MESSAGES, {"type": "any"}),
        (CHAT, {"type": "function", "function": {"name": "weather"}}),
        (RESPONSES, "required"),
    ],
)
def test_a_forced_call_follows_its_schema_though_the_tool_is_not_strict(front_end, path, choice):
    answer = front_end.post(path, ASK[path] | {"tool_choice": choice})
    assert permitted(answer, [call(), call(arguments="[1]"), call(arguments="{}"), "Plain text"]) == [call()]


def test_a_forced_call_of_a_tool_without_parameters_is_an_object(front_end):
    body = {"messages": HELLO, "tools": [{"function": {"name": "now"}}], "tool_choice": "required"}
    assert permitted(front_end.post(CHAT, body), [call("now", "{}"), call("now", "7")]) == [call("now", "{}")]


def test_a_response_format_leaves_the_tools_callable(front_end):
    answer = front_end.post(CHAT, ASK[CHAT] | {"response_format": {"type": "json_object"}})
    assert permitted(answer, [call(), '{"a": 1}', "Plain text"]) == [call(), '{"a": 1}']


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ASK)
def test_no_route_loses_text(front_end, path, stream):
    def content(says, is_cut_off=False, **options):
        return text_of(front_end.post(path, ASK[path] | options | {"stream": stream}, says, is_cut_off))

    quiet = {"include_reasoning": False} if path == RESPONSES else {}
    none = {"type": "none"} if path == MESSAGES else "none"
    assert content(f"</think>Like {call()} so.", tool_choice=none, **quiet) == f"Like {call()} so."
    assert content(f"</think>Before.{call()}After.", **quiet) == "Before.After."
    assert content('</think>So <tool_call>{"na', is_cut_off=True, **quiet) == 'So <tool_call>{"na'


def test_a_call_that_max_tokens_cuts_short_is_no_error_on_messages(front_end):
    answer = front_end.post(MESSAGES, ASK[MESSAGES], f"</think>{call()[:-20]}", is_cut_off=True)
    assert (answer.json["stop_reason"], text_of(answer)) == ("max_tokens", call()[:-20])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("content", ['{"name": "', [{"type": "text", "text": '{"name": "'}]])
def test_a_prefill_on_messages_goes_on(front_end, content, stream):
    body = {"messages": [*HELLO, {"role": "assistant", "content": content}]}
    answer = front_end.post(MESSAGES, body | {"max_tokens": 9, "stream": stream}, 'Ann"}')
    prompt = answer.requests[0].prompt_token_ids
    assert front_end.tokenizer.decode(prompt) == '<s><turn>user\nHello</turn><turn>assistant\n{"name": "'
    assert text_of(answer) == 'Ann"}'
    assert front_end.post(f"{MESSAGES}/count_tokens", body).json["input_tokens"] == len(prompt)


def turns(count, length=300):
    said = (
        {"role": role, "content": f"{role}{n}:".ljust(length, "x")}
        for n in range(count)
        for role in ("user", "assistant")
    )
    return [{"role": "system", "content": "Be brief."}, *said, {"role": "user", "content": "And now?"}]


@pytest.mark.parametrize(("limit", "room"), [(64, 64), (1500, 1500), (None, CONTEXT // 8)])
def test_truncation_auto_drops_the_oldest_turns_until_the_answer_has_room(front_end, limit, room):
    body = {"input": turns(20), "truncation": "auto", "max_output_tokens": limit}
    [request] = front_end.post(RESPONSES, body).requests
    prompt, spare = (
        front_end.tokenizer.decode(request.prompt_token_ids),
        CONTEXT - len(request.prompt_token_ids),
    )
    assert prompt.startswith("<s><turn>system\nBe brief.</turn><turn>user\nuser")
    assert prompt.endswith("And now?</turn><turn>assistant\n") and "user19:" in prompt
    assert room <= spare < room + 620 and request.sampling_params.max_tokens == (limit or spare)
    assert front_end.post(RESPONSES, body | {"truncation": None}).status == 400


def test_truncation_auto_keeps_an_agents_task_and_each_call_with_its_result(front_end):
    steps = [
        item
        for n in range(20)
        for item in (
            {"type": "function_call", "call_id": f"c{n}", "name": "weather", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": f"c{n}",
                "output": [{"type": "input_text", "text": "x" * 300}],
            },
        )
    ]
    prompt = front_end.prompt(
        RESPONSES, {"input": HELLO + steps, "truncation": "auto", "max_output_tokens": 64}
    )
    assert prompt.startswith("<s><turn>user\nHello</turn><turn>assistant")
    assert [prompt.count(f'"c{n}"') for n in (0, 19)] == [0, 2]
    assert prompt.endswith(f"{'x' * 300}</turn><turn>assistant\n")


def test_truncation_auto_cuts_the_text_of_a_last_turn_that_is_too_long(front_end):
    body = {
        "instructions": "Be brief.",
        "input": "x" * 5000 + "?",
        "truncation": "auto",
        "max_output_tokens": 64,
    }
    [request] = front_end.post(RESPONSES, body).requests
    assert request.sampling_params.max_tokens == 64
    assert front_end.tokenizer.decode(request.prompt_token_ids).replace("x", "") == (
        "<s><turn>system\nBe brief.</turn><turn>user\n?</turn><turn>assistant\n"
    )


@pytest.mark.parametrize(("side", "kept"), [(None, "789"), ("left", "789"), ("right", "012")])
def test_truncation_cuts_text_and_never_the_tokens_around_it(front_end, side, kept):
    cut = {"truncate_prompt_tokens": 4, "truncation_side": side}
    assert front_end.prompt(COMPLETIONS, {"prompt": "0123456789"} | cut) == f"<s>{kept}"
    assert text_of_echo(front_end, cut) == f"<s>{kept}Hi"
    chat = {"messages": [{"role": "user", "content": "0123456789"}]} | cut
    framed = f"<s><turn>user\n{kept}</turn><turn>assistant\n"
    assert front_end.prompt(CHAT, chat | {"truncate_prompt_tokens": 22}) == framed
    refused = front_end.post(CHAT, chat | {"truncate_prompt_tokens": 2})
    assert refused.status == 400 and "truncate_prompt_tokens" in refused.text


def text_of_echo(front_end, options):
    answer = front_end.post(COMPLETIONS, {"prompt": "0123456789", "echo": True} | options)
    return answer.json["choices"][0]["text"]


def test_truncating_to_the_context_leaves_the_answer_room(front_end):
    body = {"prompt": "x" * 5000, "truncate_prompt_tokens": -1, "max_tokens": 64}
    [request] = front_end.post(COMPLETIONS, body).requests
    assert (len(request.prompt_token_ids), request.sampling_params.max_tokens) == (CONTEXT - 64, 64)


def result(content, **options):
    return [
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": content} | options],
        }
    ]


@pytest.mark.parametrize(
    ("path", "options", "named"),
    [
        *(
            (RESPONSES, {"tools": [{"type": kind}]}, f"'{kind}'")
            for kind in ("web_search", "file_search", "code_interpreter", "mcp")
        ),
        (RESPONSES, {"tools": [{"type": "web_search", "external_web_access": True}]}, "config.toml"),
        (RESPONSES, {"tools": [{"type": "tool_search"}]}, "'tool_search'"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "verbosity 'low'"),
        (CHAT, {"verbosity": "low"}, "verbosity 'low'"),
        (CHAT, {"messages": [HELLO[0] | {"prefix": True}]}, "no option 'prefix' in messages[0]"),
        (CHAT, {"chat_template_kwargs": {"enable_thinkng": False}}, "'enable_thinkng'"),
        (CHAT, {"use_beam_search": True, "stop": ["a"]}, "'stop'"),
        (CHAT, {"use_beam_search": True, "thinking_token_budget": 0}, "'thinking_token_budget'"),
        (CHAT, {"length_penalty": 2}, "'length_penalty'"),
        (CHAT, {"messages": [{"role": "user", "content": [{"image_url": "data:,"}]}]}, "takes only text"),
        (CHAT, {"messages": [[[HELLO]]]}, "too many levels"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "'messages'"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        (MESSAGES, {"messages": result([{"type": "document"}])}, "'document'"),
        (
            MESSAGES,
            {"max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1023}},
            "budget_tokens",
        ),
    ],
)
def test_what_cant_be_honoured_is_refused_by_name(front_end, path, options, named):
    answer = front_end.post(path, ASK.get(path, {}) | options)
    assert answer.status == 400 and named in answer.text


@pytest.mark.parametrize(
    ("path", "options", "lacking"),
    [
        (RESPONSES, {"tool_choice": "required"}, Feature.TOOL_PARSER),
        (RESPONSES, {"previous_input_messages": HELLO}, Feature.HARMONY),
        (CHAT, {"documents": [{"text": "a"}]}, Feature.DOCUMENTS),
        (CHAT, {"continue_final_message": True}, Feature.TEMPLATE),
        (CHAT, {"truncate_prompt_tokens": 9}, Feature.TEMPLATE),
    ],
)
def test_what_only_other_servers_honour_is_refused(path, options, lacking):
    settle_fields(path, ASK[path] | options, Server(set(Feature), None))
    with pytest.raises(Refusal, match=min(options)):
        settle_fields(path, ASK[path] | options, Server(set(Feature) - {lacking}, None))


CODEX = {
    "instructions": "You are a coding agent.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandbox."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "List files."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": "c1"},
        {"type": "function_call_output", "call_id": "c1", "output": "a.txt"},
    ],
    "tools": [
        {"type": "function", "name": "shell", "description": "Runs.", "strict": False, "parameters": SCHEMA},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"x-codex-installation-id": "1"},
}
CLAUDE_CODE = ASK[MESSAGES] | {
    "system": [{"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}}],
    "messages": result("No such file", is_error=True, cache_control={"type": "ephemeral", "ttl": "1h"}),
    "metadata": {"user_id": "1"},
    "max_tokens": 2000,
    "thinking": {"type": "enabled", "budget_tokens": 1999},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "stream": True,
}


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_every_route_makes_the_same_prompt(front_end, role):
    def said(kind):
        return [{"role": role, "content": [{"type": kind, "text": "Words."}]}, *HELLO]

    expected = f"<s><turn>{role}\nWords.</turn><turn>user\nHello</turn><turn>assistant\n"
    items = said("output_text" if role == "assistant" else "input_text")
    assert front_end.prompt(CHAT, {"messages": said("text")}) == expected
    assert front_end.prompt(f"{CHAT}/batch", {"messages": [said("text")]}) == expected
    assert front_end.prompt(MESSAGES, {"messages": said("text"), "max_tokens": 9}) == expected
    assert front_end.prompt(RESPONSES, {"input": items}) == expected
    assert front_end.prompt(RESPONSES, {"input": items, "truncation": "auto"}) == expected


def test_agents_requests_are_served(front_end):
    assert "a.txt" in front_end.prompt(RESPONSES, CODEX)
    assert "Error: No such file" in front_end.prompt(MESSAGES, CLAUDE_CODE)


@pytest.mark.parametrize("path", ASK)
def test_an_answer_can_be_sent_back_as_it_is(front_end, path):
    answer = front_end.post(path, ASK[path], f"Pondering.</think>Saying.{call()}").json
    history = {
        CHAT: lambda: {"messages": [*HELLO, answer["choices"][0]["message"], *HELLO]},
        RESPONSES: lambda: {"input": [*HELLO, *answer["output"], *HELLO]},
        MESSAGES: lambda: {"messages": [*HELLO, {"role": "assistant", "content": answer["content"]}, *HELLO]},
    }
    prompt = front_end.prompt(path, ASK[path] | history[path]())
    assert all(word in prompt for word in ("Pondering.", "Saying.", "Oslo"))


def test_every_part_of_an_assistants_earlier_answer_is_read(front_end):
    parts = [{"type": "output_text", "text": "One."}, {"type": "refusal", "refusal": "Two."}]
    body = {"input": [*HELLO, {"role": "assistant", "content": parts}, *HELLO]}
    assert "One.\nTwo." in front_end.prompt(RESPONSES, body)
