"""Responses, conversations, files and batches, through the official clients and a `podline serve` with two
ingresses. The tests share it, and follow each other.
"""

import asyncio
import contextlib
import json
import os
import re
from pathlib import Path

import agents
import openai
import pytest
import requests

from support.clusters.client import Client, eventually
from support.clusters.command import KEY, Command
from support.clusters.offline import family
from support.models import save_tiny_model

ODD = "a\0b'; DROP TABLE podline_items; -- %s :x 東京 \U0001f600"
SHORT = {"model": "chat", "temperature": 0, "max_output_tokens": 8}
LONG = {"model": "chat", "input": "Tell a story.", "max_output_tokens": 1200, "temperature": 1}
LONG |= {"extra_body": {"ignore_eos": True, "seed": 7}}


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def server(request, tiny_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    model = save_tiny_model(folder / "model", with_tokenizer=True, max_position_embeddings=2048)
    config = {name.replace("_", "-"): value for name, value in tiny_settings.items()}
    config |= {"model": str(model), "served-model-name": "chat", "num-gpu-blocks-override": 400}
    config |= {
        "api-key": ["ours", "theirs"],
        "ingress-replicas": 2,
        "enforce-eager": True,
        "drain-timeout": 1,
    }
    config |= {
        "enable-auto-tool-choice": True,
        "tool-call-parser": "hermes",
        "file-store": str(folder / "files"),
    }
    config |= {"structured-outputs-config": {"disable_any_whitespace": True, "backend": "xgrammar"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PODLINE_ADMIN_KEY", KEY)
        if request.param == "postgresql":
            patch.setenv("PODLINE_DATABASE", request.getfixturevalue("postgres").new_database())
        with family() as ours:
            (command := Command(ours, folder, config)).start()
            command.files = folder / "files"
            yield command


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="ours", max_retries=0, timeout=120) as client:
        yield client


def user(text):
    return {"role": "user", "content": text}


def texts(items):
    return ["".join(part.text for part in item.content) for item in items]


def same_answer(one, other):
    return (one.output_text, one.usage.input_tokens) == (other.output_text, other.usage.input_tokens)


def test_a_chain_gives_the_model_what_the_whole_history_would(client):
    first = client.responses.create(input=ODD, instructions="Not passed on.", metadata={"a": ODD}, **SHORT)
    second = client.responses.create(input=[user("And then?")], previous_response_id=first.id, **SHORT)
    history = [user(ODD), *first.output, user("And then?")]
    assert same_answer(second, client.responses.create(input=history, store=False, **SHORT))
    assert (first.store, second.previous_response_id, first.metadata) == (True, first.id, {"a": ODD})
    assert all(client.responses.retrieve(each.id) == each for each in 4 * [first, second])

    listed = list(client.responses.input_items.list(second.id, order="asc", limit=1))
    assert texts(listed) == [ODD, first.output_text, "And then?"]
    assert list(client.responses.input_items.list(second.id)) == listed[::-1]
    references = [
        {"type": "item_reference", "id": listed[0].id},
        {"id": first.output[0].id},
        user("And then?"),
    ]
    assert same_answer(second, client.responses.create(input=references, **SHORT))
    counted = client.responses.input_tokens.count(input="And then?", previous_response_id=first.id)
    assert counted.input_tokens == second.usage.input_tokens
    assert client.responses.input_tokens.count(input="word " * 5000).input_tokens > 5000

    with client.responses.stream(input="More.", previous_response_id=second.id, **SHORT) as stream:
        last = [*stream][-1].response
    assert client.responses.retrieve(last.id).output_text == last.output_text

    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.create(input="More.", previous_response_id=first.id, **SHORT)
    assert same_answer(last, client.responses.create(input="More.", previous_response_id=second.id, **SHORT))
    assert same_answer(
        client.responses.create(input="a", conversation="", previous_response_id="", **SHORT),
        client.responses.create(input="a", **SHORT),
    )
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(client.responses.create(input="a", store=False, **SHORT).id)


def test_a_conversation_gains_each_turn(client):
    conversation = client.conversations.create(items=[user(ODD)], metadata={"topic": ODD})
    name, items = conversation.id, client.conversations.items
    assert client.conversations.retrieve(name) == conversation and conversation.metadata == {"topic": ODD}
    first = client.responses.create(input="Hello", conversation=name, **SHORT)
    assert same_answer(first, client.responses.create(input=[user(ODD), user("Hello")], **SHORT))
    [added] = items.create(name, items=[user("Added")]).data
    listed = list(items.list(name, order="asc", limit=3))
    assert texts(listed) == [ODD, "Hello", first.output_text, "Added"] and first.conversation.id == name
    assert items.retrieve(added.id, conversation_id=name) == added == listed[-1]

    branch = client.responses.create(input=[{"id": added.id}], previous_response_id=first.id, **SHORT)
    assert same_answer(branch, client.responses.create(conversation={"id": name}, **SHORT))
    items.delete(added.id, conversation_id=name)
    assert texts(items.list(name)) == [branch.output_text, first.output_text, "Hello", ODD]
    assert client.conversations.update(name, metadata={"a": "b"}).metadata == {"a": "b"}
    assert client.conversations.delete(name).deleted
    with pytest.raises(openai.NotFoundError):
        items.list(name)


def test_the_agents_sdk_keeps_its_history_here(server):
    calls = []

    @agents.function_tool
    def ring() -> str:
        """Rings the bell."""
        calls.append("rung")
        return ODD

    async def scenario(client):
        ending = {"logit_bias": {"0": 100}}  # It ends as soon as it may.
        settings = agents.ModelSettings(temperature=0, max_tokens=600, tool_choice="ring", extra_body=ending)
        agent = agents.Agent("ringer", model=agents.OpenAIResponsesModel("chat", client), tools=[ring])
        agent.model_settings = settings
        first = await agents.Runner.run(agent, "Ring.", auto_previous_response_id=True)
        streamed = agents.Runner.run_streamed(agent, "Again.", previous_response_id=first.last_response_id)
        assert [event async for event in streamed.stream_events()]
        chain = client.responses.input_items.list(streamed.last_response_id, order="asc")

        name = (await client.conversations.create()).id
        await agents.Runner.run(agent, "Ring.", conversation_id=name)
        session = agents.OpenAIConversationsSession(openai_client=client)
        for prompt in "Ring.", "Again.":
            await agents.Runner.run(agent, prompt, session=session)
        kept = [[each async for each in pages] for pages in (chain, client.conversations.items.list(name))]
        found = [[each.model_dump() for each in items] for items in kept] + [await session.get_items()]
        assert await session.pop_item() == found[2][-1] and await session.get_items() == found[2][:-1]
        await session.clear_session()
        return [
            [each["output"] for each in items if each["type"] == "function_call_output"] for items in found
        ]

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="ours", max_retries=0) as client:
            return await scenario(client)

    assert asyncio.run(run()) == [[ODD, ODD], [ODD], [ODD, ODD]] and len(calls) == 5


def ended(client, name):
    def look():
        return (found := client.responses.retrieve(name)).status not in ("queued", "in_progress") and found

    return eventually(look)


def test_a_background_response_can_be_polled_or_cancelled(client, server):
    conversation = client.conversations.create().id
    queued = client.responses.create(input="Hello", background=True, conversation=conversation, **SHORT)
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    assert same_answer(done := ended(client, queued.id), client.responses.create(input="Hello", **SHORT))
    assert texts(client.conversations.items.list(conversation)) == [done.output_text, "Hello"]
    assert client.responses.cancel(done.id) == done and done.created_at == queued.created_at

    with client.responses.create(background=True, stream=True, **LONG) as stream:
        name = next(stream).response.id
        next(each for each in stream if each.type == "response.output_text.delta")
        assert client.responses.retrieve(name).status == "in_progress"
        assert client.responses.cancel(name).status == "cancelled"
        assert {each.type for each in stream} <= {"response.output_text.delta"}
    eventually(server.admin.is_idle)
    assert client.responses.retrieve(name).status == "cancelled"

    impossible = {"structured_outputs": {"regex": "("}}
    failed = ended(
        client, client.responses.create(input="a", background=True, extra_body=impossible, **SHORT).id
    )
    assert (failed.status, failed.error.code) == ("failed", "invalid_prompt")
    with pytest.raises(openai.APIError, match="egex"):
        list(client.responses.retrieve(failed.id, stream=True))


def line(name, route="/v1/completions", **body):
    body = {"model": "chat", "prompt": f"Line {name}", "max_tokens": 6, "temperature": 0} | body
    return json.dumps({"custom_id": str(name), "method": "POST", "url": route, "body": body})


def submit(client, lines, **options):
    file = client.files.create(file=("in.jsonl", "\r\n".join(lines).encode("utf-8-sig")), purpose="batch")
    options = {"endpoint": "/v1/completions", "completion_window": "24h"} | options
    return client.batches.create(input_file_id=file.id, **options)


def outcome(client, batch):
    """The batch at its end, with the rows of its two files."""
    endings = "completed", "failed", "expired", "cancelled"
    batch = eventually(lambda: (now := client.batches.retrieve(batch.id)).status in endings and now)
    contents = (
        name and client.files.content(name).content for name in (batch.output_file_id, batch.error_file_id)
    )
    return batch, *(list(map(json.loads, (content or b"").splitlines())) for content in contents)


def test_a_batch_gives_each_line_a_row(client, server):
    wrong = ["{not json", line(0), line("elsewhere", "/v1/embeddings"), line("unknown", model="other")]
    lines = [*map(line, range(150)), "", *wrong, line(ODD, prompt=ODD)]
    created = submit(client, lines, metadata={"a": ODD})
    client.files.delete(created.input_file_id)
    batch, answers, errors = outcome(client, created)
    assert (batch.status, batch.metadata, batch.model) == ("completed", {"a": ODD}, "chat")
    assert batch.request_counts.model_dump() == {"total": 155, "completed": 151, "failed": 4}
    assert [row["custom_id"] for row in answers] == [*map(str, range(150)), ODD]
    assert [(row["error"]["line"], row["error"]["code"]) for row in errors] == list(
        enumerate(["invalid_json_line", "duplicate_custom_id", "invalid_url", "not_found"], 152)
    )
    bodies = [row["response"]["body"] for row in answers]
    live = server.admin.complete(ODD, max_tokens=6, ignore_eos=False)
    assert bodies[-1]["choices"][0]["text"] == live["text"]
    assert batch.usage.total_tokens == sum(body["usage"]["total_tokens"] for body in bodies)
    assert next(iter(client.batches.list(limit=1))) == batch

    batch, answers, errors = outcome(client, submit(client, ["[", line(0), "]"]))
    assert (batch.status, answers, errors) == ("failed", [], []) and "JSON array" in batch.errors.data[
        0
    ].message


def test_a_pause_that_aborts_cuts_no_line_short(client, server):
    batch = submit(
        client, [line(0), *(line(number, max_tokens=300, ignore_eos=True) for number in range(1, 9))]
    )
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    assert server.admin.post("/pause").ok and client.batches.retrieve(batch.id).request_counts.completed < 9
    assert server.admin.post("/resume").ok
    _, answers, _ = outcome(client, batch)
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in answers[1:]] == 8 * [300]


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_yields_to_live_requests_and_can_end_early(client, server, ending):
    lines = [line(0), *(line(number, max_tokens=1500, ignore_eos=True) for number in range(1, 200))]
    batch = submit(client, lines, completion_window="6s" if ending == "expired" else "24h")
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    assert client.responses.create(input="Hello", **SHORT).usage.output_tokens
    if ending == "cancelled":
        assert client.batches.retrieve(batch.id).request_counts.completed == 1
        assert client.batches.cancel(batch.id).status == "cancelling"
    batch, answers, errors = outcome(client, batch)
    assert batch.status == ending and {row["error"]["code"] for row in errors} == {f"batch_{ending}"}
    assert sorted(int(row["custom_id"]) for row in answers + errors) == list(range(200)) and answers
    eventually(server.admin.is_idle)


