"""Request options, through three stages with a small cache and a 32-token step."""

import functools
import json
import logging
import threading
import time

import anthropic
import jsonschema
import numpy as np
import openai
import pytest
import requests
from transformers import AutoTokenizer

from podline.cluster.ingress.guard import MAX_BODY_BYTES
from podline.workers.engine.frontend import screening
from support.clusters import checks
from support.clusters.client import events, eventually, stage_pid, together
from support.clusters.local import frozen
from support.models import EOS, assert_greedy, random_prompt, reference_logits, reference_logprobs

KEY = "s3cret-key"
HELLO = [{"role": "user", "content": "Grüß Gott, 世界!"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def cluster(start_cluster):
    grammars = {"backend": "xgrammar", "disable_any_whitespace": True}
    tools = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    with start_cluster(
        pipeline_parallel_size=3,
        api_key=KEY,
        served_model_name="tiny",
        structured_outputs_config=grammars,
        **tools,
    ) as cluster:
        yield cluster
        cluster.assert_clean()


@pytest.fixture(scope="module")
def sdk(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0)


def test_json_as_the_very_first_traffic(cluster, sdk):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    reply = sdk.chat.completions.create(model="tiny", messages=HELLO, response_format=response_format, seed=1)
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)
    cluster.assert_clean()


@pytest.mark.parametrize("length", [1, 15, 16, 17, 33, 300])
def test_greedy_tokens_and_logprobs(cluster, tiny_model, length):
    checks.check_greedy_and_logprobs(cluster, tiny_model, random_prompt(length, length))


def test_a_sequence_can_fill_the_whole_context(cluster, tiny_model):
    prompt = random_prompt(5, 500)
    assert_greedy(tiny_model, prompt, cluster.tokens(prompt, max_tokens=12))


def test_a_repeated_prompt_is_read_from_the_cache(cluster):
    prompt = random_prompt(77, 100)
    first = cluster.tokens(prompt)
    before = cluster.metric("vllm:prefix_cache_hits_total")
    assert cluster.tokens(prompt) == first
    assert cluster.metric("vllm:prefix_cache_hits_total") - before == 96


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_random_mixes_equal_requests_run_alone(cluster, seed):
    checks.check_a_random_mix(cluster, seed)
    cluster.assert_clean()


def test_each_grammar_stays_with_its_request(cluster, tiny_model):
    checks.check_grammars_stay_with_their_requests(cluster, tiny_model)


def test_scoring_under_preemption(cluster, tiny_model):
    prompts = [random_prompt(200 + i, 120) for i in range(6)]
    cluster.tokens(prompts[0])  # A cached prefix must be scored all the same.
    before = cluster.metric("vllm:num_preemptions_total")
    answers = together(
        [functools.partial(cluster.complete, p, prompt_logprobs=3, max_tokens=120) for p in prompts]
    )
    assert cluster.metric("vllm:num_preemptions_total") > before
    for prompt, choice in zip(prompts, answers, strict=True):
        checks.assert_prompt_scores(tiny_model, prompt, choice, best=3)
        assert_greedy(tiny_model, prompt, choice["token_ids"])


def test_echo_scores_a_prompt_without_generating(cluster, tiny_model):
    prompt = random_prompt(9, 70)
    got = cluster.complete(prompt, echo=True, logprobs=1, max_tokens=0)["logprobs"]["token_logprobs"]
    assert got[0] is None
    np.testing.assert_allclose(
        got[1:], reference_logprobs(tiny_model, prompt)[range(69), prompt[1:]], atol=2e-3
    )
    assert cluster.complete(prompt[:1], prompt_logprobs=1)["prompt_logprobs"] == [None]


def test_one_logprob_for_each_streamed_token(cluster, sdk):
    chunks = [event["choices"][0] for event in events(cluster.stream([5, 6], logprobs=0))]
    assert sum(len(chunk["logprobs"]["token_logprobs"]) for chunk in chunks) == 12
    options = {"logprobs": True, "max_tokens": 7, "extra_body": {"ignore_eos": True}}
    whole = sdk.chat.completions.create(model="tiny", messages=HELLO, **options)
    assert len(whole.choices[0].logprobs.content) == 7
    stream = sdk.chat.completions.create(model="tiny", messages=HELLO, stream=True, **options)
    assert sum(len(c.choices[0].logprobs.content) for c in stream if c.choices[0].logprobs) == 7


def test_choices_differ_and_seeds_repeat(cluster):
    assert len({tuple(choice["token_ids"]) for choice in cluster.choices([9], temperature=1, n=16)}) == 16
    first, again, other = (cluster.tokens([9], temperature=1, seed=seed) for seed in (-3, -3, 2**63 - 1))
    assert first == again != other
    assert (
        len({tuple(choice["token_ids"]) for choice in cluster.choices([9], temperature=1.5, seed=-2, n=3)})
        == 3
    )


def test_penalties(cluster, tiny_model):
    prompt = random_prompt(4, 10) * 3
    penalties = {"presence_penalty": 0.7, "frequency_penalty": -0.4, "repetition_penalty": 1.5}
    output = cluster.tokens(prompt, max_tokens=60, **penalties)
    for step, row in enumerate(reference_logits(tiny_model, prompt + output[:-1])[len(prompt) - 1 :]):
        seen = sorted(set(prompt + output[:step]))
        row[seen] = np.where(row[seen] > 0, row[seen] / 1.5, row[seen] * 1.5)
        counts = np.bincount(output[:step], minlength=len(row)) if step else np.zeros(len(row))
        row -= -0.4 * counts + 0.7 * (counts > 0)
        assert row[output[step]] >= row.max() - 2e-3


def test_token_controls(cluster):
    assert cluster.tokens([4], logit_bias={"123": 100}) == [123] * 12
    assert set(cluster.tokens([4], allowed_token_ids=[90, 91], temperature=2)) <= {90, 91}
    held = cluster.tokens([4], logit_bias={str(EOS): 100}, min_tokens=6, ignore_eos=False)
    assert held.index(EOS) == 6
    free = cluster.tokens([4])
    assert cluster.tokens([4], stop_token_ids=[free[3]]) == free[: free.index(free[3]) + 1]


def test_bad_words_are_never_completed(cluster, tiny_model):
    letters = AutoTokenizer.from_pretrained(tiny_model).convert_tokens_to_ids(["Q", "Z"])
    options = {"allowed_token_ids": letters, "temperature": 2, "seed": 1, "max_tokens": 80}
    assert "QQZ" in cluster.complete([4], **options)["text"]
    text = cluster.complete([4], bad_words=["QQZ"], **options)["text"]
    assert "QQZ" not in text and "QQ" in text


@pytest.mark.parametrize(
    ("grammar", "allowed"),
    [
        ({"choice": ["yes", "no"]}, {"yes", "no"}),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, {"ab", "ac"}),
    ],
)
def test_other_kinds_of_grammar(cluster, grammar, allowed):
    assert cluster.complete([4], structured_outputs=grammar, ignore_eos=False)["text"] in allowed


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"structured_outputs": {"choice": ["yes", "no"]}, "allowed_token_ids": [20]},
        {"structured_outputs": {"choice": ["yes"]}, "min_tokens": 6},
        {"structured_outputs": {"choice": ["QZ"]}, "bad_words": ["Z"]},
        {"allowed_token_ids": [EOS], "min_tokens": 3},
    ],
    ids=str,
)
def test_constraints_that_leave_no_token_are_named(cluster, options, temperature):
    body = {"prompt": "Pick:", "max_tokens": 8, "temperature": temperature} | options
    refused = cluster.post("/v1/completions", **body)
    assert refused.status_code == 400 and all(name in refused.json()["error"]["message"] for name in options)
    assert cluster.post("/v1/completions", prompt_logprobs=1, n=1 + temperature, **body).status_code == 400
    assert [replica["epoch"] for replica in cluster.replicas(state="ready")] == [0]
    if (stream := cluster.post("/v1/completions", stream=True, **body)).ok:
        *chunks, last = events(stream)
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        assert last["error"]["code"] == 400 and options["structured_outputs"]["choice"][0].startswith(text)
    assert stream.status_code in (200, 400)


