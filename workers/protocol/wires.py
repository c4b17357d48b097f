"""The kinds of link, and the messages that each carries. Anything else on them ends the link."""

from typing import NamedTuple

from podline.runner.batching.plan import Masks, StepPlan, StepResult
from podline.workers.protocol.admin_tasks import (
    AdminTask,
    CollectTask,
    Discard,
    Outcome,
    SleepTask,
    SwapWeights,
)
from podline.workers.protocol.codec import Codec
from podline.workers.protocol.kv_tiers import RestorePages, StorePages
from podline.workers.protocol.kv_transfer import (
    Copied,
    DropPages,
    OfferPages,
    PlacePages,
    PullPages,
    WithdrawPages,
)
from podline.workers.protocol.link import Link, Wire
from podline.workers.protocol.replica_messages import Goodbye, ToIngress, ToReplica
from podline.workers.protocol.stage_messages import Failure, Heartbeat, HostId, Progress


class MetricsShare(NamedTuple):
    """What an ingress tells another that calls it: the lines of its metrics, under each family's first."""

    families: dict[str, list[str]]


PageCommand = OfferPages | WithdrawPages | PullPages | RestorePages | PlacePages | DropPages | StorePages
ToStage = StepPlan | Masks | AdminTask | CollectTask | SleepTask | SwapWeights | Discard | PageCommand
FromStage = HostId | Progress | Heartbeat | StepResult | Outcome | Copied | Failure

DRIVER_END = Wire[ToStage, FromStage](Codec(ToStage), Codec(FromStage))
STAGE_END = DRIVER_END.other_end()
INGRESS_END = Wire[ToReplica, ToIngress | Goodbye](Codec(ToReplica), Codec(ToIngress | Goodbye))
REPLICA_END = INGRESS_END.other_end()
PEER_END = Wire[MetricsShare, MetricsShare](Codec(MetricsShare), Codec(MetricsShare))

LinkToStage = Link[ToStage, FromStage]
LinkToDriver = Link[FromStage, ToStage]
LinkToIngress = Link[ToIngress | Goodbye, ToReplica]
