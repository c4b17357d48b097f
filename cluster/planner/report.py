"""`podline plan`: prints a plan for people or for scripts, and writes the files that deploy it."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.cluster.planner.emit import write_deployment
from podline.cluster.planner.front import ANSWER_TOKENS, FrontSizing
from podline.cluster.planner.sizing import Layout, ReplicaSizing, StageSizing, choose_layout, smallest_layouts
from podline.runner.budget import format_bytes
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import Role
from podline.workers.host.libtpu import has_libtpu

_UNCOMPILED = (
    "Nothing was compiled, since libtpu is not installed. Weights and KV are exact, but scratch space is "
    "an allowance, and a step that the compiler would refuse goes unnoticed."
)


def show_plan(config: ServeConfig, as_json: bool, folder: Path | None) -> int:
    """Raises a SetupError, after printing the plan, if a pool doesn't fit."""
    config = choose_layout(config)
    pools = Pools.of(config)
    if sys.stderr.isatty() and has_libtpu():
        print("Compiling the stages' largest programs, which can take a minute or two", file=sys.stderr)
    sizings = {role: ReplicaSizing.of(spec) for role, spec in pools.specs.items()}
    remedies = {role: smallest_layouts(pools.specs[role]) for role in sizings if sizings[role].shortfall}
    role = pools.generating.role
    front = None if remedies else FrontSizing.of(sizings[role].tokens_per_second * pools.scales[role].most)

    def emit() -> list[str]:
        return list(map(str, write_deployment(folder, config, pools))) if folder and not remedies else []

    if as_json:
        each = [_as_json(role, sizing, remedies.get(role, [])) for role, sizing in sizings.items()]
        compiled = any(sizing.compiled for sizing in sizings.values())
        report = {
            "model": config.model,
            "fits": not remedies,
            "compiled": compiled,
            "pools": each,
            "front": front and asdict(front),
            "files": emit(),
        }
        print(json.dumps(report, indent=2))
    else:
        for role, sizing in sizings.items():
            print("\n".join(_describe(_subject(config, role), sizing)), end="\n\n", flush=True)
        if front:
            print(
                f"Ingress cores: {front.ingress_cores}, for {front.tokens_per_second:,.0f} tokens/s from all "
                f"replicas, in answers of {ANSWER_TOKENS}. Set them with --ingress-replicas.\n"
            )
        if not has_libtpu():
            print(_UNCOMPILED)
        if not remedies:
            print("Speeds are roofline estimates: upper bounds from the chips' peaks, and not measurements.")
        for path in emit():
            print(f"Wrote {path}")
    if remedies:
        refusals = (
            _refusal(_subject(config, role), sizings[role], found) for role, found in remedies.items()
        )
        raise SetupError("\n".join(refusals))
    return 0


def _subject(config: ServeConfig, role: Role) -> str:
    return config.model if role == Role.BOTH else f"The {role} pool of {config.model}"


def _as_json(role: Role, sizing: ReplicaSizing, remedies: list[Layout]) -> dict[str, Any]:
    return {
        "role": role,
        "weight_bytes": sum(stage.weight_bytes for stage in sizing.stages),
        "kv_tokens": sizing.stages[0].kv_tokens,
        "shortfall_bytes_per_chip": sizing.shortfall,
        **asdict(sizing),
        "layouts_that_fit": list(map(asdict, remedies)),
    }


def _describe(subject: str, sizing: ReplicaSizing) -> Iterator[str]:
    layout = sizing.layout
    yield f"{subject} {'does not fit' if sizing.shortfall else 'fits'} {layout.slices} x {layout.tpu}"
    yield f"  {layout.flags} --hosts-per-stage {layout.hosts_per_stage}, with {sizing.kernels}"
    for number, stage in enumerate(sizing.stages):
        first, end = stage.layers
        yield f"\nStage {number}: layers {first} to {end - 1}, {format_bytes(stage.weight_bytes)} of weights"
        yield from (f"  {name:<19}{text}" for name, text in _rows(stage, sizing))


def _rows(stage: StageSizing, sizing: ReplicaSizing) -> Iterator[tuple[str, str]]:
    chip = stage.per_chip
    yield "usable per chip", format_bytes(chip.usable)
    yield "  weights", format_bytes(chip.weights)
    if chip.state:
        yield "  sampler state", format_bytes(chip.state)
    scratch = format_bytes(chip.scratch) + ("" if sizing.compiled else ", an allowance")
    yield "  scratch", scratch if chip.scratch else "not measured"
    yield "  KV", format_bytes(chip.kv) + ("" if stage.estimate else " at the least")
    if chip.indexer_keys:
        yield "    indexer keys", format_bytes(chip.indexer_keys)
    if chip.recurrent_states:
        yield (
            "  recurrent state",
            f"{format_bytes(chip.recurrent_states)}, for {stage.recurrent_states:,} requests",
        )
        yield "  snapshots", f"{format_bytes(chip.snapshots)}, for {stage.snapshots:,} prefixes"
    if chip.shortfall:
        yield "  short by", format_bytes(chip.shortfall)
    if bound := stage.estimate:
        requests = f"{stage.full_length_requests:,} requests of {sizing.max_model_len:,}"
        yield "KV capacity", f"{stage.kv_tokens:,} tokens, or {requests}"
        prompts = f"for prompts of {bound.context_tokens:,}"
        yield "prefill estimate", f"at most {bound.prefill_tokens_per_second:,.0f} tokens/s {prompts}"
        batch = (
            f"for {bound.decode_requests:,} such requests, {bound.decode_step_seconds * 1e3:.1f} ms a step"
        )
        yield "decode estimate", f"at most {bound.decode_tokens_per_second:,.0f} tokens/s {batch}"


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
