"""vLLM's configuration for a replica."""

import copy
import functools
import json
import logging
from argparse import Namespace
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
import vllm.config.model
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import init_parser_plugin, make_arg_parser, validate_parsed_serve_args
from vllm.exceptions import VLLMClientError
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from podline.runner.errors import SetupError
from podline.runner.models.families import family_of
from podline.runner.models.hf_config import load_config
from podline.workers.config.options import VllmOptions
from podline.workers.config.replica_spec import ReplicaSpec, read_hf_config
from podline.workers.engine.hooks import require, wrap


class _StagedModel(torch.nn.Module):
    """Stands in for vLLM's torch model, which it would import in a subprocess to learn what it supports."""

    supports_lora = True
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {}
    embedding_modules: ClassVar[dict[str, str]] = {}

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


class _StagedPoolingModel(_StagedModel):
    is_pooling_model = True


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


class VllmSettings(NamedTuple):
    arguments: Namespace
    config: VllmConfig


def vllm_settings(spec: ReplicaSpec) -> VllmSettings:
    _set_up_logging()
    _hide_modules()
    model, hf_config = spec.last.model, _hf_config(spec)
    stand_in: type = _StagedPoolingModel if model.pooling else _StagedModel
    if model.vision:
        from podline.workers.engine.multimodal import processors  # Slow to import.

        stand_in = processors.with_images(stand_in, hf_config.model_type)
    ModelRegistry.register_model(model.architecture, stand_in)
    arguments = make_arg_parser(_Parser()).parse_args(_command_line(spec))
    # vLLM calls this with a dummy before the config that it has read.
    arguments.hf_overrides = lambda theirs: theirs if theirs.model_type.startswith("dummy_") else hf_config
    arguments.api_key = [""]  # Ours is checked on every route. vLLM's own check would cover only some.
    arguments.enable_scale_out = True  # For /inference/v1/generate. Its other routes are dropped.
    arguments.renderer_num_workers = 3  # vLLM then makes four tokenizers, one for each of our threads.
    try:
        init_parser_plugin(arguments)
        validate_parsed_serve_args(arguments)
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise SetupError(f"vLLM refuses these options: {error}") from error
    arguments.model = spec.options.model  # /v1/models shows it, and not our copy of its files.
    if spec.last.layer_runs:  # With this, vLLM has the series of requests that wait for pages.
        config.kv_transfer_config = SimpleNamespace(is_kv_consumer=True, kv_connector=None)
    require(config.model_config.hf_config is hf_config, "hf_overrides")
    if model.vision:
        processors.configure(config, model.vision, spec)
    return VllmSettings(arguments, config)


@functools.cache
def _set_up_logging() -> None:
    """In the place of vLLM's own set-up, which VLLM_ENVIRONMENT switches off."""
    logger, handler = logging.getLogger("vllm"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(name)s: %(message)s"))
    handler.addFilter(_is_not_the_clients_fault)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.WARNING)
    logging.getLogger("vllm.entrypoints.pooling.scoring.api_router").disabled = True  # It objects to /v1/.


@functools.cache
def _hide_modules() -> None:
    """Podline reads the modules itself, and vLLM would refuse a snapshot's links to them."""
    wrap(vllm.config.model, "get_pooling_config")(lambda *_: None)


def _is_not_the_clients_fault(record: logging.LogRecord) -> bool:
    """The client is told of its own mistakes, and their messages may quote its text."""
    return not (record.exc_info and isinstance(record.exc_info[1], VLLMClientError))


def _hf_config(spec: ReplicaSpec) -> PreTrainedConfig:
    """In the place of the one that vLLM has read, so that it and the stages can't disagree."""
    raw = copy.deepcopy(dict(read_hf_config(spec.options, spec.source)))
    for section in raw, raw.get("text_config") or {}:
        section.pop("quantization_config", None)  # vLLM would look for its own kernels for it.
    config = load_config(raw, family_of(raw).model_type)
    config.architectures = [spec.last.model.architecture]
    config.model_max_length = spec.limits.max_model_len  # That was checked against ours, which knows of YaRN.
    if pooling := spec.last.model.pooling:
        config.is_matryoshka = raw.get("is_matryoshka", True)  # Few checkpoints that are say so.
        config.use_sep_token = not pooling.inputs.joins_pairs
        config.embedding_size = pooling.width(spec.last.model.hidden_size)
        config.num_labels = config.embedding_size if pooling.score_activation else config.num_labels
    return config


def _tokenizer_mode(spec: ReplicaSpec) -> str:
    """vLLM knows a Mistral repository by weights that we don't download."""
    options, names = spec.options, {pin.name for pin in (spec.tokenizer or spec.source).small_files}
    is_mistrals = any(name == "tekken.json" or name.startswith("tokenizer.model.v") for name in names)
    if options.tokenizer_mode == "auto" and is_mistrals and "tokenizer.json" not in names:
        return "mistral"
    return options.tokenizer_mode


def _command_line(spec: ReplicaSpec) -> list[str]:
    """vLLM runs no model and schedules nothing, so it is told nothing of the layout."""
    options, limits = spec.options, spec.limits
    flags: dict[str, Any] = options.model_dump(include=set(VllmOptions.model_fields), exclude_none=True) | {
        "model": str(spec.source.folder()),
        "config_format": "hf",
        "tokenizer_mode": _tokenizer_mode(spec),
        "allowed_origins": json.dumps(options.allowed_origins),
        "allowed_methods": json.dumps(options.allowed_methods or ["*"]),
        "allowed_headers": json.dumps(options.allowed_headers or ["*"]),
        "dtype": spec.last.dtype,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.slots,
        "max_num_batched_tokens": limits.step_tokens,
        "block_size": limits.page_size,
        "async_scheduling": False,
        "enforce_eager": True,
        "runner": "generate",
    }
    if pooling := spec.last.model.pooling:
        # vLLM needs only to know whether a text may be read in chunks.
        method = "MEAN" if spec.last.model.takes_whole_prompts else "LAST"
        pooler = {"seq_pooling_type": method, "use_activation": pooling.use_activation}
        flags |= {"runner": "pooling", "pooler_config": pooler}
    flags.pop("tokenizer_revision", None)  # vLLM is given a folder, which has no revisions.
    flags["tokenizer"] = str((spec.tokenizer or spec.source).folder())
    if options.download_dir:
        flags["download_dir"] = options.download_dir
    if spec.last.drafts:  # Grammars and metrics need their number, whichever drafter makes them.
        flags["speculative_config"] = {"method": "ngram", "num_speculative_tokens": spec.last.drafts}
    if spec.last.model.vision:
        flags |= options.model_dump(include={"limit_mm_per_prompt", "mm_processor_kwargs"}, exclude_none=True)
        flags["limit_mm_per_prompt"] = flags.get("limit_mm_per_prompt", {}) | {"audio": 0, "video": 0}
        # vLLM's cache would leave out pixels that one engine has seen. Here, any replica may get a request.
        flags |= {"mm_processor_cache_gb": 0, "encoder_cache_size": limits.image_tokens or 1}
    line = ["--served-model-name", *(flags.pop("served_model_name") or [options.model])]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            line.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            line.append(f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return line
