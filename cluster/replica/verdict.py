"""Whether a replica's numbers are right, by its own probe and by its peers' records. It reads no clock.

Every replica applies the same rules to the same records, so they agree on who is out with no controller.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from podline.cluster.state.records import WAITING, Record, State, Vote
from podline.runner.config import StageConfig
from podline.workers.driver.prober import Reading

# For logprobs, and then for a pooling model. docs/resilience.md has the gaps that these lie between.
_FLOAT32, _BFLOAT16, _NARROW, _NARROW_ACTIVATIONS = (0.01, 0.005), (0.3, 0.08), (0.5, 0.15), (1.0, 0.3)


class Verdict(NamedTuple):
    fault: str = ""  # why it is out
    is_open: bool = False  # Votes that are still to come may decide it.


def tolerance_of(config: StageConfig) -> float:
    """It goes by the narrowest of the replica's numbers."""
    quantization = config.model.quantization
    if quantization and quantization.activations:
        tolerances = _NARROW_ACTIVATIONS
    elif quantization or config.kv_dtype:
        tolerances = _NARROW
    else:
        tolerances = _FLOAT32 if config.dtype == "float32" else _BFLOAT16
    return tolerances[bool(config.model.pooling)]


def gap(ours: ArrayLike, theirs: ArrayLike) -> float:
    """A median, since rounding can send a token to another expert, which moves a few numbers far."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return math.inf
    return float(np.median(np.abs(ours - theirs))) if ours.size else 0.0


def own_gaps(reading: Reading, first: Vote | None) -> dict[str, float]:
    """What needs no peer, each under the words for its failure. `first` is its vote on the same weights."""
    signatures = reading.signatures
    if not np.isfinite(signatures).all():
        return {"its scores are not numbers": math.inf}
    gaps = {"its ranks disagree": max(gap(signatures[0], each) for each in signatures)}
    if reading.decoded is not None and reading.rescored is not None:
        gaps["its decode disagrees with its prefill"] = max(map(gap, reading.decoded, reading.rescored))
    if first:
        gaps["its numbers have drifted from its first"] = max(gap(first.numbers, each) for each in signatures)
    return gaps


def judge(own: Record, peers: Sequence[Record], tolerance: float, may_wait: bool) -> Verdict:
    """`peers` are the model's other living replicas. A replica that has no rival is never out by this."""
    assert own.vote
    mine = own.vote
    votes = [(each, each.vote) for each in (own, *peers) if each.vote and each.vote.subject == mine.subject]

    def camp_of(vote: Vote) -> list[tuple[Record, Vote]]:
        return [(each, other) for each, other in votes if gap(vote.numbers, other.numbers) <= tolerance]

    def strength(vote: Vote) -> tuple[int, bool, bool, str]:
        """A tie goes to those that have served. The id only makes two of those decide alike."""
        camp = camp_of(vote)
        accepted = [each.id for each, other in camp if other.is_accepted]
        return len(camp), bool(accepted), bool(vote.numbers), max(accepted, default="")

    def loss_to(rival: Vote, whom: str) -> Verdict:
        names = ", ".join(sorted(each.id for each, _ in camp_of(rival)))
        size = describe_gap(gap(mine.numbers, rival.numbers), tolerance)
        return Verdict(f"its numbers differ from those of {whom}{names}{size}")

    # A wrong layout is wrong alike on all its replicas, so their number must not count.
    if proven := [(each, vote) for each, vote in votes if vote.is_accepted]:
        builds = {each.build for each, _ in proven}
        if own.build not in builds and not strength(mine)[1]:
            return loss_to(proven[0][1], "another revision's ")
        votes = [(each, vote) for each, vote in votes if each.build in builds or strength(vote)[1]]

    awaited = may_wait * sum(_is_about_to_vote(each, own.build, mine) for each in peers)
    rivals = [vote for _, vote in votes if gap(mine.numbers, vote.numbers) > tolerance]
    if own.state == State.READY:  # It yields only to replicas that can take its requests.
        rivals = [vote for vote in rivals if any(each.state == State.READY for each, _ in camp_of(vote))]
    rival, allies = max(rivals, key=strength, default=None), len(camp_of(mine))
    if rival is None or strength(mine) > strength(rival):
        return Verdict(is_open=bool(awaited) and allies == 1 and not mine.is_accepted)
    if awaited and allies + awaited >= len(camp_of(rival)):
        return Verdict(is_open=True)
    return loss_to(rival, "")


def describe_gap(size: float, tolerance: float) -> str:
    return f" (a gap of {size:.2g}, where {tolerance:g} is allowed)" if math.isfinite(size) else ""


def _is_about_to_vote(peer: Record, build: str, mine: Vote) -> bool:
    if peer.build != build or peer.is_faulty or peer.detail.startswith(WAITING):
        return False
    is_behind = peer.vote is None or peer.vote.weights_version < mine.weights_version
    return is_behind and peer.state in (State.STARTING, State.READY)