def test_json_object(cluster):
    closing = {"response_format": {"type": "json_object"}, "ignore_eos": False, "max_tokens": 50}
    assert cluster.complete([4], **closing)["text"].startswith("{")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "order"}}])
def test_forced_tool_calls(sdk, tool_choice):
    tools = [{"type": "function", "function": {"name": "order", "parameters": SCHEMA, "strict": True}}]
    reply = sdk.chat.completions.create(
        model="tiny", messages=HELLO, tools=tools, tool_choice=tool_choice, seed=3, logit_bias={EOS: 100}
    )
    call = reply.choices[0].message.tool_calls[0].function
    assert call.name == "order"
    jsonschema.validate(json.loads(call.arguments), SCHEMA)


def test_a_forced_call_on_messages_follows_its_schema_though_the_tool_is_not_strict(cluster):
    tool = {
        "tools": [{"name": "order", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "order"},
    }
    [call] = cluster.post("/v1/messages", messages=HELLO, max_tokens=200, **tool).json()["content"]
    jsonschema.validate(call["input"], SCHEMA)


def test_allowed_tools_that_are_required_give_a_call_of_one(sdk):
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("cancel", "order")]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "order"}]}
    response = sdk.responses.create(
        model="tiny", input=HELLO, tools=tools, tool_choice=allowed, parallel_tool_calls=False
    )
    assert [(item.type, item.name) for item in response.output] == [("function_call", "order")]


