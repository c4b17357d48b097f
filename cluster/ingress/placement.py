"""An ingress holds what requests need to survive the loss of a slice, so it must not live on one."""

from typing import Any

import ray
from ray.serve._private.utils import get_head_node_id
from ray.util.accelerators import accelerators

from podline.cluster.config.serve import Scale


def ingress_placement(scale: Scale) -> dict[str, Any]:
    """Options for its actor. A lone one stays on the head, without which no request arrives anyway."""
    if scale.most == 1:
        return {"resources": {"node:__internal_head__": 0.001}}
    tpus = ",".join(kind for name, kind in vars(accelerators).items() if name.startswith("GOOGLE_TPU"))
    head = {"ray.io/node-id": get_head_node_id()} if ray.is_initialized() else {}
    return {
        "label_selector": {"ray.io/accelerator-type": f"!in({tpus})", "ray.io/market-type": "!spot"},
        "fallback_strategy": [{"label_selector": head}],  # for a cluster whose head is itself a TPU host
    }