def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted_or_too_old(client, server):
    content = os.urandom(9 << 20)
    file = client.files.create(file=("../東京'; --.jsonl", content), purpose="batch")
    assert (file.filename, file.bytes, client.files.retrieve(file.id)) == (
        "../東京'; --.jsonl",
        9 << 20,
        file,
    )
    assert client.files.content(file.id).content == content
    brief = client.files.create(
        file=b"", purpose="batch", expires_after={"anchor": "created_at", "seconds": 2}
    )
    assert [each.id for each in client.files.list(purpose="batch", limit=1)][:2] == [brief.id, file.id]
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.BadRequestError, match="'fine-tune' is not supported"):
        client.files.create(file=content, purpose="fine-tune")
    kept = {each.id for each in client.files.list()} - {brief.id}
    eventually(lambda: {each.name for each in server.files.iterdir()} == kept, 20)
    eventually(lambda: brief.id not in [each.id for each in client.files.list()], 5)
    assert server.files.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_the_largest_file_passes_through_an_ingress_in_pieces(client, server, tmp_path):
    def peak():
        lines = (Path(f"/proc/{each.pid}/status").read_text() for each in server.processes_of("ingress"))
        return sum(int(re.search(r"VmHWM:\s*(\d+)", each)[1]) for each in lines) << 10

    before = peak()
    with (tmp_path / "large").open("w+b") as file:
        file.truncate(512 << 20)
        assert client.files.delete(client.files.create(file=file, purpose="batch").id).deleted
        file.truncate((512 << 20) + 1)
        with pytest.raises(openai.APIStatusError, match="larger than 512 MiB"):
            client.files.create(file=file, purpose="batch")
    assert peak() - before < 100 << 20


