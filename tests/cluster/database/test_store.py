"""What a server keeps, in SQLite and in PostgreSQL."""

import stat
import time
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from msgspec.structs import replace
from sqlalchemy import inspect, text

from podline.cluster.config.pools import Files
from podline.cluster.config.revision import Chips, Recipe
from podline.cluster.database import schema, store, usage
from podline.cluster.database.connection import engine_for, url_for
from podline.cluster.database.store import Database
from podline.cluster.state.catalog import StoredConfig
from podline.cluster.state.desired import Tuning
from podline.cluster.state.usage import UsageRow
from podline.runner.errors import SetupError
from podline.workers.config.generation import GenerationDefaults
from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.admin_tasks import AdapterTask, Arrays, WeightsTask
from podline.workers.protocol.replica_messages import Refusal
from podline.workers.sources.pins import Pin
from podline.workers.sources.source import ModelSource
from support.clusters.client import together
from support.dumps import load_dump
from support.postgres import PASSWORD

# The dumps hold these values, so they never change.
PINS = (
    (Pin("config.json", 7, "c0ffee"),),
    (Pin("model.safetensors", 1 << 40, "f00d", 1_700_000_000_000_000_001),),
)
HUB = ModelSource("org/model", "abc123", None, "/downloads", *PINS)
FOLDER = ModelSource("~/step-200", None, Path("/home/grüße/step-200"), None, *PINS)
ADAPTER = AdapterTask("sql'; DROP TABLE podline_adapters; --", FOLDER, "d1", "chat", id=0)
SETTINGS = {"model": "org/model", "served_model_name": ["chat"], "chat_template": "\0 \ud800 %s :x 東京"}
CHAT = Recipe(
    SETTINGS | {"prefill": {"replicas": "1:2", "pp": 2}, "decode": {}, "tpu": "v6e-8"},
    Files(HUB, FOLDER, HUB, GenerationDefaults(temperature=0.5, eos_token_id=[2])),
    (ADAPTER,),
    {Role.PREFILL: Chips("v6e-8", 16), Role.DECODE: Chips("v6e-8", 8)},
    1,
    "release",
    "build",
)
EMBED = Recipe(
    {"model": "embed", "replicas": "0:2"},
    Files(FOLDER, generation=GenerationDefaults()),
    (),
    {Role.BOTH: Chips("", 1)},
    2,
)
FIRST, SECOND = StoredConfig(1, None, [CHAT]), StoredConfig(2, 1, [EMBED, CHAT])
TUNING = Tuning(WeightsTask(FOLDER, 3, id=0), {ADAPTER.name: ADAPTER}, {"flagged": "d0 org/flagged"})
BASE = "88083ae1edf9"


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    given = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return url_for(given or "sqlite:///a #folder/state.db", "any", str(tmp_path))


def run(url, owner, server="podline@127.0.0.1:8000"):
    (database := Database(url, server)).owner = owner
    return database


def filled(url):
    (database := run(url, "first")).claim(fresh=False)
    database.save({}, FIRST, "launch")
    database.save({("chat", BASE): TUNING}, SECOND, "launch")
    return database


def tuning_in(database):
    weights, adapters, modules = database.tuning("chat", BASE)
    return Tuning(
        weights and replace(weights, id=0), {n: replace(a, id=0) for n, a in adapters.items()}, modules
    )


def content_of(url):
    with engine_for(url).connect() as connection:
        tables = sorted(inspect(connection).get_table_names())
        return {table: connection.execute(text(f"SELECT * FROM {table}")).all() for table in tables}


def test_the_next_run_finds_all_that_was_acknowledged(url):
    filled(url)
    assert (later := run(url, "second")).claim(fresh=False) == ("launch", SECOND)
    assert (later.config(1), later.config(3), tuning_in(later)) == (FIRST, None, TUNING)
    assert later.tuning("chat", "other weights") == later.tuning("embed", BASE) == (None, {}, {})


def test_the_next_run_knows_that_arrays_are_due(url):
    due = Tuning(WeightsTask(FOLDER, 5, "step-9", Arrays(files_version=3, names="d"), id=0), {}, {})
    filled(url).save({("chat", BASE): due}, SECOND, "launch")
    (later := run(url, "second")).claim(fresh=False)
    assert tuning_in(later) == due


def test_a_dump_of_the_first_format_opens_whole(url):
    """Every later release has to pass this, by its migrations."""
    load_dump(url, 1)
    database = run(url, "later")
    assert database.claim(fresh=False) == ("launch", SECOND)
    assert (database.config(1), tuning_in(database), CHAT.base) == (FIRST, TUNING, BASE)


def test_a_config_keeps_its_tenants(url):
    tenants = Tenant("a", ("0" * 64,), 2.5, 10, (), -1, "shared", True), Tenant("b", models=("chat",))
    filled(url).save({}, config := SECOND._replace(tenants=tenants), "launch")
    assert run(url, "second").claim(fresh=False) == ("launch", config)


