"""`podline plan`: prints a plan for people or for scripts, and writes the files that deploy it."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import Scale, ServeConfig
from podline.cluster.planner.constants import Calibration, Ratios, calibration_for
from podline.cluster.planner.emit import Purchase, write_deployment
from podline.cluster.planner.needs import Needs
from podline.cluster.planner.search import Filling, LayoutSearch, fill_slice
from podline.cluster.planner.sizing import (
    ANSWER_TOKENS,
    FrontSizing,
    Layout,
    ReplicaSizing,
    StageSizing,
    smallest_layouts,
)
from podline.cluster.planner.speeds import (
    Expected,
    Shortlist,
    describe_fillings,
    expect,
    fillings_as_json,
    rate_in_range,
)
from podline.cluster.planner.workload import Question, ReplicaModel
from podline.cluster.tpu.slices import SliceType
from podline.runner.budget import format_bytes
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import Role
from podline.workers.host.libtpu import has_libtpu

_UNCOMPILED = (
    "Nothing was compiled, since {}. Weights and KV are exact, but scratch space is "
    "an allowance, and a step that the compiler would refuse goes unnoticed."
)
_UNQUEUED = "Only the table's first tokens include the wait of requests that arrive at random."
_UNMODELLED = "They leave out what drafts gain, and what drafts and adapters cost."


def show_plan(
    config: ServeConfig, question: Question, as_json: bool, folder: Path | None, purchase: Purchase
) -> int:
    """Raises a SetupError, after printing the plan, if a pool doesn't fit."""
    if purchase != Purchase() and not folder:
        raise SetupError("--spot, --reservation, --flex-start and --queued are for the files of --emit.")
    plan = _ServerPlan(config, question) if config.models else _Plan.of(config, question)

    def emit() -> list[str]:
        if not folder or plan.refusals:
            return []
        return list(map(str, write_deployment(folder, plan.config, plan.models, purchase)))

    if as_json:
        print(json.dumps(plan.as_json() | {"files": emit()}, indent=2))
    else:
        notes = (textwrap.fill(note, 110, break_on_hyphens=False) for note in plan.notes)
        print("\n\n".join("\n".join(paragraph) for paragraph in (*plan.describe(), notes)), flush=True)
        for path in emit():
            print(f"Wrote {path}")
    if plan.refusals:
        raise SetupError("\n".join(plan.refusals))
    return 0


class _ServerPlan:
    """Of a config with `models`."""

    def __init__(self, config: ServeConfig, question: Question) -> None:
        if question.request_rate:
            raise SetupError(
                "--request-rate searches for one model's layout. Plan that model by itself, without `models`."
            )
        self._plans: dict[str, _Plan] = {}
        for each in config.models:
            try:
                self._plans[each.names[0]] = _Plan.of(each, question, each.names[0])
            except SetupError as error:
                raise SetupError(f"{each.names[0]}: {error}") from None
        plans = self._plans.values()
        self.config = config.model_copy(update={"models": tuple(each.config for each in plans)})
        self.models = [each.pools for each in plans]
        self.refusals = [refusal for each in plans for refusal in each.refusals]
        self.notes = list(dict.fromkeys(note for each in plans for note in each.notes))
        rate = sum(each.front.tokens_per_second for each in plans if each.front)
        self._front = FrontSizing.of(rate) if rate and not self.refusals else None
        self._needs = None if self.refusals else Needs.of(self.models, config.ingress_replicas.most)

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": not self.refusals,
            "models": [{"name": name} | plan.as_json() for name, plan in self._plans.items()],
            "needs": self._needs and self._needs.as_json(),
            "front": self._front and asdict(self._front),
        }

    def describe(self) -> Iterator[Iterable[str]]:
        for plan in self._plans.values():
            yield from plan.describe_replicas()
        if self._needs:
            yield self._needs.describe()
        if self._front:
            yield _describe_front(self._front)


