"""Pages that one replica keeps for a request on another: a cached prefix, or all that it had there."""

from podline.cluster.routing.replica_set import ReplicaHandle
from podline.cluster.routing.request import RequestState
from podline.workers.protocol.replica_messages import Abandon, Abort, Received


def open_loan(request: RequestState, lender: ReplicaHandle) -> None:
    request.lender, lender.loans[request.job.id] = lender, None


def close_loan(request: RequestState, received: bool) -> None:
    if lender := request.lender:
        request.lender = request.ticket = None
        del lender.loans[request.job.id]
        end_lease(request, lender, received)


def give_up_on_loan(request: RequestState) -> None:
    """The request computes what the pages held."""
    close_loan(request, received=False)
    if borrower := request.prefiller or request.replica:
        borrower.send(Abandon(request.job.id))


def end_lease(request: RequestState, sender: ReplicaHandle, received: bool) -> None:
    sender.send(Received(request.job.id, whole=True) if received else Abort([request.job.id]))
