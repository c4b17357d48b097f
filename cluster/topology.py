"""A config, worked out into pools of replicas."""

import hashlib
from dataclasses import dataclass
from typing import Self

from podline.cluster.config import Scale, ServeConfig
from podline.workers.blueprint import Blueprint, Role, draw_blueprint, pair_up
from podline.workers.hub import ModelSource


@dataclass(frozen=True)
class Topology:
    blueprints: dict[Role, Blueprint]
    scales: dict[Role, Scale]

    @classmethod
    def of(cls, config: ServeConfig) -> Self:
        source, pools = ModelSource.find(config.model, config.revision), config.pools()
        blueprints = {role: draw_blueprint(options, source, role) for role, (options, _) in pools.items()}
        if Role.PREFILL in blueprints:
            blueprints = {blueprint.role: blueprint for blueprint in pair_up(*blueprints.values())}
        return cls(blueprints, {role: scale for role, (_, scale) in pools.items()})

    @property
    def generating(self) -> Blueprint:
        """The pool that every request ends on."""
        return self.blueprints.get(Role.DECODE) or self.blueprints[Role.BOTH]

    @property
    def most_replicas(self) -> int:
        return sum(scale.most for scale in self.scales.values())

    @property
    def fingerprint(self) -> str:
        """An ingress uses only replicas that can run every request that it admits."""
        blueprint, limits = self.generating, self.generating.limits
        facts = blueprint.model_id, limits.max_model_len, limits.max_logprobs, blueprint.last.logprobs_mode
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
