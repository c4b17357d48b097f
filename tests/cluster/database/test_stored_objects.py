"""What tenants store, on SQLite and on PostgreSQL, with a clock that the tests move."""

import dataclasses
import json
from pathlib import Path

import msgspec
import pytest
from sqlalchemy import func, inspect, text

from podline.cluster.control.storage.service import HANDLERS
from podline.cluster.database import batches, conversations, jobs, responses, schema, streams
from podline.cluster.database.connection import engine_for, url_for
from podline.cluster.database.store import Database
from podline.cluster.ingress.stored.responses import Task
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.events import event
from podline.cluster.state.items import new_key
from podline.workers.protocol.keeping import Piece
from podline.workers.protocol.replica_messages import Refusal
from support.dumps import load_dump

RETENTION = 100


class Store:
    def __init__(self, url):
        self.url, self._database, self.now = url, Database(url, "server"), 1e9

    def __call__(self, call):
        return self.run(HANDLERS[type(call)], call)

    def run(self, work, *arguments):
        return self._database.for_tenants(
            RETENTION, lambda t: work(dataclasses.replace(t, now=self.now), *arguments)
        )

    def respond(self, words, previous=None, name=None, task=None, conversation=None):
        context, key = self(calls.ReadContext("a", previous, conversation)), new_key()
        items = json.dumps([{"role": "user", "content": words}]).encode()
        document = json.dumps({"status": "queued" if task else "completed", "output": []}).encode()
        places = context.parent, conversation, context.conversation_end
        for _ in range(2):  # A call whose answer was lost is sent again.
            self(calls.SaveResponse("a", key, name or key, *places, items, document, task))
        return name or key

    def history(self, previous=None, conversation=None, tenant="a"):
        return [
            each["content"]
            for each in json.loads(self(calls.ReadContext(tenant, previous, conversation)).history)
        ]

    def sweep(self):
        while self.run(lambda t: responses.sweep(t) | conversations.sweep(t) | jobs.fail_overdue(t)):
            pass

    def filled_tables(self):
        with engine_for(self.url).connect() as connection:
            names = set(inspect(connection).get_table_names()) - {
                schema.VERSION_TABLE,
                schema.storage_format.name,
            }
            return {name for name in names if connection.scalar(text(f"SELECT count(*) FROM {name}"))}


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    given = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return Store(url_for(given or "sqlite:///state.db", "any", str(tmp_path)))


def test_a_chain_grows_with_its_length_and_outlasts_its_beginning(store):
    names, words = [None], [f"secret {number:02} " * 50 for number in range(30)]
    for each in words:
        names.append(store.respond(each, names[-1]))
        store.now += RETENTION / 10
    size = func.sum(func.length(schema.responses.c.input))
    [stored] = store.run(lambda t: t.column(t.select(schema.responses, "key").with_only_columns(size)))
    assert stored < 1.1 * sum(map(len, words))
    store(calls.DeleteResponse("a", names[-2]))
    store.sweep()
    assert store.history(names[-1]) == words
    for gone in names[1], names[-2]:
        with pytest.raises(Refusal, match="There is no response"):
            store(calls.GetResponse("a", gone))
    store.now += RETENTION
    with pytest.raises(Refusal, match="There is no response"):
        store.history(names[-1])
    store.sweep()
    assert not store.filled_tables()
    assert store.url.drivername != "sqlite" or b"secret" not in Path(store.url.database).read_bytes()


def test_a_chain_that_has_lost_a_link_is_refused_and_not_cut_short(store):
    context = store(calls.ReadContext("a", first := store.respond("one")))
    store(calls.DeleteResponse("a", first))
    store(calls.SaveResponse("a", new_key(), "second", context.parent, None, None, b"[]", b'{"output":[]}'))
    with pytest.raises(Refusal, match="earlier response of this chain was deleted"):
        store.history("second")


def test_an_id_that_is_used_again_means_the_latest_and_changes_no_chain(store):
    child = store.respond("two", store.respond("one", name="mine"))
    store.respond("other", name="mine")
    assert (store.history("mine"), store.history(child)) == (["other"], ["one", "two"])


def test_a_conversation_lasts_while_it_changes_and_has_no_id_twice(store):
    item = b'[{"id": "mine", "role": "user", "content": "one"}]'
    store(calls.CreateConversation("a", "talk", b"{}", item))
    store.now += RETENTION - 1
    assert json.loads(store(calls.AddItems("a", "talk", item)))["first_id"] != "mine"
    store.now += RETENTION - 1
    store.respond("two", conversation="talk")
    store.sweep()
    assert [each[0]["text"] for each in store.history(conversation="talk")] == ["one", "one", "two"]
    store.now += RETENTION
    store.sweep()
    assert not store.filled_tables()


def advance(ticket, first, last):
    events = b"".join(event("delta", number) for number in range(first, last + 1))
    return calls.Record("", [calls.Advance(ticket, "weights", last, events, b'[{"at":%d}]' % last)], [])


