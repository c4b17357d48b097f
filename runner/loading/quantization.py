"""8-bit weights: which formats are taken, and which of a model's matrices are held in them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, Self

from podline.runner.errors import SetupError

FP8: Final = "float8_e4m3fn"
# Activations are never quantized here, and KV pages find their own scales.
SPARE_SCALES = r".*\.(input_scale(_ub)?|activation_scale|[qkv]_scale|kv_scale|prob_scale)"


@dataclass(frozen=True)
class Quantization:
    dtype: Literal["int8", "float8_e4m3fn"]
    scales: str | None = None  # the name of a matrix's scales in the checkpoint; None to quantize on loading
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale; else a row or more does
    skipped: tuple[str, ...] = ()  # patterns for the modules that stay as they are

    def covers(self, module: str) -> bool:
        return not any(re.match(pattern, module) for pattern in self.skipped)

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> Self:
        """Takes a config.json's quantization_config."""
        lists = (raw.get(key) or () for key in ("modules_to_not_convert", "ignored_layers", "ignore"))
        skipped = tuple(_pattern(name) for names in lists for name in names)
        for key in filter(raw.get, ("transform_config", "modules_to_convert")):
            raise _refusal(f"a quantization_config with {key}")
        match method := raw.get("quant_method"):
            case "fp8" | "fbgemm_fp8" if raw.get("fmt", "e4m3") in ("e4m3", "e4m3fn", FP8):
                if block := raw.get("weight_block_size"):
                    return cls(FP8, "weight_scale_inv", _block(block), skipped)
                return cls(FP8, "weight_scale", None, skipped)
            case "compressed-tensors":
                return cls(FP8, "weight_scale", _compressed_block(raw), skipped)
        kind = raw.get("fmt") or raw.get("quant_algo")
        raise _refusal(f"{method} ({kind})" if kind else str(method))


def _compressed_block(raw: Mapping[str, Any]) -> tuple[int, int] | None:
    groups = list((raw.get("config_groups") or {}).values())
    if len(groups) != 1 or groups[0].get("targets") != ["Linear"] or not groups[0].get("weights"):
        raise _refusal("compressed-tensors, with anything but one scheme for all linear layers,")
    weights = groups[0]["weights"]
    kind, strategy = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("strategy")
    if kind != "float8" or strategy not in ("tensor", "channel", "block"):
        raise _refusal(f"compressed-tensors ({kind}, by {strategy})")
    return _block(weights.get("block_structure")) if strategy == "block" else None


def _block(sizes: Any) -> tuple[int, int]:
    match sizes:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise SetupError(f"The model's quantization_config needs two sizes for a block, not {sizes!r}.")


def _pattern(name: str) -> str:
    return name[3:] if name.startswith("re:") else rf"(.*\.)?{re.escape(name)}(\.|$)"


def _refusal(name: str) -> SetupError:
    return SetupError(
        f"Checkpoints quantized by {name} are not supported. FP8 (e4m3) ones are, and --quantization int8 "
        "quantizes a 16-bit checkpoint while loading it."
    )
