"""All that a scheduler does to the world outside, which its engine then carries out."""

from collections import defaultdict

from podline.runner.batching.plan import Masks, StepPlan
from podline.workers.protocol.admin_tasks import Discard, SleepTask, SwapWeights
from podline.workers.protocol.kv_tiers import RestorePages, StorePages
from podline.workers.protocol.kv_transfer import DropPages, OfferPages, PlacePages, PullPages, WithdrawPages
from podline.workers.protocol.replica_messages import RequestNews, ToIngress
from podline.workers.protocol.work import Tally

Copy = PullPages | RestorePages | StorePages  # Each is answered by a `Copied` event.
Order = (
    StepPlan
    | Masks
    | SleepTask
    | SwapWeights
    | Discard
    | Copy
    | OfferPages
    | WithdrawPages
    | PlacePages
    | DropPages
)


class Outbox:
    """Stages carry out their orders one after another. Much relies on that.

    A page can be given to another request while a step that reads it is still in flight, and it can be
    copied or shared as soon as the step that fills it has been planned.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.orders: list[Order] = []
        self.messages: list[tuple[int, ToIngress]] = []  # each with its client
        self.warnings: list[str] = []
        self.counters: dict[str, float] = defaultdict(float)  # totals, for the `podline:*` series
        self.tally = Tally()

    def tell(self, client: int, message: ToIngress | RequestNews) -> None:
        self.messages.append((client, message))