# The weights are random, so a grammar makes the model call the tool. The prompt's length shows the result.
TOOL = {"name": "order", "description": "Orders a shirt", "strict": True}
RESULT = "x" * 50


def test_a_streamed_tool_call_and_its_result_on_chat(sdk):
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    ask = functools.partial(
        sdk.chat.completions.stream, model="tiny", tools=tools, seed=3, stream_options={"include_usage": True}
    )
    with ask(messages=HELLO, tool_choice={"type": "function", "function": {"name": "order"}}) as stream:
        first = stream.get_final_completion()
    (call,) = first.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    turn = [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    with ask(messages=HELLO + turn, tool_choice="none", stop=list("aeio")) as stream:
        assert stream.get_final_completion().usage.prompt_tokens > first.usage.prompt_tokens + len(RESULT)


def test_a_streamed_tool_call_and_its_result_on_responses(sdk):
    tools = [{"type": "function", "parameters": SCHEMA} | TOOL]
    ask = functools.partial(
        sdk.responses.stream, model="tiny", tools=tools, store=False, extra_body={"seed": 3}
    )
    with ask(input=HELLO, tool_choice={"type": "function", "name": "order"}) as stream:
        first = stream.get_final_response()
    (call,) = (item for item in first.output if item.type == "function_call")
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    turn = [call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    with ask(input=HELLO + turn, tool_choice="none", extra_body={"seed": 3, "stop": list("aeio")}) as stream:
        assert stream.get_final_response().usage.input_tokens > first.usage.input_tokens + len(RESULT)


def test_a_streamed_tool_call_and_its_result_on_messages(cluster):
    claude = anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0)
    ask = functools.partial(claude.messages.stream, model="tiny", tools=[TOOL | {"input_schema": SCHEMA}])
    with ask(messages=HELLO, tool_choice={"type": "tool", "name": "order"}, max_tokens=200) as stream:
        first = stream.get_final_message()
    (call,) = (block for block in first.content if block.type == "tool_use")
    jsonschema.validate(call.input, SCHEMA)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turn = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    with ask(messages=HELLO + turn, tool_choice={"type": "none"}, max_tokens=8) as stream:
        assert stream.get_final_message().usage.input_tokens > first.usage.input_tokens + len(RESULT)


def test_responses_and_messages_agree_with_chat(cluster, sdk):
    chat = sdk.chat.completions.create(model="tiny", messages=HELLO, temperature=0, max_tokens=16)
    expected = chat.choices[0].message.content
    response = sdk.responses.create(model="tiny", input=HELLO, temperature=0, max_output_tokens=16)
    assert response.output_text == expected
    claude = anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0)
    message = claude.messages.create(
        model="tiny", messages=HELLO, max_tokens=16, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected
    batch = cluster.post("/v1/chat/completions/batch", messages=[HELLO] * 2, temperature=0, max_tokens=16)
    assert [choice["message"]["content"] for choice in batch.json()["choices"]] == [expected] * 2


def test_beam_search_finds_a_likelier_text(cluster, tiny_model):
    def likelihood(output):
        return reference_logprobs(tiny_model, [4, *output[:-1]])[range(len(output)), output].sum()

    beam = cluster.tokens([4], use_beam_search=True, n=4, max_tokens=2)
    assert likelihood(beam) >= likelihood(cluster.tokens([4], max_tokens=2)) - 1e-4


def test_tokenize_and_models(cluster):
    tokens = cluster.post("/tokenize", prompt="a b").json()["tokens"]
    assert cluster.post("/detokenize", tokens=tokens).json()["prompt"] == "a b"
    assert [card["id"] for card in cluster.get("/v1/models").json()["data"]] == ["tiny"]
    assert cluster.get("/v1/models/tiny").json()["max_model_len"] == 512
    assert "`org/other`" in cluster.get("/v1/models/org/other").json()["error"]["message"]


EPHEMERAL = {"type": "ephemeral"}
AGENTS = {
    "/v1/chat/completions": {
        "messages": HELLO,
        "max_tokens": 4,
        "store": False,
        "metadata": {"team": "a"},
        "service_tier": "auto",
        "prompt_cache_key": "k1",
        "safety_identifier": "u1",
        "modalities": ["text"],
    },
    "/v1/responses": {
        "input": "Hi",
        "max_output_tokens": 16,
        "store": False,
        "client_metadata": {"origin": "cli"},
        "prompt_cache_key": "k1",
        "include": [],
    },
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 4,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": EPHEMERAL}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "cache_control": EPHEMERAL,
        "service_tier": "auto",
    },
}


