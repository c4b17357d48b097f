"""`models:` in a config, and what a change of one's settings means for its replicas and requests."""

from dataclasses import replace

import pytest

from podline.cluster.cli.flags import config_from
from podline.cluster.config.parsing import parse_config, refuse_misread_ranges
from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Chips, Recipe
from podline.cluster.control.changes import describe_changes
from podline.cluster.state.desired import DesiredState
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import Role

FILE = """
max-model-len: 2k
replicas: 2
port: 8001
models:
  - {model: org/chat, served_model_name: chat, prefill: "pp=2", decode: {replicas: 1:4}}
  - model: org/embed
    replicas: 0:2
    max-model-len: 512
  - {model: org/third, max-model-len: null}
"""


def test_keys_beside_the_models_are_their_defaults_and_a_flag_wins_over_those(tmp_path):
    (file := tmp_path / "config.yaml").write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    config = config_from(["--config", str(file), "--replicas", "3"], print)
    found = [(each.names, each.max_model_len, each.settings.get("replicas")) for each in config.each_model]
    assert found == [(["chat"], 2000, None), (["org/embed"], 512, "0:2"), (["org/third"], None, "3")]
    assert config.port == 8001 and config.each_model[0].settings["decode"] == {"replicas": "1:4"}


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([], "must be a list of one or more entries"),
        (["org/chat"], "must be a list of one or more entries"),
        ([{"model": "a"}] * 257, "has 257 entries, and the most is 256"),
        ([{"model": "a"}, {"replicas": 2}], "In entry 2 of `models`: No model is given"),
        (
            [{"model": "a", "replica": 2}],
            "In entry 1 of `models`: There is no option 'replica'. The nearest is replicas",
        ),
        ([{"model": "a", "api-key": "k"}], "api-key holds for the whole server"),
        ([{"model": "a", "replicas": 0}], "1 <= MAX"),
        ([{"model": "a"}, {"model": "b", "served-model-name": ["c", "a"]}], "Two of `models` answer to 'a'"),
        ([{"model": "a"}, {"model": "b", "enable-lora": True, "lora-modules": "a=/x"}], "answer to 'a'"),
    ],
)
def test_a_fault_names_its_entry(models, message):
    with pytest.raises(SetupError, match=message):
        parse_config({"models": models})


def test_a_range_that_ray_has_misread_is_refused_in_an_entry_too():
    with pytest.raises(SetupError, match="the range 2:8"):
        refuse_misread_ranges({"models": [{"model": "a", "replicas": 128}]})


@pytest.fixture
def recipe_of(tiny_settings):
    def recipe_of(**changes):
        config = parse_config(
            tiny_settings | {"served_model_name": "m", "max_model_len": 256, "api_key": "secret"} | changes
        )
        return Recipe.of(config, Pools.of(config)).numbered(1)

    return recipe_of


@pytest.mark.parametrize(
    ("changes", "shares_replicas", "takes_streams_over"),
    [
        ({"tool_call_parser": "hermes", "served_model_name": "n", "max_queued_requests": 1}, True, True),
        ({"replicas": "0:1"}, True, True),
        ({"pipeline_parallel_size": 2, "max_num_seqs": 2}, False, True),
        ({"prefill": "pp=1", "decode": "tp=2", "max_model_len": 512}, False, True),
        ({"max_model_len": 128}, False, False),
        ({"max_logprobs": 1}, False, False),
        ({"dtype": "bfloat16"}, False, False),
        ({"kv_cache_dtype": "int8"}, False, False),
        ({"quantization": "int8"}, False, False),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, False, False),
    ],
)
def test_what_a_change_restarts_and_whether_streams_cross_it(
    recipe_of, changes, shares_replicas, takes_streams_over
):
    old, new = recipe_of(), recipe_of(**changes)
    assert (new.build == old.build, new.resolve().covers(old.resolve())) == (
        shares_replicas,
        takes_streams_over,
    )
    assert new.base == old.base and "secret" not in repr(new)


def test_another_release_is_another_revision_with_other_replicas(recipe_of):
    current = recipe_of()
    earlier = replace(current, release="earlier", build="theirs")
    assert current.numbered(2, current) is current and current.numbered(2, earlier).number == 2
    lines = describe_changes({"m": earlier}, {"m": current}, {"m": DesiredState()}, None, can_grow=True)
    assert lines == ["m: gets another release of Podline", "m: its replicas are replaced, one at a time"]


@pytest.mark.parametrize(
    ("replicas", "free", "warning"),
    [(1, 8, None), (1, 4, "requests PAUSE"), (2, 0, "stops before its successor")],
)
def test_a_want_of_spare_chips_is_told_beforehand(recipe_of, replicas, free, warning):
    old, new = (
        replace(recipe_of(replicas=replicas, max_num_seqs=n), chips={Role.BOTH: Chips("v6e-8", 8)})
        for n in (2, 3)
    )
    _, _, *more = describe_changes(
        {"m": old}, {"m": new}, {"m": DesiredState()}, {"v6e-8": free}, can_grow=True
    )
    assert [warning in line and "within 600 s" in line for line in more] == [True] * bool(warning)
