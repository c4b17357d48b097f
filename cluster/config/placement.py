"""Ingresses and engines must outlive the loss of a slice, so they don't run on one."""

from typing import Any

import ray
from ray.serve._private.utils import get_head_node_id
from ray.util.accelerators import accelerators

from podline.cluster.config.serve import Scale
from podline.workers.host.environment import FORK_VARIABLE, MODEL_FORK, VLLM_ENVIRONMENT

# For a node with the light install, which has no vLLM.
STAGES_ONLY = "podline/runs", "stages"
ON_THE_HEAD = {"resources": {"node:__internal_head__": 0.001}}
ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "runtime_env": {"env_vars": VLLM_ENVIRONMENT | {FORK_VARIABLE: MODEL_FORK}},
}


def lasting_placement() -> dict[str, Any]:
    """Options for an actor."""
    tpus = ",".join(kind for name, kind in vars(accelerators).items() if name.startswith("GOOGLE_TPU"))
    head = {"ray.io/node-id": get_head_node_id()} if ray.is_initialized() else {}
    return {
        "memory": 1 << 20,  # Ray spreads only actors that ask for something, and places the others at random.
        "label_selector": {
            "ray.io/accelerator-type": f"!in({tpus})",
            "ray.io/market-type": "!spot",
            STAGES_ONLY[0]: f"!{STAGES_ONLY[1]}",
        },
        "fallback_strategy": [{"label_selector": head}],  # for a cluster whose head is itself a TPU host
    }


def ingress_placement(scale: Scale) -> dict[str, Any]:
    """A lone one stays on the head, without which no request arrives anyway."""
    return ON_THE_HEAD if scale.most == 1 else lasting_placement()
