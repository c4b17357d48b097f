"""A background response is cut after each of its writes, and taken up by another job."""

import asyncio
import json
import re

import msgspec
import pytest

from podline.cluster.ingress.stored.background import BackgroundResponse
from podline.cluster.ingress.stored.job import Workplace
from podline.cluster.ingress.stored.responses import Task
from podline.cluster.state.items import joined, new_key
from podline.cluster.state.storage_calls import ResponseJob, Ticket
from podline.workers.config.tenant import DEFAULT
from support.front_end import scripted_front_end

CALL = '<tool_call>\n{"name": "ring", "arguments": {"for": "東京"}}\n</tool_call>'
TOOL = {"type": "function", "name": "ring", "parameters": {"type": "object"}}
CASES = {
    "reasoning and calls": (f"<think>Hm, é.</think>So: {CALL}{CALL}", {"tools": [TOOL]}),
    "logprobs": ("<think></think>Né!", {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}),
    "a stop string": ("<think></think>an END? no, the ENDING, and more", {"stop": ["ENDING"]}),
}
CREATED = b'event: response.created\ndata: {"type": "response.created"}\n\n'


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    parsers = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    with scripted_front_end(tmp_path_factory.mktemp("front"), **parsers) as front:
        yield front


def run(front, key, says, options, stored):
    """The job's writes, with one for each event that it can."""
    body = msgspec.Raw(json.dumps({"input": "a", "stream": True} | options).encode())
    task, writes = msgspec.json.encode(Task({"id": "resp_1", "created_at": 1}, body)), []
    earlier = CREATED + b"".join(each.events for each in stored), joined(each.pieces for each in stored)
    place = Workplace(front.app, None, lambda name: DEFAULT, lambda job: None, None)
    job = BackgroundResponse(ResponseJob(Ticket(key, 1), "default", task, "", *earlier), place)

    async def record():
        running = asyncio.create_task(job.run())
        while not running.done():
            await asyncio.sleep(0)
            writes.extend(filter(None, [job.take_progress()]))
        running.result()

    front.run(record(), says)
    return writes


def events_in(writes):
    return [json.loads(each) for each in re.findall(rb"data: (.*)", b"".join(each.events for each in writes))]


@pytest.mark.parametrize("case", CASES)
def test_it_goes_on_to_the_same_events_from_wherever_it_was_cut(front, case):
    whole = run(front, key := new_key(), *CASES[case], [])
    expected = events_in(whole)
    assert expected[-1]["type"] == "response.completed" and len(whole) > 4
    assert json.loads(whole[-1].document) == expected[-1]["response"]
    for cut in range(1, len(whole), 1 + len(whole) // 30):
        rest = run(front, key, *CASES[case], whole[:cut])
        found, told = json.dumps(events_in(whole[:cut] + rest)), json.dumps(events_in(whole[:cut]))
        call_ids = [re.findall(r"chatcmpl-tool-\w+", each) for each in (found, json.dumps(expected))]
        for new, old in zip(*call_ids, strict=True):
            assert new == old or old not in told
            found = found.replace(new, old)
        assert json.loads(found) == expected and rest[-1].last == len(expected)


def test_it_fails_rather_than_contradict_what_a_client_has(front):
    says, options = CASES["reasoning and calls"]
    whole = run(front, key := new_key(), says, options, [])
    [write] = run(front, key, says, options | {"include_reasoning": False}, whole[:4])
    assert not write.events and "can't go on" in write.failure[0]
