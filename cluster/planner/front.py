"""How many ingresses a model's replicas can keep busy. Each is a process that uses up to one core."""

import math
from dataclasses import dataclass
from typing import Self

from podline.cluster.config.autoscaling import INGRESS_TARGET_SHARE

# CPU time, as `python -m benchmarks.front` measures it. docs/performance.md has the machine.
TOKEN_SECONDS, REQUEST_SECONDS = 75e-6, 6e-3
ANSWER_TOKENS = 500


@dataclass(frozen=True)
class FrontSizing:
    tokens_per_second: float
    ingress_cores: int

    @classmethod
    def of(cls, tokens_per_second: float) -> Self:
        busy = tokens_per_second * (TOKEN_SECONDS + REQUEST_SECONDS / ANSWER_TOKENS)
        return cls(tokens_per_second, math.ceil(busy / INGRESS_TARGET_SHARE))
