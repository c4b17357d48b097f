"""Who is out, by a probe's numbers and the records of peers."""

from dataclasses import replace

import numpy as np
import pytest

from podline.cluster.replica.verdict import gap, judge, own_gaps
from podline.cluster.state.records import WAITING, Record, State, Vote
from podline.workers.config.replica_spec import Role
from podline.workers.driver.prober import Reading

RIGHT, WRONG, OTHER, NONE = (1.0, 2.0, 3.0), (2.0, 3.0, 4.0), (7.0, 8.0, 9.0), ()
TOLERANCE = 0.1


def new(numbers, build="a", version=0, kind="kind"):
    vote = None if numbers is None else Vote(kind, version, numbers)
    return Record("", Role.BOTH, build=build, vote=vote)


def serving(numbers, **options):
    record = new(numbers, **options)
    return replace(record, state=State.READY, vote=record.vote._replace(is_accepted=True))


def out(numbers, **options):
    return replace(new(numbers, **options), state=State.FAILED, is_faulty=True)


def fates(*records, may_wait=True):
    """Of those that have voted and are not out already."""
    records = [replace(each, id=str(number)) for number, each in enumerate(records)]
    verdicts = [
        judge(own, [each for each in records if each is not own], TOLERANCE, may_wait)
        for own in records
        if own.vote and not own.is_faulty
    ]
    return " ".join("out" if each.fault else "waits" if each.is_open else "in" for each in verdicts)


CASES = {
    "alone": ([new(RIGHT)], "in"),
    "one of three": ([new(RIGHT), new(WRONG), new(RIGHT)], "in out in"),
    "one of three that serve": ([serving(RIGHT), serving(RIGHT), serving(WRONG)], "in in out"),
    "two newcomers that differ": ([new(RIGHT), new(WRONG)], "out out"),
    "a third settles that": ([out(RIGHT), out(WRONG), new(RIGHT)], "in"),
    "a tie goes to the one that serves": ([serving(WRONG), new(RIGHT)], "in out"),
    "the replacement breaks it": ([serving(WRONG), out(RIGHT), new(RIGHT)], "in in"),
    "and then takes over": ([serving(WRONG), out(RIGHT), serving(RIGHT)], "out in"),
    "a rebuilt one keeps its right": ([replace(serving(RIGHT), state=State.STARTING), out(WRONG)], "in"),
    "of three that differ one stays": ([serving(RIGHT), serving(WRONG), serving(OTHER)], "out out in"),
    "a new layout that agrees": ([serving(RIGHT), new(RIGHT, "b")], "in in"),
    "a wrong layout has no votes": (
        [serving(RIGHT), new(RIGHT), out(WRONG, build="b"), out(WRONG, build="b"), new(WRONG, "b")],
        "in in out",
    ),
    "other answers": ([serving(RIGHT), new(WRONG, "b", kind="another")], "in in"),
    "older weights are no rival": ([serving(RIGHT, version=1), new(WRONG)], "in in"),
    "no numbers anywhere": ([serving(NONE, version=1)] * 2 + [new(NONE, version=1)], "in in in"),
    "no numbers on one of two": ([serving(RIGHT, version=1), serving(NONE, version=1)], "in out"),
    "a peer is starting": ([new(RIGHT), new(None)], "waits"),
    "a rebuilt one waits for nobody": ([replace(serving(RIGHT), state=State.STARTING), new(None)], "in"),
    "it could break a tie": ([new(RIGHT), new(WRONG), new(None)], "waits waits"),
    "it could not": ([serving(RIGHT)] * 3 + [new(WRONG), new(None)], "in in in out"),
    "an ally is enough": ([serving(RIGHT), new(RIGHT), new(None)], "in in"),
    "a peer waits for chips": ([new(RIGHT), replace(new(None), detail=f"{WAITING} None is free.")], "in"),
    "a peer has yet to probe an update": (
        [serving(RIGHT, version=1), serving(WRONG, version=1), serving(OTHER)],
        "waits in in",
    ),
}


@pytest.mark.parametrize(("records", "expected"), CASES.values(), ids=CASES)
def test_replicas_judge_themselves(records, expected):
    assert fates(*records) == expected


def test_the_wait_for_peers_ends():
    assert fates(new(RIGHT), new(None), may_wait=False) == "in"
    assert fates(serving(RIGHT), new(WRONG), new(None), may_wait=False) == "in out"


def test_a_few_far_numbers_are_no_gap_and_one_that_is_none_is():
    assert gap([1, 2, 3, 4, 5], [1, 2, 3, 40, 50]) == 0
    assert gap([1, 2, 3], [1, 2, np.nan]) == np.inf


@pytest.mark.parametrize(
    ("signatures", "decoded", "words"),
    [
        ([RIGHT, RIGHT], [RIGHT, RIGHT], []),
        ([RIGHT, RIGHT], [RIGHT, WRONG], ["decode"]),
        ([RIGHT, WRONG], [RIGHT, RIGHT], ["ranks", "drifted"]),
        ([WRONG, WRONG], [RIGHT, RIGHT], ["drifted"]),
        ([RIGHT, (1, 2, np.inf)], [RIGHT, RIGHT], ["not numbers"]),
    ],
)
def test_a_replica_checks_itself(signatures, decoded, words):
    reading = Reading(np.array(signatures), np.array(decoded), np.array([RIGHT, RIGHT]))
    failed = [text for text, size in own_gaps(reading, serving(RIGHT).vote).items() if size > TOLERANCE]
    assert len(failed) == len(words) and all(word in text for word, text in zip(words, failed, strict=True))
