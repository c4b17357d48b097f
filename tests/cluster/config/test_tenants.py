import hashlib

import pytest
import yaml

from podline.cluster.config.file import read_config_text
from podline.cluster.config.parsing import build_config, parse_config
from podline.cluster.config.tenants import as_written, describe_tenant_changes
from podline.cluster.ingress.keys import Keys
from podline.runner.errors import SetupError
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.replica_messages import Refusal

ONE, TWO = (hashlib.sha256(key).hexdigest() for key in (b"one", b"two"))
DIGITS = "0123" * 15 + "1e23"  # which YAML could take for a number


def read(text):
    return build_config(read_config_text(text.encode(), "file"), print)


def test_a_file_gives_the_same_tenants_however_it_is_typed():
    config = read(f"""
models: [{{model: a}}, {{model: b}}]
tenants:
  - {{name: 007, key_sha256: {DIGITS}, models: a, weight: 0.5, tokens-per-minute: 500, monitors: yes}}
  - name: search
    key-sha256: [{ONE.upper()}, " {ONE}", {TWO}]
    highest-priority: -2
""")
    assert config.tenants == (
        Tenant("007", (DIGITS,), 0.5, 500, ("a",), monitors=True),
        Tenant("search", (ONE, TWO), highest_priority=-2),
    )
    assert not any(each.tenants or "tenants" in each.settings for each in config.models)
    written = yaml.safe_dump({"model": "a", "tenants": list(map(as_written, config.tenants))})
    assert read(written).tenants == config.tenants


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        ([], "`tenants` is empty"),
        (None, "`tenants`: Input should be a valid"),
        (["hunter2"], "In entry 1 of `tenants`: each entry must have keys"),
        ([{"name": "a"}], "In entry 1 of `tenants`, key-sha256: Field required"),
        ([{"name": "a", "key-sha256": "hunter2"}], "key-sha256: each must be the 64 hex digits"),
        ([{"name": "a", "key-sha256": hashlib.sha256(b"").hexdigest()}], "digest of an empty key"),
        ([{"name": "a", "key": "hunter2"}], "There is no option 'key'"),
        ([{"name": "a\n", "key-sha256": ONE}], "name: it must be"),
        ([{"name": "admin", "key-sha256": ONE}], "name of the admin key"),
        ([{"name": "a", "key-sha256": ONE, "weight": 0}], "weight: Input should be greater"),
        (
            [{"name": "a", "key-sha256": ONE, "models": ["chta"]}],
            "'chta', which isn't served. The nearest is chat",
        ),
        (2 * [{"name": "a", "key-sha256": []}], "Two of `tenants` are named 'a'"),
        ([{"name": name, "key-sha256": ONE} for name in "ab"], "'a' and 'b' have the same key"),
    ],
)
def test_a_fault_is_named_and_no_key_is_shown(tenants, cause):
    with pytest.raises(SetupError) as raised:
        parse_config({"model": "chat", "tenants": tenants})
    assert cause in str(raised.value) and "hunter2" not in str(raised.value)


def test_tenants_belong_to_the_whole_server():
    with pytest.raises(SetupError, match="tenants holds for the whole server"):
        parse_config({"models": [{"model": "a", "tenants": [{"name": "a", "key-sha256": ONE}]}]})


def test_a_change_is_put_in_words():
    old, new = [Tenant("a", (ONE,)), Tenant("b")], [Tenant("a", (TWO,), models=("chat",)), Tenant("c")]
    assert list(describe_tenant_changes(old, new)) == [
        f"tenant a: key {TWO[:8]}… is added",
        f"tenant a: key {ONE[:8]}… is revoked",
        "tenant a: models goes from unset to [chat]",
        "tenant c: is added",
        "tenant b: is removed, and its keys are revoked",
    ]


def test_each_api_key_is_a_tenant_until_the_config_lists_some():
    assert Keys(parse_config({"model": "m", "api-key": "one"})).check_key(b"one").name == "default"
    keys, reordered = (
        Keys(parse_config({"model": "m", "api-key": each})) for each in (["one", "two"], ["two", "one"])
    )
    one, two = keys.check_key(b"one"), keys.check_key(b"two")
    assert one == reordered.check_key(b"one") and one.name != two.name and ONE[:6] not in one.name
    assert keys.shows_sums_to(None) and not keys.shows_tenants_to(one)
    keys.follow((Tenant("listed", (TWO,)),))
    assert (keys.find(b"one"), keys.find(b"two").name, keys.shows_sums_to(keys.find(b"two"))) == (
        None,
        "listed",
        False,
    )


def test_a_server_that_only_its_tenants_close_is_never_opened():
    keys = Keys(parse_config({"model": "m", "tenants": [{"name": "suspended", "key-sha256": []}]}))
    keys.follow(())
    with pytest.raises(Refusal, match="valid API key"):
        keys.check_key(b"")