@pytest.mark.slow
def test_while_the_database_is_away_only_what_needs_it_waits(client, server, postgres):
    if "PODLINE_DATABASE" not in os.environ:
        pytest.skip("SQLite is never away")
    undisturbed, begun = client.responses.create(**LONG), begun_stream(client)
    with postgres.away():
        assert client.responses.create(input="a", store=False, **SHORT).usage.output_tokens
        with pytest.raises(openai.InternalServerError, match="The database can't be used at the moment"):
            client.responses.create(input="a", **SHORT)
    assert_goes_on(client, begun, undisturbed)


def test_another_tenants_id_is_one_that_does_not_exist(client, server):
    conversation = client.conversations.create(items=[user("a")]).id
    item = client.conversations.items.list(conversation).data[0].id
    response = ended(client, client.responses.create(input="a", background=True, **SHORT).id)
    batch = submit(client, [line(0)])
    own = Client(server.url, "theirs").post("/v1/conversations").json()["id"]
    responses, conversations = f"/v1/responses/{response.id}", f"/v1/conversations/{conversation}"
    file, batches = f"/v1/files/{batch.input_file_id}", f"/v1/batches/{batch.id}"
    paths = (
        responses,
        conversations,
        f"{conversations}/items/{item}",
        f"/v1/conversations/{own}/items/{item}",
        file,
    )
    calls = [(method, path, None) for method in ("GET", "DELETE") for path in paths]
    paths = (
        f"{responses}?stream=true",
        f"{responses}/input_items",
        f"{conversations}/items",
        f"{file}/content",
    )
    calls += [
        ("GET", path, None) for path in (*paths, batches, "/v1/files/%00", "/v1/responses/%27%20OR%201=1")
    ]
    calls += [("POST", f"{path}/cancel", None) for path in (responses, batches)]
    calls += [("POST", conversations, {"metadata": {}}), ("POST", f"{conversations}/items", {"items": []})]
    calls += [("POST", "/v1/batches", {"input_file_id": batch.input_file_id, "endpoint": "/v1/completions"})]
    calls += [("POST", "/v1/conversations", {"items": [{"id": item}]})]
    references = ({"input": [{"id": each}]} for each in (item, response.output[0].id))
    for body in {"previous_response_id": response.id}, {"conversation": conversation}, *references:
        calls += [
            ("POST", path, {"input": "a"} | body) for path in ("/v1/responses", "/v1/responses/input_tokens")
        ]
    for method, path, body in calls:
        for key, status in ("theirs", 404), ("nobody", 401):
            answer = requests.request(
                method, server.url + path, json=body, headers={"X-Api-Key": key}, timeout=60
            )
            assert answer.status_code == status, (method, path, answer.text)
    for path in "/v1/files", "/v1/batches":
        assert Client(server.url, "theirs").get(path).json()["data"] == []
    assert (
        client.responses.retrieve(response.id) == response and outcome(client, batch)[0].status == "completed"
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/responses", {"input": "a\ud800"}, "'input' has a lone surrogate"),
        ("/v1/responses", {"input": "a", "background": True, "store": False}, "'background' needs 'store'"),
        ("/v1/responses", {"input": "a " * 9000, "background": True}, "maximum context length"),
        ("/v1/responses", {"input": "a", "conversation": "a", "previous_response_id": "b"}, "not both"),
        ("/v1/responses", {"input": "a", "request_id": "a\0"}, "'request_id'"),
        ("/v1/responses", {"input": [1]}, "'input' must be"),
        ("/v1/responses", {"input": "a", "store": []}, "'store'"),
        ("/v1/conversations", {"metadata": {"a": "\udc00"}}, "'metadata' has a lone surrogate"),
        ("/v1/conversations", {"items": [{"type": "web_search_call"}]}, "web_search_call"),
        ("/v1/conversations", {"items": [user("a"), {"type": "function_call"}]}, "items[1]"),
        ("/v1/conversations", {"topic": "a"}, "topic"),
        ("/v1/batches", {"input_file_id": "a", "endpoint": "/v1/moderations"}, "/v1/moderations"),
        (
            "/v1/batches",
            {"input_file_id": "a", "endpoint": "/v1/responses", "completion_window": "1y"},
            "24h",
        ),
        ("/v1/files", {}, "multipart/form-data"),
    ],
)
def test_what_is_wrong_is_refused_by_name(server, path, body, cause):
    answer = Client(server.url, "ours").post(path, **body)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


