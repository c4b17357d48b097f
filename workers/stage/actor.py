"""The Ray actor around a stage's host. Ray starts, places and ends it; steps go over a link."""

from typing import TYPE_CHECKING

import ray

from podline.workers.config.replica_spec import Blueprint
from podline.workers.host.address import listen
from podline.workers.host.chips import prepare_for_jax
from podline.workers.host.heap import lasting_objects
from podline.workers.protocol.link import Endpoint, Link
from podline.workers.protocol.stage_messages import HostId, HostReport, Outlets

if TYPE_CHECKING:
    from podline.workers.stage.worker import StageWorker


@ray.remote(num_cpus=0, max_restarts=0)
class StageActor:
    _worker: "StageWorker"

    def locate(self) -> tuple[str, int]:
        """This host's address, and a free port in case it is to coordinate its stage."""
        ip = ray.util.get_node_ip_address()
        with listen(ip) as probe:
            return ip, probe.getsockname()[1]

    def load(
        self,
        blueprint: Blueprint,
        host: HostId,
        environment: dict[str, str],
        driver: Endpoint,
        coordinator: str,
        neighbours: int,
    ) -> HostReport:
        prepare_for_jax(environment)
        with lasting_objects():
            from podline.workers.stage.worker import StageWorker  # JAX reads the environment on import.

        link = Link.connect(driver)
        link.set_timeout(blueprint.options.step_timeout)
        link.send(host)
        self._worker = StageWorker(blueprint, host, ray.util.get_node_ip_address(), link)
        return self._worker.load(ray.get_runtime_context().get_node_id(), coordinator, neighbours)

    def warm_up(self, pages: int, upstream: Outlets) -> float:
        return self._worker.warm_up(pages, upstream)
