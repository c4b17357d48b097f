"""How many processes a load needs. Ray Serve scales the ingresses, and the controller the pools."""

import math
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Serve's controller imports this module, and needs none of these.
    from podline.cluster.config.serve import ServeConfig
    from podline.workers.config.replica_spec import ReplicaSpec
    from podline.workers.protocol.replica_messages import Status

LOAD = "podline_load"
INGRESS_TARGET_SHARE = 0.6
_TARGET_SHARE = 0.75
_TARGET_PREFILL_STEPS = 4


def load_of(status: "Status", spec: "ReplicaSpec") -> float:
    """How many replicas this one's work would keep at their target. Batches are no reason to have more."""
    ranks, limits = spec.last.dp, spec.limits
    if spec.role == "prefill":
        return status.waiting_tokens / (_TARGET_PREFILL_STEPS * ranks * limits.step_tokens)
    live = status.running + status.waiting - status.batched
    kv_usage = status.kv_usage * (min(live / max(status.running, 1), 1) if status.batched else 1)
    return max(live / (ranks * limits.slots), kv_usage) / _TARGET_SHARE


class CpuLoad:
    """How many ingresses this process's work would keep at their target. Each can use one core."""

    def __init__(self) -> None:
        self._since = time.process_time(), time.monotonic()

    def measure(self) -> float:
        (cpu, wall), self._since = self._since, (time.process_time(), time.monotonic())
        return (self._since[0] - cpu) / (self._since[1] - wall) / INGRESS_TARGET_SHARE


def scale_to_load(context: Any) -> tuple[int, dict[str, Any]]:
    loads = (context.aggregated_metrics or {}).get(LOAD)
    return math.ceil(sum(loads.values())) if loads else context.target_num_replicas, {}


def ingress_scaling(config: "ServeConfig") -> dict[str, Any]:
    scale = config.ingress_replicas
    if scale.least == scale.most:
        return {"num_replicas": scale.least}
    return {
        "autoscaling_config": {
            "min_replicas": scale.least,
            "max_replicas": scale.most,
            "upscale_delay_s": config.upscale_delay,
            "downscale_delay_s": config.downscale_delay,
            "metrics_interval_s": 1,
            "look_back_period_s": 5,
            "policy": {"policy_function": scale_to_load},
        }
    }
