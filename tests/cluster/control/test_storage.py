"""The controller's storage behind a real link, with the test in the place of an ingress."""

import asyncio
import itertools
import json

import pytest

from podline.cluster.config.parsing import parse_config
from podline.cluster.control.launch import Launch
from podline.cluster.control.storage.storage import Storage
from podline.cluster.control.storage.turns import Turns
from podline.cluster.database.connection import url_for
from podline.cluster.database.store import Database
from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.calls import Reply
from podline.workers.host.background import Background
from podline.workers.protocol.replica_messages import Refusal
from support.clusters.client import eventually


@pytest.fixture
def ask(tmp_path, object_store):
    config = parse_config({"model": "any", "file_store": f"gs://bucket/{tmp_path.name}"})
    database = Database(url_for("sqlite:///state.db", "any", str(tmp_path)), "server")
    (storage := Storage("127.0.0.1", Launch(config, None), database)).start(background := Background())

    async def find(call):
        return Reply(storage=storage.endpoint)

    with asyncio.Runner() as runner:
        link = StorageLink(find)
        yield lambda call: runner.run(link.call(call))
        link.close()
    storage.close()
    assert not background.failure


def line(name):
    return b'{"custom_id": "%d", "url": "/v1/completions", "body": {}}\n' % name


def begun_batch(ask, content):
    ask(calls.BeginFile("a", "file"))
    for number, start in enumerate(range(0, len(content), calls.PIECE_BYTES)):
        ask(calls.WritePiece("a", "file", number, content[start : start + calls.PIECE_BYTES]))
    ask(calls.EndFile("a", "file", "in", "batch", len(content), 600))
    ask(calls.CreateBatch("a", "batch", "file", b'{"endpoint": "/v1/completions"}', 600, 600))
    return batch_when(ask, "in_progress")


def batch_when(ask, status):
    return eventually(
        lambda: (batch := json.loads(ask(calls.GetBatch("a", "batch"))))["status"] == status and batch, 20
    )


def test_parts_are_small_and_leave_out_what_no_ingress_needs(ask):
    content = b"".join([line(0), b"\n", b"x" * (5 << 20), b"\n", *map(line, range(2, 202))])
    assert begun_batch(ask, content)["request_counts"] == {"total": 202, "completed": 0, "failed": 1}
    parts = []
    while found := ask(calls.Claim("", "ingress", [each.ticket for each in parts], 0, 1)).parts:
        parts += found
    spans = [each.span for each in parts]
    assert [(each.number, each.position, each.count) for each in spans] == [
        (0, 0, 1),
        (3, 2, 128),
        (131, 130, 72),
    ]
    lines = [ask(calls.ReadRange("", each.file, each.start, each.end)) for each in spans]
    assert b"".join(lines) == b"".join(map(line, [0, *range(2, 202)]))


def test_a_batch_whose_input_is_lost_still_gives_the_rows_that_it_has(ask, object_store, tmp_path):
    begun_batch(ask, line(0) + line(1))
    [part] = ask(calls.Claim("", "ingress", [], 0, 1)).parts
    ask(calls.Record("", [], [calls.Results(part.ticket, [(0, b"{}\n", False)], False)]))
    del object_store.objects[f"bucket/{tmp_path.name}/file/000000"]
    with pytest.raises(Refusal, match="no longer in the file store"):
        ask(calls.ReadRange("", "file", 0, 1))
    ask(calls.CancelBatch("a", "batch"))
    output = batch_when(ask, "cancelled")["output_file_id"]
    assert ask(calls.ReadRange("a", output, 0, 3)) == b"{}\n"
    ask(calls.DeleteFile("a", output))
    eventually(lambda: not [name for name in list(object_store.objects) if tmp_path.name in name], 20)


def test_a_tenant_with_costly_calls_gets_no_more_of_the_time_than_another():
    turns, costs, order = Turns(), {"heavy": 0.2, "light": 0.001}, []
    for tenant, count in ("heavy", 10), ("light", 600):
        for number in range(count):
            turns.add(tenant, (tenant, number))
    while turns:
        for item in turns.next_group():
            turns.done(item[0], item, costs[item[0]])
            order.append(item[0])
            if item[0] == "heavy":  # It has used up its transaction's time.
                break
    assert list(itertools.dropwhile("heavy".__eq__, reversed(order))).count("heavy") <= 3
