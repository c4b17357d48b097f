"""The Ray Serve application: one ingress deployment, and one deployment for each pool."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from ray import serve

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.deployment import Ingress
from podline.cluster.replica.autoscaling import scaling_options
from podline.cluster.replica.deployment import Replica
from podline.runner.errors import SetupError
from podline.workers.host.cache_key import cache_key
from podline.workers.host.environment import VLLM_ENVIRONMENT

logger = logging.getLogger("ray.serve")

_CLOSE_SECONDS = 20
# The ingress answers 429 itself, with the reason. Serve's own queue would only hide the load from it.
_UNBOUNDED = 1_000_000
# The ingress holds what requests need to survive the loss of a slice, so it must not live on one.
_ON_THE_HEAD = {"resources": {"node:__internal_head__": 0.001}}


def build_app(settings: Mapping[str, Any]) -> serve.Application:
    """The application for `serve.run` or a Serve config. The keys are the flags of `podline serve`."""
    config = parse_config(settings).with_keys_from(os.environ)
    if theirs := sorted(config.model_fields_set & {"host", "port", "grpc_port", "address"}):
        raise SetupError(f"Here {theirs[0]} is Ray Serve's to set, in its own config or in serve.start.")
    pools = Pools.of(config)
    for note in pools.notes:
        logger.warning(note)
    return assemble(config, pools)


def assemble(config: ServeConfig, pools: Pools) -> serve.Application:
    pools = pools.with_cache_key(cache_key())  # All hosts then read each other's compiled programs.
    actor = {"num_cpus": 0, "runtime_env": {"env_vars": VLLM_ENVIRONMENT}}
    common = {
        "ray_actor_options": actor,
        "health_check_period_s": 2,
        "health_check_timeout_s": config.failure_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": config.drain_timeout + _CLOSE_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    deployments = [
        serve.deployment(
            Replica, name=f"{role}-replica", **common, **scaling_options(pools.scales[role], config)
        ).bind(spec, pools.fingerprint, config.drain_timeout)
        for role, spec in pools.specs.items()
    ]
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        num_replicas=config.ingress_replicas,
        max_ongoing_requests=_UNBOUNDED,
        # During an update, the old ingress's requests may have to wait for the new replicas.
        **common
        | {
            "ray_actor_options": actor | _ON_THE_HEAD,
            "graceful_shutdown_timeout_s": config.drain_timeout + config.recovery_timeout,
        },
    )
    modules = [module.anchored() for module in config.lora_modules]
    return ingress.bind(config.model_copy(update={"lora_modules": modules}), pools, *deployments)
