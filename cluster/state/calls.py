"""What an ingress or a command can ask of the controller, over a link whose address is in the catalog."""

from typing import NamedTuple

from podline.cluster.state.usage import UsageRow
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask
from podline.workers.protocol.codec import Codec
from podline.workers.protocol.link import Endpoint, Wire

CHECK_SECONDS = 600  # for a config's files to be found and checked
DATABASE_SECONDS = 10


class Apply(NamedTuple):
    content: bytes  # of a config file
    folder: str | None = None  # that its relative paths start from
    is_dry: bool = False


class Undo(NamedTuple):
    pass


class Commit(NamedTuple):
    """Makes a task stand that was proposed and tried, first in the database. A name unloads an adapter."""

    model: str
    base: str
    task: AdapterTask | WeightsTask | str


class End(NamedTuple):
    """The server is stopping in order, so the next start begins afresh."""


class WriteUsage(NamedTuple):
    ingress: str
    rows: tuple[UsageRow, ...]  # its totals


class ReadUsage(NamedTuple):
    first_day: str
    last_day: str
    by_model: bool = True  # If not, each row is the sum over all models, and names none.


class FindStorage(NamedTuple):
    """For the address at which tenants' objects are stored."""


class Reply(NamedTuple):
    status: int = 200  # as in HTTP
    error: str = ""
    rollout: int | None = None  # that has begun
    changes: tuple[str, ...] = ()
    is_called_off: bool = False  # An undo has met that roll-out while it was under way.
    usage: tuple[UsageRow, ...] = ()
    storage: Endpoint | None = None


ToController = Apply | Undo | Commit | End | WriteUsage | ReadUsage | FindStorage
CALLER_END = Wire[ToController, Reply](Codec(ToController), Codec(Reply))
CONTROLLER_END = CALLER_END.other_end()
