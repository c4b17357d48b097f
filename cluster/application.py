"""The Ray Serve application: one ingress deployment, and one deployment for each pool."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from ray import serve

from podline.cluster.config.autoscaling import scaling_options
from podline.cluster.config.parsing import parse_config, refuse_misread_ranges
from podline.cluster.config.placement import ingress_placement, lasting_placement
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import Scale, ServeConfig
from podline.cluster.ingress.deployment import Ingress
from podline.cluster.replica.deployment import Replica
from podline.runner.errors import SetupError
from podline.workers.host.caches import cache_key
from podline.workers.host.environment import FORK_VARIABLE, VLLM_ENVIRONMENT

logger = logging.getLogger("ray.serve")

ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "runtime_env": {"env_vars": VLLM_ENVIRONMENT | {FORK_VARIABLE: "model"}},
}
_CLOSE_SECONDS = 20
# The ingress answers 429 itself, with the reason. Serve's own queue would only hide the load from it.
_UNBOUNDED = 1_000_000


def build_app(settings: Mapping[str, Any]) -> serve.Application:
    """The application for `serve.run` or a Serve config. The keys are the flags of `podline serve`."""
    refuse_misread_ranges(settings)
    config = parse_config(settings).with_keys_from(os.environ)
    if theirs := sorted(config.model_fields_set & {"host", "port", "grpc_port", "address"}):
        raise SetupError(f"Here {theirs[0]} is Ray Serve's to set, in its own config or in serve.start.")
    pools = Pools.of(config)
    for note in pools.notes:
        logger.warning(note)
    return assemble(config, pools)


def assemble(config: ServeConfig, pools: Pools) -> serve.Application:
    pools = pools.with_cache_key(cache_key())  # All hosts then read each other's compiled programs.
    deployments = []
    for role, spec in pools.specs.items():
        scale = pools.scales[role]
        pool = serve.deployment(
            Replica,
            name=f"{role}-replica",
            ray_actor_options=ACTOR_OPTIONS | lasting_placement(),
            graceful_shutdown_timeout_s=config.drain_timeout + config.kv_transfer_timeout + _CLOSE_SECONDS,
            **_deployment_options(scale, config),
        )
        deployments.append(pool.bind(spec, pools.fingerprint, config.drain_timeout, scale.least < scale.most))
    return bind_ingress(config, pools, *deployments)


def bind_ingress(config: ServeConfig, pools: Pools, *deployments: serve.Application) -> serve.Application:
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        ray_actor_options=ACTOR_OPTIONS | ingress_placement(config.ingress_replicas),
        max_ongoing_requests=_UNBOUNDED,
        # During an update, the old ingress's requests may have to wait for the new replicas.
        graceful_shutdown_timeout_s=config.drain_timeout + config.recovery_timeout,
        **_deployment_options(config.ingress_replicas, config),
    )
    return ingress.bind(config.anchored(), pools, *deployments)


def _deployment_options(scale: Scale, config: ServeConfig) -> dict[str, Any]:
    return scaling_options(scale, config) | {
        "health_check_period_s": 2,
        "health_check_timeout_s": config.failure_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
