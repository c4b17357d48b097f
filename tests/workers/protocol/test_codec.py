"""Every message comes back as it went, and no damage to one gives anything but a BadMessage."""

import contextlib
import hashlib
import re
from importlib.metadata import version
from pathlib import Path
from types import get_original_bases
from typing import get_args

import ml_dtypes
import msgspec
import numpy as np
import pytest

from podline.cluster.config.pools import Files
from podline.cluster.config.revision import Chips, Recipe
from podline.cluster.state import calls, storage_calls
from podline.cluster.state.catalog import Catalog, Config, Listing, Outline, PoolOutline, Rollout
from podline.cluster.state.desired import DesiredState, Tuning
from podline.cluster.state.history import History
from podline.cluster.state.records import Record, Report, State, SyncStatus
from podline.cluster.state.usage import UsageRow
from podline.runner.batching import plan
from podline.runner.batching.plan import EncoderWork, Encoding, PlacedImage
from podline.runner.config import LayerRun
from podline.runner.kv.spec import Reach
from podline.workers.config.replica_spec import Role
from podline.workers.protocol import admin_tasks as admin
from podline.workers.protocol import kv_tiers as tiers
from podline.workers.protocol import kv_transfer as kv
from podline.workers.protocol import replica_messages as replica
from podline.workers.protocol import stage_messages as stage
from podline.workers.protocol import work
from podline.workers.protocol.codec import VERSION, BadMessage, Codec
from podline.workers.protocol.link import Endpoint
from podline.workers.protocol.wires import DRIVER_END, INGRESS_END, PEER_END, MetricsShare
from podline.workers.sources.source import ModelSource
from support.damage import Trap, damaged

