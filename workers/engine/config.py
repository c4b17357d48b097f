"""vLLM's configuration for a replica."""

import json
from argparse import Namespace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from podline.runner.errors import SetupError
from podline.workers.config.options import VllmOptions
from podline.workers.config.replica_spec import ReplicaSpec, Role
from podline.workers.engine.core.connector import PodlineConnector
from podline.workers.engine.core.executor import PipelineExecutor
from podline.workers.engine.core.ranks import RANKS, RankedScheduler
from podline.workers.engine.core.scheduler import EvenScheduler

_DRAFT_ARCHITECTURES = ("Eagle3LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM")


class _StagedModel(torch.nn.Module):
    """Stands in for vLLM's torch model, which it would import in a subprocess to learn what it supports."""

    supports_pp = supports_lora = True
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {}
    embedding_modules: ClassVar[dict[str, str]] = {}

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


class VllmSettings(NamedTuple):
    arguments: Namespace
    config: VllmConfig


def vllm_settings(spec: ReplicaSpec) -> VllmSettings:
    model = spec.last.model
    for architecture in (model.architecture, *_DRAFT_ARCHITECTURES):
        ModelRegistry.register_model(architecture, _StagedModel)
    if model.vision:
        from podline.workers.engine.multimodal import processors  # Slow to import.

        stand_in = processors.with_images(_StagedModel, type(model.vision))  # type: ignore[arg-type]
        ModelRegistry.register_model(model.architecture, stand_in)
    arguments = make_arg_parser(_Parser()).parse_args(_command_line(spec))
    arguments.distributed_executor_backend = PipelineExecutor
    if spec.options.async_scheduling and len(spec.stages) > 1:
        arguments.scheduler_cls = EvenScheduler
    if spec.last.dp > 1:
        arguments.scheduler_cls, arguments.additional_config = RankedScheduler, {RANKS: spec.last.dp}
    try:
        validate_parsed_serve_args(arguments)
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise SetupError(f"vLLM refuses these options: {error}") from error
    if model.vision:
        processors.configure(config, model.vision, spec)
    return VllmSettings(arguments, config)


def _command_line(spec: ReplicaSpec) -> list[str]:
    """vLLM isn't told of tp and dp: it sees one worker for each stage."""
    options, limits = spec.options, spec.limits
    flags: dict[str, Any] = options.model_dump(include=set(VllmOptions.model_fields), exclude_none=True) | {
        "model": str(spec.source.folder()),
        "allowed_origins": json.dumps(options.allowed_origins),
        "dtype": spec.last.dtype,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.slots,
        "max_num_batched_tokens": limits.step_tokens,
        "block_size": limits.page_size,
        "pipeline_parallel_size": len(spec.stages),
        # One prompt can then fill several stages.
        "pp_microbatch_min_tokens": max(limits.step_tokens // 4, 32),
        "enforce_eager": True,
    }
    if spec.last.model.quantization:  # vLLM would look for its own kernels for it.
        flags["hf_overrides"] = flags.get("hf_overrides", {}) | {"quantization_config": None}
    if speculation := options.speculative_config:
        draft = {"model": str(spec.draft_source.folder())} if spec.draft_source else {}
        flags["speculative_config"] = draft | {
            key: speculation[key] for key in ("method", "num_speculative_tokens")
        }
    if spec.last.model.vision:
        flags |= options.model_dump(include={"limit_mm_per_prompt", "mm_processor_kwargs"}, exclude_none=True)
        # vLLM's cache would leave out pixels that one engine has seen. Here, any replica may get a request.
        flags |= {"mm_processor_cache_gb": 0, "encoder_cache_size": limits.image_tokens or 1}
    if spec.role != Role.BOTH:
        flags["kv_transfer_config"] = {
            "kv_connector": PodlineConnector.__name__,
            "kv_connector_module_path": PodlineConnector.__module__,
            "kv_role": "kv_producer" if spec.role == Role.PREFILL else "kv_consumer",
            "kv_load_failure_policy": "recompute",
        }
    line = ["--served-model-name", *(flags.pop("served_model_name") or [options.model])]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            line.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            line.append(f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return line