@pytest.mark.parametrize(
    ("route", "changes_the_answer"),
    [
        ("/v1/chat/completions", {"modalities": ["text", "audio"]}),
        ("/v1/responses", {"prompt": {"id": "earlier"}}),
        ("/v1/messages", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
    ],
)
def test_the_fields_that_agents_send(cluster, route, changes_the_answer):
    assert (answer := cluster.post(route, **AGENTS[route])).ok, answer.text
    for extra in (changes_the_answer, {"prompt_cache_keys": "k1"}):
        refused = cluster.post(route, **AGENTS[route] | extra)
        assert refused.status_code == 400 and min(extra) in refused.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_transfer_params": {"remote_host": "127.0.0.1"}}, "kv_transfer_params"),
        ({"guided_json": SCHEMA}, "guided_json"),
        ({"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"thinking_token_budget": 0}, "thinking_token_budget"),
        ({"priority": 3}, "priority"),
        ({"suffix": "x"}, "suffix"),
        ({"n": 10_000}, "'n'"),
        ({"prompt": ["a"] * 2000}, "prompt"),
        ({"structured_outputs": {"regex": "a" * 2_000_000}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "(unclosed"}}, "regex"),
        ({"prompt": [10**7]}, "10000000"),
        ({"prompt": [5] * 513}, "512"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"330": 1}}, "logit_bias"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_options_are_refused_by_name(cluster, options, named, stream):
    response = cluster.post("/v1/completions", **{"prompt": "Hi", "stream": stream} | options)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2**62, "temperature": 1e-30},
        {"temperature": 2, "top_p": 1e-300, "min_p": 1},
        {"repetition_penalty": 1e300, "temperature": 1},
        {"repetition_penalty": 1e-300},
        {"logit_bias": {"3": 1e308}, "temperature": 1, "logprobs": 1},
        {"allowed_token_ids": [5], "structured_outputs": {"regex": "z+"}, "temperature": 1},
        {"allowed_token_ids": [EOS], "min_tokens": 3, "ignore_eos": False},
        {"cache_salt": "\ud800"},
        {"request_id": "0/\n\ud800"},
        {"prompt_logprobs": -1},
        {"logprobs": -1},
        {"prompt_logprobs": 0, "n": 2, "temperature": 1},
    ],
    ids=ascii,
)
def test_no_request_stops_the_replica(cluster, options):
    cluster.post("/v1/completions", prompt=random_prompt(0, 20), max_tokens=4, **options)
    assert len(cluster.tokens([4])) == 12
    assert [replica["epoch"] for replica in cluster.replicas(state="ready")] == [0]
    eventually(lambda: not cluster.model.dispatcher.requests)


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"[]", 400), (b'{"top_p": NaN}', 400), (b" " * (MAX_BODY_BYTES + 1), 413)],
    ids=range(4),
)
def test_bad_bodies(cluster, body, status):
    headers = cluster.headers | {"Content-Type": "application/json"}
    assert (
        requests.post(f"{cluster.url}/v1/completions", body, headers=headers, timeout=60).status_code
        == status
    )


