"""The loops around `Steering`: looks at the cluster, carries orders out, and answers calls.

One thread keeps replicas alive, and never waits for the database or for a check. `Clerk` does all that.
"""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import replace

import ray

from podline.cluster.config.revision import this_release
from podline.cluster.control.clerk import Clerk
from podline.cluster.control.fleet import Fleet, Pulses
from podline.cluster.control.launch import Launch
from podline.cluster.control.releases import OtherReleases
from podline.cluster.control.steering import Steering
from podline.cluster.control.stopping import end_requests
from podline.cluster.control.storage.storage import Storage
from podline.cluster.control.view import Member, Order, Standing, Start, View
from podline.cluster.database.store import Database
from podline.cluster.replica.slices import free_chips
from podline.cluster.state.calls import CONTROLLER_END, FindStorage, Reply, ToController
from podline.cluster.state.catalog import Catalog
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError, describe_error
from podline.workers.host.background import Background
from podline.workers.protocol.link import Link, Listener
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.25


class Controller:
    """The latest to start leads. An earlier one, which Serve is about to stop, stands by."""

    def __init__(self, launch: Launch, registry: Registry, database: Database, fleet: Fleet) -> None:
        self._launch, self._registry, self._fleet = launch, registry, fleet
        self._steering, self._ingresses = Steering(), Pulses()
        self._other_releases = OtherReleases(registry, fleet)
        self._closed, self._background = threading.Event(), Background()
        self._clerk = Clerk(launch, registry, database)
        self._storage = Storage(host := ray.util.get_node_ip_address(), launch, database)
        self._listener = Listener(host, CONTROLLER_END, self._answer)
        try:
            self._clerk.take_over(self._listener.endpoint)
        except BaseException:
            self._stop_listening()
            raise
        self._storage.start(self._background)
        self._steerer = self._background.start("steering", self._steer)
        self._background.start("clerk", self._clerk.run, self._closed)

    @property
    def fault(self) -> str | None:
        return self._background.failure

    def close(self) -> None:
        """The replicas stay."""
        self._stop_listening()
        self._stop_steering()

    def end(self, drain_seconds: float, is_orderly: bool) -> None:
        """Of the whole server. It listens to the last, for the usage of the requests that finish."""
        self._stop_steering()
        if is_orderly:
            try:
                self._clerk.forget_run()
            except Refusal as refusal:
                logger.warning("The next start will restore this run's state: %s", refusal)
        end_requests(self._registry, drain_seconds)
        self._stop_listening()
        self._fleet.kill_all()
        self._registry.clear()

    def _stop_listening(self) -> None:
        self._listener.close()
        self._storage.close()

    def _stop_steering(self) -> None:
        self._closed.set()
        self._steerer.join(self._launch.config.failure_timeout)

    def _answer(self, link: Link[Reply, ToController]) -> None:
        call = link.receive()
        try:
            reply = (
                Reply(storage=self._storage.endpoint)
                if isinstance(call, FindStorage)
                else self._clerk.answer(call)
            )
        except Refusal as refusal:
            reply = Reply(refusal.status, str(refusal))
        except Exception as error:
            if not isinstance(error, SetupError):
                logger.exception("The controller has failed on a call")
            reply = Reply(400 if isinstance(error, SetupError) else 500, describe_error(error))
        link.send(reply)

    def _steer(self) -> None:
        while not self._closed.is_set():
            try:
                self._take_a_turn()
            except ray.exceptions.RayError as error:  # Ray's head may be away for a while.
                logger.warning("Could not look at the cluster: %r", error)
            self._closed.wait(_POLL_SECONDS)

    def _take_a_turn(self) -> None:
        with self._clerk.changing_catalog:
            catalog = self._registry.catalog.read()
            if catalog.controller != self._listener.endpoint or not catalog.settled.models:
                return
            view = self._look(catalog)
            changed, orders = self._steering.step(catalog, view)
            if changed != catalog:
                written = self._registry.catalog.amend(lambda now: changed if now == catalog else now)
                if written != replace(changed, serial=catalog.serial + 1):
                    return  # Another controller has taken over.
        for order in orders:
            self._carry_out(order, changed, view.now)
        self._other_releases.look(view.now)

    def _look(self, catalog: Catalog) -> View:
        now, records = time.time(), {record.id: record for record in self._registry.read()}
        members, deaths = self._fleet.look(
            records, lambda member: self._clerk.recipe_of(member, catalog), now
        )
        for member, cause, _ in deaths:
            logger.warning("Replica %s of %s is being replaced: %s", member.id, member.model, cause)
        self._tidy(records, members, catalog)
        ingresses = [each for each in records.values() if not each.role and each.state == State.READY]
        self._ingresses.hear({each.id: each.beat for each in ingresses}, now)
        timeout, is_short = (
            self._launch.config.failure_timeout,
            any(m.standing == Standing.WAITING for m in members),
        )
        living = [each for each in ingresses if self._ingresses.silence_of(each.id) <= timeout]
        chips = free_chips() if is_short else {}
        return View(now, members, deaths, living, this_release(), chips, not self._launch.is_one_host)

    def _tidy(self, records: Mapping[str, Record], members: list[Member], catalog: Catalog) -> None:
        """Ingresses remove the records of dead replicas, but only of models that they still serve."""
        living = {member.id for member in members}
        for record in records.values():
            if record.role and record.model not in catalog.listings and record.id not in living:
                self._registry.remove(record)

    def _carry_out(self, order: Order, catalog: Catalog, now: float) -> None:
        if isinstance(order, Start):
            self._fleet.start(self._clerk.recipe(order.model, order.revision), order.role)
        else:
            self._fleet.stop(order.member, self._clerk.recipe_of(order.member, catalog), now)