def test_only_a_jobs_latest_claim_writes_and_the_next_gets_all_that_was_stored(store):
    key = store.respond("one", task=b"task")
    [first] = store(calls.Claim("", "silent", [], 5)).responses
    assert store(advance(first.ticket, 1, 3)) == store(advance(first.ticket, 1, 3)) == []
    store.now += 9
    store.run(jobs.release_silent, 10)
    assert not store(calls.Claim("", "other", [], 5)).responses
    store.now += 2
    store.run(jobs.release_silent, 10)
    [second] = store(calls.Claim("", "other", [], 5)).responses
    assert (second.task, second.weights, second.pieces, second.events.count(b"data:")) == (
        b"task",
        "weights",
        b'[{"at":3}]',
        4,
    )
    assert (
        store(advance(first.ticket, 4, 9))
        == store(calls.Claim("", "silent", [first.ticket])).lost
        == [first.ticket]
    )
    store(advance(second.ticket, 4, 5))
    news = store(calls.ReadEvents("", [(key, 2), (key, 5), ("other", -1)]))
    assert news == [(b"".join(event("delta", n) for n in (3, 4, 5)), 5, False), (b"", 5, False), None]

    [third] = store(calls.Claim("", "other", [], 5)).responses
    store.now += jobs.RESPONSE_SECONDS
    store.run(jobs.fail_overdue)
    [(events, last, has_ended)] = store(calls.ReadEvents("", [(key, 5)]))
    assert b"not ended within 24 hours" in events and (last, has_ended) == (7, True)
    assert store(advance(third.ticket, 6, 6)) == [third.ticket]


def test_a_line_gets_one_row_and_each_tenants_batches_get_a_turn(store):
    for tenant, count in ("a", 6), ("b", 1):
        store(calls.BeginFile(tenant, tenant))
        store(calls.EndFile(tenant, tenant, "in", "batch", 9, 60))
        for number in range(count):
            store(calls.CreateBatch(tenant, f"{tenant}{number}", tenant, b"{}", 60, 60))
            spans = [calls.Span(tenant, "/score", 0, 0, 0, position, 2) for position in (0, 2)]
            store.run(lambda t, spans=spans: batches.start(t, batches.next_due(t), spans, 4, None))
    parts = store(calls.Claim("", "one", [], 0, 8, busy=("a1",))).parts
    assert [each.batch for each in parts] == ["a0", "b0", "a2", "a3"]
    for _ in range(2):
        store(calls.Record("", [], [calls.Results(parts[0].ticket, [(1, b"row", False)], False)]))
    store(calls.Claim("", "one", []))
    again = store(calls.Claim("", "two", [], 0, 1)).parts[0]
    store(calls.Record("", [], [calls.Results(parts[0].ticket, [(0, b"late", False)], True)]))
    assert (again.span, again.done) == (parts[0].span, [1])
    assert json.loads(store(calls.GetBatch("a", "a0")))["request_counts"] == {
        "total": 4,
        "completed": 1,
        "failed": 0,
    }


def test_large_events_reach_their_readers_in_turn_and_hold_up_no_small_ones(store, monkeypatch):
    large, small = store.respond("a", task=b"task"), store.respond("b", task=b"task")
    store(advance(store(calls.Claim("", "one", [], 1)).responses[0].ticket, 1, 100))
    monkeypatch.setattr(streams, "_MOST_BYTES", 1000)
    news = store(calls.ReadEvents("", [(large, 0), (large, 0), (small, -1)]))
    assert [each.last for each in news] == [100, 0, 0] and b"response.created" in news[2].events


def test_a_running_release_stores_on_until_a_newer_one_changes_those_tables(store):
    def migrate(statement):
        with engine_for(store.url).begin() as connection:
            connection.execute(text(statement))

    name = store.respond("one")
    migrate(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'")
    assert store.history(store.respond("two", name)) == ["one", "two"]
    migrate(f"UPDATE {schema.storage_format.name} SET number = 99")
    with pytest.raises(Refusal, match="A newer release"):
        store.sweep()


def test_a_dump_of_the_third_format_opens_whole(store):
    """It is of a server that was killed. Every later release has to pass this, by its migrations."""
    load_dump(store.url, 3)
    response = json.loads(store(calls.GetResponse("default", "second")))
    assert (response["previous_response_id"], store.history("second", tenant="default")[0]) == (
        "first",
        "w5 \0 東京",
    )
    conversation = json.loads(store(calls.GetResponse("default", "talk")))["conversation"]["id"]
    assert len(store.history(conversation=conversation, tenant="default")) == 3
    [file] = json.loads(store(calls.ListFiles("default", None, paging := calls.Paging(None, 9, True))))[
        "data"
    ]
    [batch] = json.loads(store(calls.ListBatches("default", paging)))["data"]
    assert (batch["input_file_id"], batch["request_counts"]) == (
        file["id"],
        {"total": 3, "completed": 1, "failed": 1},
    )
    store.now = 4e9
    store.run(jobs.release_silent, 10)
    _, [job], [part] = store(calls.Claim("", "later", [], 1, 1))
    assert (part.span.count, sorted(part.done)) == (3, [0, 1]) and msgspec.json.decode(job.task, type=Task)
    assert msgspec.json.decode(job.pieces, type=list[Piece])[0].tokens and b"output_text.delta" in job.events


def test_every_call_has_a_handler():
    assert {*HANDLERS, calls.WritePiece, calls.ReadRange} == set(calls.Call.__subclasses__())
