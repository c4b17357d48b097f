"""All that decides a server's answers, and nothing else. A batch keeps it in its rows.

Later releases have to give the same record for the same files and flags. So a flag at its default is left
out, and a flag that is added later changes no record until someone uses it.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podline.cluster.config.parsing import flag_of
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.runner.errors import SetupError
from podline.workers.sources.pins import digest_of

# A test holds every other flag to a list of those that change no answer, or that `made_with` works out.
AS_GIVEN = """
    tokenizer_mode chat_template chat_template_content_format response_role default_chat_template_kwargs
    override_generation_config enable_auto_tool_choice tool_call_parser exclude_tools_when_tool_choice_none
    tool_strict_level reasoning_parser reasoning_config reasoning_effort_map structured_outputs_config
    return_tokens_as_token_ids logprobs_mode hf_overrides pooler_config quantization quantize_activations seed
    mm_processor_kwargs enable_return_routed_experts
""".split()  # noqa: SIM905
_LONGEST_VALUE = 40
_DIGITS = 16


def made_with(config: ServeConfig, models: Sequence[Pools]) -> dict[str, str]:
    """Of several models, it has a digest of that record for each name that a request can give."""
    if len(models) == 1:
        return _of_one(config.each_model[0], models[0])
    records = {}
    for each, pools in zip(config.each_model, models, strict=True):
        record = _of_one(each, pools)
        adapters = {module.name: record.pop(f"--lora-modules {module.name}") for module in each.lora_modules}
        for name, adapter in (dict.fromkeys(each.names, "") | adapters).items():
            records[f"the model {name}"] = _digest(json.dumps([record, adapter], sort_keys=True).encode())
    return records


def _of_one(config: ServeConfig, pools: Pools) -> dict[str, str]:
    spec = pools.generating
    options, source, model = spec.options, spec.source, spec.last.model
    record = {
        "weights": "dummy" if spec.has_dummy_weights else source.weights_identity[:_DIGITS],
        "configs": digest_of(source.small_files)[:_DIGITS],
        "--dtype": spec.last.dtype,
        "--max-model-len": str(spec.limits.max_model_len),
    }
    given = options.model_dump(include=set(AS_GIVEN), exclude_defaults=True)
    record |= {flag_of(name): _shown(value) for name, value in sorted(given.items())}
    worked_out = {
        "--runner": model.pooling and "pooling",
        "--kv-cache-dtype": spec.last.kv_dtype,
        "--tokenizer": spec.tokenizer and digest_of(spec.tokenizer.small_files)[:_DIGITS],
        "--generation-config": _generation_config(options.generation_config),
        "--tool-parser-plugin": options.tool_parser_plugin and _content(options.tool_parser_plugin),
        "--reasoning-parser-plugin": options.reasoning_parser_plugin
        and _content(options.reasoning_parser_plugin),
    }
    record |= {name: value for name, value in worked_out.items() if value}
    for module in config.lora_modules:
        record[f"--lora-modules {module.name}"] = options.find(module.path).identity[:_DIGITS]
    return record


def _generation_config(choice: str) -> str | None:
    if choice in ("auto", "vllm"):
        return None if choice == "auto" else choice
    return _content(f"{choice}/generation_config.json")


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_VALUE else _digest(text.encode())


def _content(path: str) -> str:
    try:
        return _digest(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise SetupError(f"Could not read {path}: {error.strerror}.") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]
