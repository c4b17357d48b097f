"""Compares the ways to fill a slice, and searches for the fewest chips that meet a workload's targets."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any, NamedTuple

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import PoolOptions, Scale, ServeConfig
from podline.cluster.planner.constants import Constants
from podline.cluster.planner.sizing import Layout, estimate_pages
from podline.cluster.planner.workload import Lengths, Prediction, Question, ReplicaModel, queue_seconds
from podline.cluster.tpu.slices import SliceType
from podline.runner.config import tensor_parallel_sizes
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec, Role, read_model

_STAGES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DEPTHS = 3  # of those that fit, for each mesh
_SHOWN = 5
_BUSIEST_PREFILL = 0.9  # the share of its time for which a prefill replica is planned to have work


def _meshes(config: ServeConfig) -> list[dict[str, Any]]:
    """The ways to fill a slice that the flags leave open, from the widest tp down."""
    if config.prefill or config.tensor_parallel_size or "data_parallel_size" in config.model_fields_set:
        return [{}]
    devices = SliceType.parse(str(config.tpu)).devices
    model = read_model(config, config.find(config.model, config.revision))
    sizes = [tp for tp in reversed(tensor_parallel_sizes(model)) if devices % tp == 0]
    return [{"tensor_parallel_size": tp, "data_parallel_size": devices // tp} for tp in sizes]


def _resolve(config: ServeConfig, question: Question) -> ReplicaSpec:
    """With a length of auto, any layout will do that holds the workload's sequences."""
    if config.max_model_len == "auto":
        longest = read_model(config, config.find(config.model, config.revision)).context_length
        config = config.model_copy(update={"max_model_len": sum(question.lengths(longest))})
    return Pools.planned(config).generating


def _longest_context(config: ServeConfig) -> int:
    try:
        return Pools.planned(config).generating.limits.max_model_len
    except SetupError:  # The weights alone are too large.
        return 0


def _model(spec: ReplicaSpec, constants: Constants) -> ReplicaModel | None:
    return ReplicaModel.of(spec, pages, constants) if (pages := estimate_pages(spec)) else None


class Filling(NamedTuple):
    layout: Layout
    lengths: Lengths
    prediction: Prediction | None  # if it fits

    @property
    def tokens_per_second(self) -> float:
        return self.prediction.requests_per_second * self.lengths.output_len if self.prediction else 0


def fill_slice(
    config: ServeConfig, question: Question, constants: Constants
) -> tuple[ServeConfig, list[Filling]]:
    """With the tp and dp that make the most tokens, or the widest tp if none fits, and all that it tried."""
    configs, fillings = [config.model_copy(update=mesh) for mesh in _meshes(config)], []
    if len(configs) > 1 and config.max_model_len == "auto":  # That asks for the longest, whatever it costs.
        reaches = [_longest_context(each) for each in configs]
        configs = [each for each, reach in zip(configs, reaches, strict=True) if reach == max(reaches)]
    if len(configs) == 1:
        return configs[0], []
    for each in configs:
        spec = _resolve(each, question)
        lengths, model = question.lengths_for(spec), _model(spec, constants)
        found = model.predict(lengths, question.concurrency or model.capacity(lengths)) if model else None
        fillings.append(Filling(Layout.of(spec), lengths, found))
    return max(zip(configs, fillings, strict=True), key=lambda pair: pair[1].tokens_per_second)[0], fillings


class SizedPool(NamedTuple):
    model: ReplicaModel
    replicas: int
    prediction: Prediction  # for one replica, at its share of the requests

    @property
    def layout(self) -> Layout:
        return Layout.of(self.model.spec)

    @property
    def slices(self) -> int:
        return self.model.time.footprint.slices_for(self.replicas * len(self.model.spec.stages))


@dataclass(frozen=True)
class Deployment:
    pools: tuple[SizedPool, ...]  # one, or one for prefill and one for decode
    ttft_seconds: float

    @property
    def generating(self) -> SizedPool:
        return self.pools[-1]

    @property
    def tpot_seconds(self) -> float:
        return self.generating.prediction.next_token.total()

    @property
    def chips(self) -> int:
        return sum(pool.slices * pool.model.time.footprint.slice_type.chips for pool in self.pools)

    @property
    def settings(self) -> dict[str, Any]:
        """Of a `ServeConfig`."""
        sizes = [(pool.layout, Scale(least=pool.replicas, most=pool.replicas)) for pool in self.pools]
        settings: dict[str, Any] = {"enable_expert_parallel": self.generating.model.spec.last.expert_parallel}
        if len(sizes) == 2:
            prefill, decode = (PoolOptions(replicas=n, pp=at.pp, tp=at.tp, dp=at.dp) for at, n in sizes)
            return settings | {"prefill": prefill, "decode": decode}
        ((layout, replicas),) = sizes
        shape = {
            "pipeline_parallel_size": layout.pp,
            "tensor_parallel_size": layout.tp,
            "data_parallel_size": layout.dp,
        }
        return settings | shape | {"replicas": replicas}

    @property
    def flags(self) -> str:
        spread = " --enable-expert-parallel" * self.generating.model.spec.last.expert_parallel
        if len(self.pools) == 1:
            return f"{self.generating.layout.flags} --replicas {self.generating.replicas}{spread}"
        pools = (
            f"--{pool.model.spec.role} replicas={pool.replicas},pp={at.pp},tp={at.tp},dp={at.dp}"
            for pool, at in ((pool, pool.layout) for pool in self.pools)
        )
        return f"--tpu {self.generating.layout.tpu} {' '.join(pools)}{spread}"