class _Plan:
    """Of one model."""

    def __init__(
        self,
        config: ServeConfig,
        question: Question,
        calibrations: Mapping[Role, Calibration],
        *,
        name: str | None = None,
        fillings: Sequence[Filling] = (),
        shortlist: Shortlist | None = None,
    ) -> None:
        self.config, self.pools = config, Pools.planned(config)
        self.models, self._generates = [self.pools], not self.pools.generating.last.model.pooling
        self._title = config.model if name in (None, config.model) else f"{name} ({config.model})"
        self._calibrations, self._shortlist = calibrations, shortlist
        self._fillings = fillings if self._generates else ()
        specs, compiles = self.pools.specs, has_libtpu() and not shortlist
        constants = {role: each.constants for role, each in calibrations.items()}
        self.sizings = {role: ReplicaSizing.of(specs[role], constants[role], compiles) for role in specs}
        too_large = (role for role, sizing in self.sizings.items() if sizing.shortfall)
        self.remedies = {role: smallest_layouts(specs[role]) for role in too_large}
        self._expected: dict[Role, Expected] = {}
        self.refusals = [
            _refusal(self._subject(role), self.sizings[role], found) for role, found in self.remedies.items()
        ]
        self.front: FrontSizing | None = None
        if self.remedies or not self._generates:
            return
        role = self.pools.generating.role
        rate = self.sizings[role].tokens_per_second
        if question.has_workload:
            models = {
                role: ReplicaModel.of(specs[role], self.sizings[role].pages or 0, constants[role])
                for role in specs
            }
            replicas = {role: scale.most for role, scale in self.pools.scales.items()}
            self._expected = expect(models, replicas, question)
            rate = self._expected[role].tokens_per_second
        self.front = FrontSizing.of(rate * self.pools.scales[role].most)

    @classmethod
    def of(cls, config: ServeConfig, question: Question, name: str | None = None) -> Self:
        types = {role: options.tpu for role, (options, _) in config.pools().items() if options.tpu}
        if len(types) < len(config.pools()):
            raise SetupError("A plan is for a type of slice. Give one, such as --tpu v6e-16.")
        calibrations = {
            role: calibration_for(SliceType.parse(tpu).generation, question.selftest)
            for role, tpu in types.items()
        }
        if question.request_rate:
            return cls.searched(config, question, calibrations.popitem()[1])
        config, fillings = fill_slice(config, question, next(iter(calibrations.values())).constants)
        if sys.stderr.isatty() and has_libtpu():
            print("Compiling the stages' largest programs, which can take a minute or two", file=sys.stderr)
        return cls(config, question, calibrations, name=name, fillings=fillings)

    @classmethod
    def searched(cls, config: ServeConfig, question: Question, calibration: Calibration) -> Self:
        """Of the best deployment, at the load that each replica would have."""
        search = LayoutSearch(config, question, calibration.constants)
        best, *_ = deployments = search.cheapest()
        front = FrontSizing.of((question.request_rate or 0) * search.lengths.output_len)
        ingresses = {"ingress_replicas": Scale(least=front.ingress_cores, most=front.ingress_cores)}
        settings = best.settings | ({} if "ingress_replicas" in config.model_fields_set else ingresses)
        steady = replace(
            question,
            request_rate=None,
            ttft=None,
            tpot=None,
            price=None,  # The shortlist has the cost, of whole slices.
            concurrency=round(best.generating.prediction.concurrency),
        )
        plan = cls(
            config.model_copy(update=settings),
            steady,
            {pool.model.spec.role: calibration for pool in best.pools},
            shortlist=Shortlist(deployments, search.lengths, question),
        )
        plan.front = front
        return plan

    def as_json(self) -> dict[str, Any]:
        pools = [
            _as_json(role, sizing, self.remedies.get(role, []))
            | {"prediction": asdict(self._calibrations[role])}
            | (
                {"expected": self._expected[role].as_json(self._calibrations[role].ratios)}
                if self._expected
                else {}
            )
            for role, sizing in self.sizings.items()
        ]
        return {
            "model": self.config.model,
            "fits": not self.remedies,
            "compiled": any(sizing.compiled for sizing in self.sizings.values()),
            "pools": pools,
            "front": self.front and asdict(self.front),
            "compared": fillings_as_json(self._fillings),
            "search": self._shortlist and self._shortlist.as_json(),
        }

    def describe(self) -> Iterator[Iterable[str]]:
        """In paragraphs."""
        yield from self.describe_replicas()
        if self.front:
            yield _describe_front(self.front)

    def describe_replicas(self) -> Iterator[Iterable[str]]:
        ratios = {role: each.ratios for role, each in self._calibrations.items()}
        if self._shortlist:
            yield self._shortlist.describe(ratios[self.pools.generating.role])
        for role, sizing in self.sizings.items():
            yield _describe(self._subject(role), sizing, ratios[role])
            if self._expected:
                yield self._expected[role].describe(role, ratios[role])
        if any(each.prediction for each in self._fillings):
            yield describe_fillings(self._fillings, ratios[self.pools.generating.role])

    @property
    def notes(self) -> list[str]:
        notes = [_UNCOMPILED.format("a search never does" if self._shortlist else "libtpu is not installed")]
        notes *= bool(self._shortlist) or not has_libtpu()
        if not self.remedies:
            notes += dict.fromkeys(each.caveat for each in self._calibrations.values())
            notes += [_UNQUEUED] * bool(self._shortlist)
            notes += [_UNMODELLED] * bool(self.config.speculative_config or self.config.enable_lora)
        return notes

    def _subject(self, role: Role) -> str:
        return self._title if role == Role.BOTH else f"The {role} pool of {self._title}"


