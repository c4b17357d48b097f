"""A client's call, with the answers that it has been given."""

from dataclasses import dataclass, field

import msgspec

from podline.cluster.routing.gate import Call
from podline.workers.config.tenant import DEFAULT, Tenant
from podline.workers.protocol.work import Work
from simulation.model import Answer
from simulation.revisions import DrawnRevision

ONLY = "model"  # the name in a cluster that has only one


@dataclass(eq=False)
class Prompt:
    work: Work
    choices: int = 1
    poison: object = None  # says whether a row of it crashes its replica now
    crashes: list = field(default_factory=list)  # the causes of those that its ingress saw it in


class Sequence(Answer):
    def __init__(self, sequence_id, prompt, work, request):
        super().__init__(work, len(work.prompt) + work.max_tokens)
        self.id, self.prompt, self.request = sequence_id, prompt, request
        self.first_token_at, self.passes_others_at = None, set()


@dataclass(eq=False)
class Request:
    model: str
    ingress: object
    sent_at: float
    priority: int = 0
    tenant: Tenant = DEFAULT
    sequences: list = field(default_factory=list)
    serial: int = 0  # of the catalog that its ingress went by
    revision: DrawnRevision | None = None
    call: Call | None = None
    least_version: int = 0  # of the weights
    is_kept: bool = False  # through a pause, so that it may go on with newer weights
    outcome: str | None = None

    def take_in(self, revision):
        """As a front end does, it cuts the answers to its own limit. It says whether the prompts fit."""
        self.revision = revision
        for each in self.sequences:
            each.weights, each.most = (
                revision.model.weights,
                min(each.most, revision.longest - len(each.work.prompt)),
            )
            each.work = msgspec.structs.replace(each.work, max_tokens=each.most)
        return all(each.most > 0 for each in self.sequences)