def begun_stream(client):
    """Its first events, after which its client has gone."""
    with client.responses.create(background=True, stream=True, **LONG) as stream:
        return [next(stream) for _ in range(20)]


def assert_goes_on(client, begun, undisturbed):
    name = begun[0].response.id
    events = begun + list(
        client.responses.retrieve(name, stream=True, starting_after=begun[-1].sequence_number)
    )
    assert [each.sequence_number for each in events] == list(range(len(events)))
    text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert text == undisturbed.output_text == events[-1].response.output_text
    assert (
        events[-1].response.usage.output_tokens == 1200
        and client.responses.retrieve(name) == events[-1].response
    )
    assert len({each.item_id for each in events if hasattr(each, "item_id")}) == 1


def test_a_background_stream_outlives_its_client_its_ingress_and_the_controller(client, server):
    def ingresses():
        with contextlib.suppress(requests.RequestException):  # HAProxy may have none to ask.
            return {each["id"] for each in server.admin.get("/cluster").json().get("ingresses", ())}
        return set()

    undisturbed, before = client.responses.create(**LONG), ingresses()
    server.kill_every("controller")
    begun = begun_stream(client)
    assert client.responses.retrieve(begun[0].response.id).status == "in_progress"
    server.kill_every("ingress")
    eventually(lambda: len(ingresses() - before) == 2)
    assert_goes_on(client, begun, undisturbed)


