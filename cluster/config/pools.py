"""A config, worked out into pools of replicas."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from podline.cluster.config.serve import Scale, ServeConfig
from podline.cluster.tpu.discovery import discover
from podline.cluster.tpu.slices import Footprint, SliceType
from podline.runner.config import tensor_parallel_sizes
from podline.runner.errors import SetupError
from podline.runner.models.config import ModelConfig
from podline.runner.models.families import family_of
from podline.runner.models.hf_config import unknown_keys
from podline.workers.config.generation import GenerationDefaults
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import (
    ReplicaSpec,
    Role,
    line_up,
    read_hf_config,
    read_model,
    resolve_spec,
)
from podline.workers.sources.source import ModelSource

_SHARES = 16


class Files(NamedTuple):
    """What a model's settings name, as it was when the server first looked. All processes go by these."""

    model: ModelSource | None = None
    tokenizer: ModelSource | None = None
    draft: ModelSource | None = None
    generation: GenerationDefaults | None = None


_UNPINNED = Files()


@dataclass(frozen=True)
class Pools:
    specs: dict[Role, ReplicaSpec]
    scales: dict[Role, Scale]

    @classmethod
    def of(cls, config: ServeConfig, files: Files = _UNPINNED) -> Self:
        """The tokenizer and the template are pinned too, so that a later ingress finds no others."""
        with_text = config.model_copy(update={"chat_template": _template_text(config.chat_template)})
        pools = cls.planned(with_text, files)
        if config.tokenizer in (None, config.model) and not config.tokenizer_revision:
            return pools
        found = files.tokenizer or config.find(config.tokenizer or config.model, config.tokenizer_revision)
        return pools._with(tokenizer=found)

    @classmethod
    def planned(cls, config: ServeConfig, files: Files = _UNPINNED) -> Self:
        """It needs only the model's own files."""
        source, pools = files.model or config.find(config.model, config.revision), config.pools()
        if config.max_model_len == "auto":
            length = _longest_that_fits(config, source)
            return cls.planned(config.model_copy(update={"max_model_len": length}), files)
        specs = line_up(
            *(
                replace(_resolve(options, source, role, files), has_peers=has_peers(options, scale))
                for role, (options, scale) in pools.items()
            )
        )
        return cls({spec.role: spec for spec in specs}, {role: scale for role, (_, scale) in pools.items()})

    @property
    def files(self) -> Files:
        spec = self.generating
        return Files(spec.source, spec.tokenizer, spec.draft_source, spec.generation)

    def _with(self, **changes: Any) -> Self:
        return replace(self, specs={role: replace(spec, **changes) for role, spec in self.specs.items()})

    @property
    def notes(self) -> list[str]:
        """What start-up says about the model."""
        raw = read_hf_config(self.generating.options, self.generating.source)
        keys = ", ".join(unknown_keys(raw, family_of(raw).model_type))
        note = f"These keys of the model's config mean nothing to transformers, nor here: {keys}"
        return [note] if keys else []

    @property
    def generating(self) -> ReplicaSpec:
        """The pool that every request ends on."""
        return self.specs.get(Role.DECODE) or self.specs[Role.BOTH]

    @property
    def most_replicas(self) -> int:
        return sum(scale.most for scale in self.scales.values())

    def chips_on(self, slice_type: SliceType) -> int:
        return sum(
            footprint_of(spec, slice_type).chips * len(spec.stages) * self.scales[role].least
            for role, spec in self.specs.items()
        )

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"role": role, "least": self.scales[role].least, "most": self.scales[role].most}
            | {"tpu": spec.options.tpu, "pp": len(spec.stages), "tp": spec.last.tp, "dp": spec.last.dp}
            for role, spec in self.specs.items()
        ]


def has_peers(options: EngineOptions, scale: Scale) -> bool:
    """On TPUs even a single replica gets a peer, when a preemption replaces it."""
    return scale.most > 1 or bool(options.tpu)


