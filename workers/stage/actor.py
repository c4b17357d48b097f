"""The Ray actor around a stage's host. Ray starts, places and ends it; steps go over a link."""

from typing import TYPE_CHECKING

import ray

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.address import listen
from podline.workers.host.chips import prepare_for_jax
from podline.workers.host.heap import lasting_objects
from podline.workers.host.libtpu import require_libtpu_for_chips
from podline.workers.protocol.link import Endpoint, Link
from podline.workers.protocol.stage_messages import HostId, HostReport, RingEnd
from podline.workers.protocol.wires import STAGE_END

if TYPE_CHECKING:
    from podline.workers.stage.worker import StageWorker


class StageActor:
    def __init__(self) -> None:
        self._worker: StageWorker | None = None  # It can be made only once all hosts have been located.

    def locate(self) -> tuple[str, int]:
        """This host's address, and a free port in case it is to coordinate its stage."""
        ip = ray.util.get_node_ip_address()
        with listen(ip) as probe:
            return ip, probe.getsockname()[1]

    def load(
        self,
        spec: ReplicaSpec,
        host: HostId,
        environment: dict[str, str],
        driver: Endpoint,
        coordinator: str,
        neighbours: int,
    ) -> HostReport:
        require_libtpu_for_chips()
        prepare_for_jax(environment)
        with lasting_objects():
            from podline.workers.stage.worker import StageWorker  # JAX reads the environment on import.

        link = Link.connect(driver, STAGE_END)
        link.set_timeout(spec.options.step_timeout)
        link.send(host)
        self._worker = StageWorker(spec, host, ray.util.get_node_ip_address(), link, coordinator, neighbours)
        return self._worker.report(ray.get_runtime_context().get_node_id())

    def connect(self, upstream: list[RingEnd], downstream: list[RingEnd]) -> None:
        assert self._worker is not None
        self._worker.connect(upstream, downstream)

    def warm_up(self, pages: int) -> float:
        assert self._worker is not None
        return self._worker.warm_up(pages)