def test_a_kill_of_everything_loses_nothing(client, server):
    undisturbed = client.responses.create(**LONG)
    batch = submit(client, [line(number, max_tokens=20, ignore_eos=True) for number in range(200)])
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    begun, acknowledged = begun_stream(client), client.responses.create(input=ODD, **SHORT)
    assert client.responses.retrieve(begun[0].response.id).status == "in_progress"
    assert client.batches.retrieve(batch.id).status == "in_progress"
    server.kill_all()
    server.start()
    assert_goes_on(client, begun, undisturbed)
    assert client.responses.retrieve(acknowledged.id) == acknowledged
    batch, answers, errors = outcome(client, batch)
    assert ([int(row["custom_id"]) for row in answers], errors) == (list(range(200)), [])


@pytest.mark.slow
def test_an_orderly_stop_loses_nothing_and_a_retention_of_0_keeps_nothing(client, server):
    undisturbed, begun = client.responses.create(**LONG), begun_stream(client)
    for flags in ["--fresh"], ["--response-retention", "0"]:
        server.process.terminate()
        assert server.process.wait(60) is not None and "Traceback" not in server.console.read_text()
        server.start(*flags)
        if "--fresh" in flags:
            assert_goes_on(client, begun, undisturbed)
    assert client.responses.create(input="a", **SHORT).store is False
    for ask in (
        lambda: client.responses.retrieve(undisturbed.id),
        lambda: client.responses.create(input="a", store=True, **SHORT),
        lambda: client.responses.create(input="a", background=True, **SHORT),
        lambda: client.responses.create(input=[{"id": "msg_a"}], **SHORT),
        client.conversations.create,
    ):
        with pytest.raises(openai.BadRequestError, match="--response-retention 0"):
            ask()