class LayoutSearch:
    """Flags that set tp, dp, stages or expert parallelism leave only the others to it."""

    def __init__(self, config: ServeConfig, question: Question, constants: Constants) -> None:
        if config.prefill or "replicas" in config.model_fields_set:
            raise SetupError(
                "With --request-rate the plan chooses pools and replicas. "
                "Leave out --replicas, --prefill and --decode."
            )
        self._rate, self._ttft, self._tpot = (
            each or math.inf for each in (question.request_rate, question.ttft, question.tpot)
        )
        self._shared = list(self._fitting(config, question, constants))
        if not self._shared:
            raise SetupError(
                f"No layout of up to {_STAGES[-1]} stages on {config.tpu} holds {config.model}. "
                "Without --request-rate, the plan names the slices that do."
            )
        self.lengths = question.lengths(self._shared[0].spec.limits.max_model_len)
        if self.lengths.output_len == 1:
            self._tpot = math.inf
        divisible = self._shared if self.lengths.input_len > config.prefill_threshold else []
        self._prefills, self._decodes = (
            [model for each in divisible if (model := _model(replace(each.spec, role=role), constants))]
            for role in (Role.PREFILL, Role.DECODE)
        )

    def cheapest(self) -> list[Deployment]:
        """A few, and among them the cheapest with one pool and the cheapest with two."""
        shared = [
            Deployment((pool,), _first_token(pool.prediction))
            for model in self._shared
            if (pool := self._generating_pool(model))
        ]
        kinds = [sorted(found, key=_merit) for found in (shared, self._with_two_pools())]
        if not any(kinds):
            raise SetupError(self._nearest_miss())
        leaders = [found[0] for found in kinds if found]
        others = sorted((each for found in kinds for each in found[1:]), key=_merit)
        return sorted(leaders + others[: _SHOWN - len(leaders)], key=_merit)

    @staticmethod
    def _fitting(config: ServeConfig, question: Question, constants: Constants) -> Iterator[ReplicaModel]:
        given, meshes = config.model_fields_set, _meshes(config)
        widest = _resolve(config.model_copy(update=meshes[0]), question)  # Mistakes in the flags show here.
        depths = [config.pipeline_parallel_size] if "pipeline_parallel_size" in given else _STAGES
        spreads = [config.enable_expert_parallel] if "enable_expert_parallel" in given else [False, True]

        def pipelines(settings: dict[str, Any]) -> Iterator[ReplicaModel]:
            for depth in depths:
                deeper = config.model_copy(update=settings | {"pipeline_parallel_size": depth})
                try:
                    spec = _resolve(deeper, question)
                except SetupError:  # The experts or the layers can't be divided so.
                    return
                yield from filter(None, [_model(spec, constants)])

        if widest.last.model.pooling:
            raise SetupError(f"--request-rate is for a model that generates, and {config.model} only pools.")
        question.lengths(widest.limits.max_model_len)
        for mesh, spread in product(meshes, spreads):
            yield from islice(pipelines(mesh | {"enable_expert_parallel": spread}), _DEPTHS)

    def _generating_pool(self, model: ReplicaModel) -> SizedPool | None:
        def misses(concurrency: int) -> bool:
            found = model.predict(self.lengths, concurrency)
            is_late = _first_token(found) > self._ttft or math.isinf(found.queue_seconds)
            return is_late or found.next_token.total() > self._tpot

        def rate(concurrency: int) -> float:
            return model.predict(self.lengths, concurrency).requests_per_second

        # Requests that arrive at random need room for two standard deviations more than their mean number.
        room = model.capacity(self.lengths)
        choices = range(1, max(room - 2 * math.isqrt(room), 1) + 1)
        if not (most := bisect_left(choices, True, key=misses)):
            return None
        replicas = math.ceil(self._rate / rate(most))
        steady = 1 + bisect_left(choices[: most - 1], self._rate / replicas, key=rate)
        return SizedPool(model, replicas, model.predict(self.lengths, most if misses(steady) else steady))

    def _with_two_pools(self) -> Iterator[Deployment]:
        """Each decode pool, with the prefill pool that suits it best."""
        speeds = [(model, *model.prompt_speeds(self.lengths)) for model in self._prefills]
        for decode in filter(None, map(self._generating_pool, self._decodes)):
            found = []
            for model, alone, peak in speeds:
                least = alone.first_token.total() + _first_token(decode.prediction)
                is_alike = model.spec.last.expert_parallel == decode.model.spec.last.expert_parallel
                if least >= self._ttft or not is_alike:
                    continue
                service = model.spec.last.dp / peak.requests_per_second
                busiest = min(1 - service / (service + 2 * (self._ttft - least)), _BUSIEST_PREFILL)  # M/D/1
                replicas = math.ceil(self._rate / peak.requests_per_second / busiest)
                load = self._rate / peak.requests_per_second / replicas
                ttft = least + queue_seconds(service, load)
                found.append(Deployment((SizedPool(model, replicas, peak), decode), ttft))
            yield from sorted(found, key=_merit)[:1]

    def _nearest_miss(self) -> str:
        alone = [model.predict(self.lengths, 1) for model in self._shared]
        ttft, tpot = min(map(_first_token, alone)), min(each.next_token.total() for each in alone)
        return (
            "No layout on this type of slice is predicted to meet the targets. With one request at a time, "
            f"the quickest first token takes {ttft:.3g} s, and the quickest further one {tpot:.3g} s."
        )


def _first_token(prediction: Prediction) -> float:
    return prediction.first_token.total() + prediction.queue_seconds


def _merit(deployment: Deployment) -> tuple[int, int, float, float]:
    return deployment.chips, len(deployment.pools), deployment.tpot_seconds, deployment.ttft_seconds