IDS = np.arange(6, dtype=np.int32)
SOURCE = ModelSource("org/model", "abc", Path("/models/one"))
ADAPTER, WEIGHTS = admin.AdapterTask("a", SOURCE, "digest"), admin.WeightsTask(SOURCE, 2)
HOLDER = stage.Holder(stage.HostId(0, 1), "host:1", 2, 0, range(3), 0, 1)
GEOMETRY = kv.Geometry("model", 0, "int8", "native", "layouts", 16, (LayerRun((0, 1), Reach(), 2, 2),))
TICKET = kv.KVTicket(GEOMETRY, (HOLDER,), 40)
TRANSFER = kv.arrange_transfer(TICKET, [HOLDER], {Reach(): range(3)})
FILED = tiers.Filed("a/b/c", (tiers.Tile(range(2), range(1, 2)),))
SAMPLING = plan.Sampling(
    0.5, seed=2**64 - 1, controls=plan.Controls(logit_bias={3: 1.0}, bad_words=((1, 2),))
)
LOGPROBS = plan.Logprobs(IDS.reshape(2, 3), np.ones((2, 3), np.float32), IDS[:2])
WORK = work.Work(
    IDS,
    sampling=SAMPLING,
    repetition=work.Repetition(range(1, 3), 2),
    grammar=b"grammar",
    thinking=work.ThinkingBudget(9, work.Marker("<", (1,)), work.Marker("/>", (2, 3)), (4, 2, 3), (5,)),
    pooling=work.PoolingOptions(8),
    images=(work.Image(PlacedImage("key", IDS, (2, 3)), np.ones((2, 2), np.float32)),),
)
REMARK = work.Remark(work.Start(1.0, 2.0, 16, 0, 16, 32, LOGPROBS), 1, work.Finish.STOP, 3, LOGPROBS.values)
OUTCOME = admin.Outcome(1, "", (admin.StepTrace(0, 0, "node", admin.StepKind.BALANCED, 5, "/traces"),))
RECIPE = Recipe({"model": "m"}, Files(SOURCE), (ADAPTER,), {Role.BOTH: Chips("v6e-8", 8)}).numbered(1)
OUTLINE = Outline(1, "build", "base", {Role.BOTH: PoolOutline(0, 2)}, 1.0, 2.0, 3.0, 4.0, 5.0)
EXAMPLES = {
    "to a stage": (
        DRIVER_END.sent,
        plan.StepPlan(
            rows=plan.PlannedRows.of([(0, 1, 2, 3, 1), (1, 0, 1, 0, 0)]),
            admissions=(plan.Admission(0, IDS, 4, SAMPLING, 7, (PlacedImage("key", IDS, (2, 3)),)),),
            new_pages=(plan.NewPages(0, 0, 0, [5]),),
            encoder_work=EncoderWork(
                ((0, "old"),), (Encoding(0, "key", np.ones((2, 2), ml_dtypes.bfloat16)),)
            ),
        ),
        plan.Masks(IDS[:0], np.zeros((0, 0, 0), np.int32)),
        ADAPTER,
        WEIGHTS,
        admin.ProfileTask(Path("/traces"), tuple(admin.StepKind), 5, 1.5),
        admin.SwapWeights(1),
        admin.Discard(1),
        admin.CollectTask(1, 2, 0, ((Endpoint("a", 1, "s"),),), ()),
        admin.SleepTask(admin.Sleep(frozenset({admin.WEIGHTS}), 2, True)),
        kv.OfferPages(TRANSFER, [[1, 2]]),
        kv.WithdrawPages(TRANSFER),
        kv.PullPages(TRANSFER),
        tiers.RestorePages(1, 0, (tiers.Kept(Reach(), range(2), [4, FILED]),)),
        tiers.StorePages(1, Reach(8), [tiers.Outgoing([[1, 2]], [4, 5])]),
        kv.PlacePages(1, 0, [[1, 2]]),
        kv.DropPages(1),
    ),
    "from a stage": (
        DRIVER_END.received,
        stage.HostId(0, 1),
        stage.Progress("compiling"),
        stage.Heartbeat(),
        plan.StepResult((plan.Samples(IDS, IDS, LOGPROBS),), (plan.Scores(IDS, LOGPROBS),)),
        OUTCOME,
        kv.Copied(1, 100),
        stage.Failure("why"),
    ),
    "to a replica": (
        INGRESS_END.sent,
        replica.Submit("id", WORK, 7, (1, 2), TICKET),
        replica.Prefill("id", WORK),
        replica.Lend("id", WORK),
        replica.Lent("id", None),
        replica.Abort(["id"]),
        replica.Wanted("id", TRANSFER),
        replica.Received("id", True),
        replica.Abandon("id"),
        replica.Demand(1, 2),
        replica.ClaimSeat(),
        replica.FreeSeat(),
        replica.PauseRequests(),
        replica.ResetCache(1, True, False),
    ),
    "from a replica": (
        INGRESS_END.received,
        work.Outputs(1.5, 2, IDS.reshape(1, 6), {0: REMARK}, LOGPROBS),
        work.Figures(work.Levels(1), work.Tally(drafted=[1, 2])),
        replica.Failed("id", "why", True),
        replica.Status(adapters=frozenset([3]), counters={"kv_transfers": 1.0}),
        replica.Declined("id"),
        replica.Uncached("id"),
        replica.Prefilled("id", TICKET),
        replica.Wanted("id", TRANSFER),
        replica.Received("id", False),
        replica.LeaseEnded("id"),
        replica.Lent("id", TICKET),
        replica.Leaving({"id": TICKET}),
        replica.CacheNews(tiers.Tier.HOST, 2, [2**55], [4]),
        replica.Goodbye(replica.Loss.HANG),
        replica.SeatGranted(),
        replica.RequestsPaused(),
        replica.CacheReset(1, False),
    ),
    "between ingresses": (PEER_END.sent, MetricsShare({"# HELP a\n": ["a 1.0\n"]})),
    "record": (
        Codec(Record),
        Record(
            "id",
            Role.BOTH,
            endpoint=Endpoint("host", 1, "s"),
            stages=[{"layers": [0, 1]}],
            outcomes={1: OUTCOME},
        ),
        Record(
            "id", None, State.READY, reports={"m": Report(SyncStatus(1, True, frozenset([3]), False, {4: 2}))}
        ),
    ),
    "history": (Codec(History), History()),
    "desired state": (
        Codec(DesiredState),
        DesiredState(
            1, "b", {"c": Tuning(WEIGHTS, {}, {})}, WEIGHTS, {"a": ADAPTER}, {"a": "files"}, {ADAPTER: 1.0}
        ),
    ),
    "recipe": (Codec(Recipe), RECIPE),
    "catalog": (
        Codec(Catalog),
        Catalog(
            rollout=Rollout(Config(2, 1, {"m": OUTLINE})), listings={"m": Listing({1: OUTLINE}, 1, (1,))}
        ),
    ),
    "to the controller": (
        calls.CALLER_END.sent,
        calls.Apply(b"model: m"),
        calls.Undo(),
        *(calls.Commit("m", "b", task) for task in (ADAPTER, WEIGHTS, "a")),
        calls.End(),
        calls.WriteUsage("ingress", (UsageRow("t", "m", "2027-01-31", 1, 1 << 40),)),
        calls.ReadUsage("2027-01-01", "2027-01-31"),
        calls.FindStorage(),
    ),
    "to the storage": (
        storage_calls.ASKING_END.sent,
        storage_calls.Question(1, storage_calls.GetFile("t", "id"), 1.5),
    ),
    "from the storage": (storage_calls.ASKING_END.received, storage_calls.Answer(1, b"", 404, "why")),
    "from the controller": (calls.CALLER_END.received, calls.Reply(202, "", 2, ("a change",))),
}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_every_kind_of_message_comes_back(kind):
    codec, *messages = EXAMPLES[kind]
    assert set(map(type, messages)) == set(codec.kinds)
    for message in messages:
        assert repr(codec.decode(codec.encode(message))) == repr(message)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_damage_gives_a_message_of_a_known_kind_or_a_bad_message(kind, tmp_path):
    (codec, *messages), trap = EXAMPLES[kind], Trap(tmp_path)
    for seed, message in enumerate(messages):
        good = codec.encode(message)
        for bad in (b"", good[:-1], good + b"x", trap.pickled, good[:1] + trap.pickled, b"\xff" + good[1:]):
            with pytest.raises(BadMessage):
                codec.decode(bad)
        for content in damaged(good, seed):
            with contextlib.suppress(BadMessage):
                assert type(codec.decode(content)) in codec.kinds
    assert not trap.has_run


def test_the_version_rises_when_a_message_changes():
    """vLLM's grammars travel inside our requests, so its release counts too."""
    kinds = [kind for codec, *_ in EXAMPLES.values() for kind in codec.kinds]
    kinds += [get_args(get_original_bases(each)[0])[0] for each in storage_calls.Call.__subclasses__()]
    schema = re.sub(r" at 0x\w+|<class '[\w.]+\.", "", repr(msgspec.inspect.multi_type_info(kinds)))
    digest = hashlib.sha256(f"{schema} {version('vllm')}".encode()).hexdigest()[:12]
    assert (VERSION, digest) == (10, "32340cca7ecc"), "Raise VERSION, and note the new digest here."