def test_usage_adds_up_over_ingresses_counts_a_row_once_and_outlasts_everything(url, monkeypatch):
    earlier, row = filled(url), UsageRow("'; --", "chat", "2027-01-31", 1, 1 << 40, 2, 3)
    (later := run(url, "second")).claim(fresh=True)
    for ingress, sent in ("a", row), ("a", row), ("a", row._replace(output_tokens=1)), ("b", row):
        earlier.write_usage(ingress, [sent, next_day := row._replace(day="2027-02-01", requests=0)])
    run(url, "theirs", "another server").write_usage("a", [row])
    later.forget_run()
    assert later.read_usage("2027-01-01", "2027-01-31") == [UsageRow(*row[:3], 2, 1 << 41, 4, 6)]
    assert [each.day for each in later.read_usage("2027-01-31", "2027-02-01")] == [row.day, next_day.day]
    later.write_usage("a", [row._replace(model="other")])
    assert later.read_usage(row.day, row.day, by_model=False) == [
        UsageRow(row.tenant, "", row.day, 3, 3 << 40, 6, 9)
    ]
    monkeypatch.setattr(usage, "MOST_ROWS", 1)
    with pytest.raises(Refusal, match="Ask for fewer"):
        later.read_usage("2027-01-31", "2027-02-01")


def test_the_migrations_make_the_tables_that_the_code_expects(url):
    together([lambda name=name: run(url, name, name).claim(fresh=False) for name in "ab"])
    with engine_for(url).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []


def test_a_newer_format_is_refused_and_left_as_it_is(url):
    filled(url)
    with engine_for(url).begin() as connection:
        connection.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'"))
    before = content_of(url)
    with pytest.raises(SetupError, match="format 99, from a newer release of Podline"):
        run(url, "older").claim(fresh=True)
    assert content_of(url) == before


def test_an_earlier_run_writes_nothing_while_a_later_one_lives(url, monkeypatch):
    earlier = filled(url)
    (later := run(url, "second")).claim(fresh=False)
    for change in earlier.forget_run, lambda: earlier.save({("chat", BASE): Tuning(None, {}, {})}):
        with pytest.raises(Refusal, match="A later start of this server has taken its database over"):
            change()
    assert tuning_in(later) == TUNING
    monkeypatch.setattr(store, "LEASE_SECONDS", 0)
    earlier.beat()


def test_an_earlier_run_writes_nothing_once_a_later_one_has_migrated(url):
    earlier = filled(url)
    with engine_for(url).begin() as connection:
        connection.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'"))
    before = content_of(url)
    with pytest.raises(Refusal, match="format 99"):
        earlier.forget_run()
    assert content_of(url) == before


def test_servers_that_share_a_database_see_and_delete_only_their_own(url):
    ours, theirs = filled(url), run(url, "theirs", "podline@127.0.0.1:8001")
    assert theirs.claim(fresh=True) == ("", None) and tuning_in(theirs) == (None, {}, {})
    theirs.forget_run()
    assert (ours.config(2), tuning_in(ours)) == (SECOND, TUNING)


def test_an_orderly_end_forgets_what_its_own_run_has_served_and_fresh_forgets_all(url):
    filled(url)
    (other_model := run(url, "second")).claim(fresh=False)
    other_model.save({("other", "base"): TUNING})
    other_model.forget_run()
    third = run(url, "third")
    assert third.claim(fresh=False) == ("", None)
    assert (tuning_in(third), third.tuning("other", "base")) == (TUNING, (None, {}, {}))
    third.claim(fresh=True)
    assert tuning_in(third) == (None, {}, {})


def test_a_change_that_the_caller_has_given_up_on_is_not_made_later(url, monkeypatch):
    database = filled(url)
    monkeypatch.setattr(store, "DATABASE_SECONDS", 1.5)
    with engine_for(url).begin() as other:
        other.execute(text("UPDATE podline_servers SET seen_at = seen_at"))
        with pytest.raises(Refusal, match="gave no answer") as raised:
            database.forget_run()
    monkeypatch.undo()
    time.sleep(0.3)  # for its thread to get the lock
    assert raised.value.status == 503 and tuning_in(database) == TUNING and not database.fault


def test_a_database_that_is_away_is_named_without_its_password(postgres):
    database = filled(url_for(postgres.new_database().replace("postgresql:", "postgres:"), "any", "/"))
    with postgres.away(), pytest.raises(Refusal, match=r"127\.0\.0\.1.* can't be used: connection failed"):
        database.beat()
    assert PASSWORD not in database.fault
    database.beat()


def test_each_server_has_a_default_file_that_only_its_owner_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for server in "podline@127.0.0.1:8000", "podline@127.0.0.1:8001", "../x@[::1]:8000":
        run(url_for(None, server, "/"), "first", server).claim(fresh=False)
    files = list((tmp_path / "podline").iterdir())
    assert [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "podline", *files)] == [0o700] + 3 * [
        0o600
    ]


def test_a_file_that_has_gone_or_is_no_database_is_named_and_not_replaced(tmp_path):
    database = filled(url := url_for("sqlite:///state.db", "any", str(tmp_path)))
    (file := tmp_path / "state.db").unlink()
    with pytest.raises(Refusal, match=r"state\.db can't be used"):
        database.beat()
    file.write_text(notes := "my notes " * 100)
    with pytest.raises(Refusal, match="not a database"):
        run(url, "second").claim(fresh=True)
    assert file.read_text() == notes


@pytest.mark.parametrize(
    "given", ["sqlite://", "sqlite://host/file", "mysql://u:hunter2@h/d", "postgresql://u:hunter2@h:x/d"]
)
def test_a_bad_url_is_refused_without_being_shown(given):
    with pytest.raises(SetupError, match="--database must be") as raised:
        url_for(given, "any", "/")
    assert "hunter2" not in str(raised.value)
