"""The slices and the head that a server's models need together, with room for a roll-out.

A roll-out takes one model at a time, and starts one replica of each of its pools before it stops any.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from podline.cluster.config.pools import Pools
from podline.cluster.tpu.slices import Footprint, SliceType
from podline.runner.errors import SetupError

_OTHER_CORES = 6  # for Ray, HAProxy, NFS and the controller
_ENGINE, _INGRESS, _CONTROLLER, _OTHER_MEMORY = 2, 2, 2, 8  # allowances, in GiB
# An ingress has a front end for each revision of each model, which is mostly its tokenizers.
_FRONT_END_GIB_PER_TOKEN = 2.5 / (1 << 20)


class Slices(NamedTuple):
    least: int
    most: int
    in_rollout: int


@dataclass(frozen=True)
class Needs:
    slices: dict[SliceType, Slices]
    head_cores: int
    head_gib: int

    @classmethod
    def of(cls, models: Sequence[Pools], ingresses: int) -> Self:
        least: Counter[Footprint] = Counter()
        most: Counter[Footprint] = Counter()
        spares = [Counter[Footprint]() for _ in models]
        for pools, spare in zip(models, spares, strict=True):
            for role, spec in pools.specs.items():
                if spec.options.tpu is None:
                    raise SetupError(
                        "A deployment needs a type of slice for every pool, such as --tpu v6e-16."
                    )
                footprint = Footprint.of(SliceType.parse(spec.options.tpu), spec.last.tp * spec.last.dp)
                least[footprint] += len(spec.stages) * pools.scales[role].least
                most[footprint] += len(spec.stages) * pools.scales[role].most
                spare[footprint] += len(spec.stages)
        slices = {
            kind: Slices(_count(least, kind), _count(most, kind), max(_count(most + s, kind) for s in spares))
            for kind in dict.fromkeys(footprint.slice_type for footprint in most)
        }
        engines = sum(each.most_replicas for each in models) + max(len(each.specs) for each in models)
        fronts = [each.generating.last.model.vocab_size * _FRONT_END_GIB_PER_TOKEN for each in models]
        # `serve deploy` starts new ingresses and a new controller beside the old ones, which have less to do.
        doubled = ingresses * (_INGRESS + sum(fronts) + max(fronts)) + _CONTROLLER
        memory = engines * _ENGINE + 2 * doubled + _OTHER_MEMORY
        return cls(slices, engines + ingresses + _OTHER_CORES, math.ceil(memory))

    def as_json(self) -> dict[str, Any]:
        slices = {str(kind): counts._asdict() for kind, counts in self.slices.items()}
        return {"slices": slices, "head": {"cores": self.head_cores, "memory_bytes": self.head_gib << 30}}

    def describe(self) -> Iterator[str]:
        yield f"{'All models together':<21}{'least':>6}{'most':>6}{'in a roll-out':>15}"
        for kind, (least, most, in_rollout) in self.slices.items():
            yield f"  {f'{kind} slices':<19}{least:>6}{most:>6}{in_rollout:>15}"
        yield f"  The head needs {self.head_cores} cores and {self.head_gib} GiB, with room for a roll-out."


def _count(stages: Counter[Footprint], kind: SliceType) -> int:
    """Only stages of one size are counted on to share a host."""
    return sum(each.slices_for(count) for each, count in stages.items() if each.slice_type == kind)