def _template_text(template: str | None) -> str | None:
    if not (template and os.path.isfile(path := os.path.expanduser(template))):
        return template
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"--chat-template {path} can't be read as UTF-8 text: {error}") from None


def _resolve(
    options: EngineOptions, source: ModelSource, role: Role, files: Files = _UNPINNED
) -> ReplicaSpec:
    try:
        return resolve_spec(_fit_to_slice(options, source), source, role, files.draft, files.generation)
    except SetupError as error:
        raise error if role == Role.BOTH else SetupError(f"In the {role} pool: {error}") from None


def _longest_that_fits(config: ServeConfig, source: ModelSource) -> int:
    """To within a sixteenth. If nothing fits it is the least, which start-up refuses with its figures."""
    from podline.cluster.config.room import has_room  # It imports JAX.

    host = None
    if not all(options.tpu for options, _ in config.pools().values()):
        if config.address:
            raise SetupError("With --address, --max-model-len auto needs --tpu. Or give a number.")
        host = discover()

    def is_too_long(length: int) -> bool:
        pools = config.model_copy(update={"max_model_len": length}).pools()
        try:
            return not all(
                has_room(_resolve(options, source, role), host.slice_type if host else None)
                for role, (options, _) in pools.items()
            )
        except SetupError:
            return True

    longest = read_model(config, source).context_length
    while longest >= _SHARES:
        lengths = [longest * share // _SHARES for share in range(1, _SHARES + 1)]
        if fitting := bisect_left(lengths, True, key=is_too_long):
            return lengths[fitting - 1]
        longest = lengths[0]
    return _SHARES


def _fit_to_slice(options: EngineOptions, source: ModelSource) -> EngineOptions:
    """By default a stage takes its whole slice, with a process on each host."""
    if options.tpu is None:
        return options
    slice_type, dp = SliceType.parse(options.tpu), options.data_parallel_size
    if (tp := options.tensor_parallel_size) is None:
        if slice_type.devices % dp:
            raise SetupError(
                f"--data-parallel-size {dp} can't divide a {slice_type}'s {slice_type.devices} devices."
            )
        tp, model = slice_type.devices // dp, read_model(options, source)
        if tp != (widest := widest_split(model, tp)):
            raise SetupError(
                f"This model's {model.heads} heads and {model.kv_heads} KV heads can't be divided among {tp} "
                f"devices. To fill a {slice_type}, use -tp {widest} -dp {slice_type.devices // widest}."
            )
    hosts = Footprint.of(slice_type, tp * dp, options.hosts_per_stage).hosts
    return options.model_copy(
        update={"tpu": str(slice_type), "tensor_parallel_size": tp, "hosts_per_stage": hosts}
    )


def widest_split(model: ModelConfig, devices: int) -> int:
    """The largest tensor-parallel size that suits both the model and the devices."""
    return max(size for size in tensor_parallel_sizes(model) if devices % size == 0)


def require_room_on(slice_type: SliceType | None, models: Sequence[Pools]) -> None:
    """For a Ray of one host, which has chips of this type or none. No other host will ever join."""
    advice = "Join a cluster with --address, or try the layout with `podline plan`."
    for wanted in filter(None, (spec.options.tpu for pools in models for spec in pools.specs.values())):
        if SliceType.parse(wanted) != slice_type:
            found = f"is part of a {slice_type}" if slice_type else "has no TPU chips"
            raise SetupError(f"--tpu asks for a {wanted}, and this machine {found}. {advice}")
    chips = sum(pools.chips_on(slice_type) for pools in models) if slice_type else 0
    if slice_type and chips > (here := slice_type.chips_per_host):
        raise SetupError(f"The stages need {chips} chips, and this machine has {here}. {advice}")


def footprint_of(spec: ReplicaSpec, slice_type: SliceType) -> Footprint:
    return Footprint.of(slice_type, spec.last.tp * spec.last.dp, spec.hosts_per_stage)
