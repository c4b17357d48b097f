"""A revision: one model's settings and pinned files. It never changes, and a roll-out replaces it."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec

from podline.cluster.config.pools import Files, Pools, footprint_of, has_peers
from podline.cluster.config.serve import OF_THE_ADDRESS, ServeConfig
from podline.cluster.config.vetting import vet_adapter
from podline.cluster.tpu.slices import SliceType
from podline.workers.config.replica_spec import ReplicaSpec, Role
from podline.workers.host.caches import code_digest
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask

# No replica reads these, so to change them restarts none.
_OF_THE_FRONT_END = OF_THE_ADDRESS | {
    *("model", "served_model_name", "seed", "stream_interval", "response_role", "return_tokens_as_token_ids"),
    *("chat_template", "chat_template_content_format", "trust_request_chat_template"),
    *("default_chat_template_kwargs", "reasoning_config", "reasoning_effort_map", "generation_config"),
    *("enable_auto_tool_choice", "tool_call_parser", "tool_parser_plugin", "tool_strict_level"),
    *("exclude_tools_when_tool_choice_none", "override_generation_config", "enable_request_id_headers"),
    *("enable_prompt_tokens_details", "enable_force_include_usage"),
    *("allowed_media_domains", "allowed_local_media_path"),
}
# With the files, these decide what a replica makes of a request's tokens.
_OF_THE_ANSWER = {
    *("load_format", "hf_overrides", "runner", "pooler_config", "logprobs_mode", "mm_processor_kwargs"),
    *("kv_cache_dtype", "quantization", "quantize_activations", "tokenizer_mode"),
    *("structured_outputs_config", "reasoning_parser", "reasoning_parser_plugin"),
}


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:12]


def answers_of(spec: ReplicaSpec) -> str:
    """The same for replicas that make the same of a request's tokens, whatever their layout."""
    files = spec.source.identity, spec.tokenizer and spec.tokenizer.identity
    return digest(files, spec.last.dtype, spec.options.model_dump(include=_OF_THE_ANSWER))


def this_release() -> str:
    return code_digest("cluster", "workers")[:12]


class Chips(NamedTuple):
    """What one replica takes. Without --tpu the type is empty, and any chips will do."""

    slice_type: str
    total: int


@dataclass(frozen=True)
class Recipe:
    """A revision as it is stored and sent. Each process works the rest out, by its own release's code."""

    settings: dict[str, Any]
    files: Files
    adapters: tuple[AdapterTask, ...]  # of --lora-modules
    chips: dict[Role, Chips]
    # The controller sets these.
    number: int = 0  # of the config that brought it
    release: str = ""
    build: str = ""  # Revisions with the same one share their replicas.

    @classmethod
    def of(cls, config: ServeConfig, pools: Pools, updated: WeightsTask | None = None) -> Self:
        """It reads the adapters' files. Their ids are given out when they are loaded."""
        spec = pools.generating
        resolved = {name: getattr(spec.options, name) for name in ("chat_template", "max_model_len")}
        adapters = (vet_adapter(module, spec, updated) for module in config.lora_modules)
        return cls(
            config.model_copy(update=resolved).settings,
            pools.files,
            tuple(msgspec.structs.replace(each, id=0) for each in adapters),
            {role: _chips_of(each) for role, each in pools.specs.items()},
        )

    @cached_property
    def config(self) -> ServeConfig:
        return ServeConfig(**self.settings)

    @property
    def name(self) -> str:
        return self.config.names[0]

    def numbered(self, number: int, earlier: "Recipe | None" = None) -> "Recipe":
        """As a revision of this release. If it says the same as the earlier one, it is that one."""
        pools = [
            (role, options.model_dump(exclude=set(_OF_THE_FRONT_END)), has_peers(options, scale))
            for role, (options, scale) in self.config.pools().items()
        ]
        release = this_release()
        build = digest(pools, self.files._replace(generation=None), self.config.drain_timeout, release)
        recipe = replace(self, number=number, release=release, build=build)
        return earlier if earlier and replace(recipe, number=earlier.number) == earlier else recipe

    @property
    def base(self) -> str:
        """Names the first weights. Adapters and updated weights belong to these, and outlast all else."""
        assert self.files.model
        return digest(self.files.model.weights_identity, self.config.load_format == "dummy")

    def resolve(self) -> "Revision":
        """It reads the model's small files."""
        return Revision(self.config, Pools.of(self.config, self.files), self.number, self.build, self.base)


def _chips_of(spec: ReplicaSpec) -> Chips:
    if spec.options.tpu is None:
        return Chips("", spec.last.tp * spec.last.dp * len(spec.stages))
    return Chips(
        spec.options.tpu, footprint_of(spec, SliceType.parse(spec.options.tpu)).chips * len(spec.stages)
    )


@dataclass(frozen=True, eq=False)
class Revision:
    config: ServeConfig
    pools: Pools
    number: int = 1
    build: str = ""
    base: str = ""

    def covers(self, other: "Revision") -> bool:
        """Whether its replicas can go on with any request that the other has taken in, to the same text."""
        return self.build == other.build or (
            self.answers == other.answers
            and all(ours >= theirs for ours, theirs in zip(self._limits, other._limits, strict=True))
        )

    @cached_property
    def answers(self) -> str:
        return answers_of(self.pools.generating)

    @cached_property
    def _limits(self) -> tuple[int, ...]:
        limits, lora = self.pools.generating.limits, self.pools.generating.last.lora
        images = limits.largest_image, limits.image_tokens
        promises = self.pools.generating.last.returns_experts, self.pools.generating.last.batch_invariant
        return limits.max_model_len, limits.max_logprobs, lora.rank if lora else 0, *images, *promises

    @cached_property
    def page_format(self) -> str:
        """Pages travel only between replicas with the same one."""
        spec, last = self.pools.generating, self.pools.generating.last
        layout = spec.limits.page_size, last.layer_runs, last.drafter, spec.options.kernels, spec.has_peers
        return digest(spec.model_id, self.answers, layout)