def test_every_route_but_health_metrics_and_docs_needs_the_key(cluster, caplog):
    docs = {"/docs", "/docs/oauth2-redirect", "/openapi.json", "/redoc"}
    assert all(requests.get(cluster.url + path, timeout=60).ok for path in docs)
    assert requests.get(f"{cluster.url}/v1/models/tiny", timeout=60).status_code == 401
    for path in [*screening.SERVED_ROUTES - docs, *screening.REFUSED_ROUTES, "/cluster", "/nothing"]:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert requests.post(cluster.url + path, headers=headers, timeout=60).status_code == 401
    with caplog.at_level(logging.DEBUG, "ray.serve"):
        cluster.tokens("a private prompt")
    for path in ("/health", "/metrics"):
        page = requests.get(cluster.url + path, timeout=60)
        assert page.ok and KEY not in page.text + caplog.text and "private" not in page.text + caplog.text
    assert all(cluster.post(path).status_code == 404 for path in screening.REFUSED_ROUTES)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_slot_and_pages(cluster, stream):
    before = cluster.metric("vllm:generation_tokens_total")
    with frozen(stage_pid(cluster.replicas()[0], -1)):
        with cluster.abandon([4], max_tokens=500, stream=stream):
            eventually(lambda: cluster.metric("podline:slots_used") == 1)
        eventually(lambda: not cluster.model.dispatcher.requests)
    cluster.assert_clean()
    assert cluster.metric("vllm:generation_tokens_total") == before


def test_stages_work_at_the_same_time(cluster):
    """While the last stage holds one step, the stages before it finish later ones."""
    pipeline = cluster.supervisors["both-0"]._pipeline
    time.sleep(0.6)

    def leads():
        first, middle, last = (heartbeat.steps_finished for heartbeat in pipeline.heartbeats.values())
        return first - last, middle - last

    assert leads() == (0, 0)
    with frozen(stage_pid(cluster.replicas()[0], -1)):
        connection = cluster.abandon(random_prompt(1234, 300))
        eventually(lambda: min(leads()) >= 3, 8)
    with connection:
        assert b"200 OK" in connection.recv(100)


def test_a_slow_grammar_holds_up_nobody(cluster):
    """The compile thread is kept busy for as long as the test likes, as a monstrous schema would keep it."""
    engine = cluster.supervisors["both-0"]._link_server.engine
    release = threading.Event()
    engine.grammars.threads.submit(release.wait, 60)
    try:
        assert cluster.complete([4], structured_outputs={"choice": ["up"]}, ignore_eos=False)["text"] == "up"
    finally:
        release.set()