def _describe_front(front: FrontSizing) -> Iterator[str]:
    yield (
        f"Ingress cores: {front.ingress_cores}, for {front.tokens_per_second:,.0f} tokens/s from all "
        f"replicas, in answers of {ANSWER_TOKENS}. Set them with --ingress-replicas."
    )


def _as_json(role: Role, sizing: ReplicaSizing, remedies: list[Layout]) -> dict[str, Any]:
    return {
        "role": role,
        "weight_bytes": sum(stage.weight_bytes for stage in sizing.stages),
        "kv_tokens": sizing.stages[0].kv_tokens,
        "shortfall_bytes_per_chip": sizing.shortfall,
        **{name: value for name, value in asdict(sizing).items() if name != "pages"},
        "layouts_that_fit": list(map(asdict, remedies)),
    }


def _describe(subject: str, sizing: ReplicaSizing, ratios: Ratios) -> Iterator[str]:
    layout = sizing.layout
    yield f"{subject} {'does not fit' if sizing.shortfall else 'fits'} {layout.slices} x {layout.tpu}"
    yield f"  {layout.flags} --hosts-per-stage {layout.hosts_per_stage}, with {sizing.kernels}"
    for number, stage in enumerate(sizing.stages):
        first, end = stage.layers
        yield f"\nStage {number}: layers {first} to {end - 1}, {format_bytes(stage.weight_bytes)} of weights"
        yield from (f"  {name:<19}{text}" for name, text in _rows(stage, sizing, ratios))


def _rows(stage: StageSizing, sizing: ReplicaSizing, ratios: Ratios) -> Iterator[tuple[str, str]]:
    chip = stage.per_chip
    yield "usable per chip", format_bytes(chip.usable)
    yield "  weights", format_bytes(chip.weights)
    if chip.state:
        yield "  slots' state", format_bytes(chip.state)
    scratch = format_bytes(chip.scratch) + ("" if sizing.compiled else ", an allowance")
    yield "  scratch", scratch if chip.scratch else "not measured"
    yield "  KV", format_bytes(chip.kv) + ("" if stage.estimate else " at the least")
    if chip.indexer_keys:
        yield "    indexer keys", format_bytes(chip.indexer_keys)
    if chip.recurrent_states:
        running = f"for {stage.recurrent_states:,} requests"
        yield "  recurrent state", f"{format_bytes(chip.recurrent_states)}, {running}"
        yield "  snapshots", f"{format_bytes(chip.snapshots)}, for {stage.snapshots:,} prefixes"
    if chip.shortfall:
        yield "  short by", format_bytes(chip.shortfall)
    if bound := stage.estimate:
        requests = f"{stage.full_length_requests:,} requests of {sizing.max_model_len:,}"
        yield "KV capacity", f"{stage.kv_tokens:,} tokens, or {requests}"
        prompts = f"for prompts of {bound.context_tokens:,}"
        yield (
            "prefill estimate",
            f"about {rate_in_range(bound.prefill_tokens_per_second, ratios)} tokens/s {prompts}",
        )
        if (seconds := bound.decode_step_seconds) and (rate := bound.decode_tokens_per_second):
            batch = f"for {bound.decode_requests:,} such requests, {seconds * 1e3:.1f} ms a step"
            yield "decode estimate", f"about {rate_in_range(rate, ratios)} tokens/s {batch}"


def _refusal(subject: str, sizing: ReplicaSizing, remedies: list[Layout]) -> str:
    chip = max((stage.per_chip for stage in sizing.stages), key=lambda chip: chip.shortfall)
    amount = format_bytes(chip.shortfall) if chip.scratch else f"at least {format_bytes(chip.shortfall)}"
    lines = [
        f"{subject} is too large for {sizing.layout.slices} x {sizing.layout.tpu} by {amount} on each chip."
    ]
    if chip.shortfall < chip.kv:
        lines.append("The weights fit, so a lower --max-model-len or a smaller KV pool may be enough.")
    lines.append("The smallest layouts that fit:" if remedies else "No layout of this generation fits.")
    lines += (f"  {layout.flags}  ({layout.slices} x {layout.tpu})" for layout in remedies)
    return "\n".join(lines)
