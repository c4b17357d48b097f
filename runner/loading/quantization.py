"""Which formats of quantized weights are taken, and which of a model's matrices are held in them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Final, Literal

from podline.runner.errors import SetupError
from podline.runner.loading.naming import Naming, in_any_class, module_and_part
from podline.runner.loading.packings import PACKINGS

FP8: Final = "float8_e4m3fn"
# Activations and KV pages find their own scales.
_SPARE = r".*\.(input_(global_)?scale(_ub)?|(activation|[qkv]|kv|prob)_scale|weight_shape)"
# Its tools write them where none is due, in order and as zeros.
_SPARE_IN_GPTQ = r".*\.(g_idx|\w+_proj\.bias)"

_FOUR_BITS = "one in AWQ, GPTQ, compressed-tensors W4A16, MXFP4 or NVFP4, or --quantization int4"
_EIGHT_BITS = "one in FP8 (e4m3), or --quantization int8"

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Quantization:
    """A format of weights. The config names it, and the stored tensors say which modules are in it."""

    dtype: Literal["int8", "float8_e4m3fn", "int4", "mxfp4", "nvfp4"]
    # With 8 bits the name of a matrix's scales, and with 4 a key of `PACKINGS`. None to quantize on loading.
    stored_as: str | None = None
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale; else a row or more does
    skipped: tuple[str, ...] = ()  # patterns for the modules that the config lists as plain
    has_zeros: bool = False
    is_reordered: bool = False  # the inputs that share a scale aren't neighbours
    vocabulary: "Quantization | None" = None  # of the embedding and the output head
    activations: bool = False  # are quantized to `dtype` too, with a scale for each token
    others: tuple["Quantization", ...] = ()  # that the checkpoint may have too. Those of 4 bits come first.
    targets: tuple[str, ...] = ()  # patterns for its modules, which tell formats with the same tensors apart
    lists_all: bool = False  # A module that no format's targets match is plain.

    @property
    def has_nibbles(self) -> bool:
        return self.dtype not in ("int8", FP8)

    @property
    def nibbles(self) -> "Quantization | None":
        """The first of its formats that has 4 bits."""
        return next((each for each in self.formats if each.has_nibbles), None)

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        return (_SPARE, _SPARE_IN_GPTQ) if (self.stored_as or "").startswith("gptq") else (_SPARE,)

    def bits(self, run: int | None = None) -> float:
        """For each weight, with its share of a scale for each block, or for each run of this length."""
        if not self.has_nibbles:
            return 8
        run = run or (self.block and self.block[1])
        return 4 + (((16 if self.dtype == "int4" else 8) + 8 * self.has_zeros) / run if run else 0)

    @cached_property
    def formats(self) -> tuple["Quantization", ...]:
        return self, *(replace(other, activations=self.activations) for other in self.others)

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """The endings of the names of a module's tensors. The first shows that it is in this format."""
        if not self.stored_as:
            return ()
        if not self.has_nibbles:
            return self.stored_as, "weight"
        packing = PACKINGS[self.stored_as]
        has_zeros = self.has_zeros or packing.always_has_zeros
        zeros = packing.zeros.suffix if packing.zeros and has_zeros else ""
        groups = packing.groups if self.is_reordered else ""
        suffixes = filter(None, (packing.gain, packing.codes.suffix, packing.scales.suffix, zeros, groups))
        return tuple(sorted(suffixes, key=lambda suffix: suffix == "weight"))

    def listed_format(self, module: str) -> "Quantization | None":
        """By the config's lists. They are often wrong, so they count only where there are no tensors."""
        if _matches(self.skipped, module):
            return None
        targeted = (each for each in self.formats if _matches(each.targets, module))
        return next(targeted, None if self.lists_all else self)

    def comes_plain(self, name: str, has: Callable[[str], bool]) -> bool:
        """Whether a weight has to be quantized as it is read, as that of an update may in any format."""
        return not self.stored_as or (has(name) and not self.stored_format(name.removesuffix(".weight"), has))

    def stored_format(self, module: str, has: Callable[[str], bool]) -> "Quantization | None":
        """None for a plain module. `has` tells whether the checkpoint holds a tensor."""
        present = [each for each in self.formats if each.parts and has(f"{module}.{each.parts[0]}")]
        if len(present) < 2:
            return present[0] if present else None
        alike = [each for each in present if each.parts[0] == present[0].parts[0]]
        return next((each for each in alike if _matches(each.targets, module)), alike[0])


def quantized_matrices(
    quantization: Quantization, naming: Naming, stored: Iterable[str]
) -> tuple[tuple[str, int], ...]:
    """The key of each matrix that is stored quantized, with its place in `formats`.

    A layer's experts run as one matrix, which counts only if they all have the same format.
    """
    tensors = {module_and_part(name) for name in stored}
    found: dict[str, set[Quantization | None]] = defaultdict(set)
    for module in {module for module, _ in tensors}:
        own = quantization.stored_format(module, lambda name: name.rpartition(".")[::2] in tensors)
        found[naming.matrix_key(module)].add(own)
    alike = ((key, formats.pop()) for key, formats in sorted(found.items()) if len(formats) == 1)
    return tuple((key, quantization.formats.index(own)) for key, own in alike if own)


WHILE_LOADING = {
    "int8": Quantization("int8"),
    "fp8": Quantization(FP8),
    # In 16 bits, the head would be a third of what a small model reads for a token.
    "int4": Quantization("int4", block=(1, 32), has_zeros=True, vocabulary=Quantization("int8")),
}


def parse_quantization(raw: Json) -> Quantization:
    """Takes a config.json's quantization_config."""
    readers = {
        "fp8": _fp8,
        "fbgemm_fp8": _fp8,
        "awq": _awq,
        "gptq": _gptq,
        "mxfp4": lambda _: Quantization("mxfp4", "blocks", (1, 32)),
        "modelopt": _modelopt,
        "compressed-tensors": _compressed,
    }
    # Some versions of ModelOpt don't name themselves, and some write the form of their side file.
    if "quant_method" not in raw and isinstance(raw.get("quantization"), Mapping):
        raw = raw["quantization"]
    method = str(raw.get("quant_method", "modelopt" if "quant_algo" in raw else None)).lower()
    if method not in readers:
        is_8_bit = raw.get("bits") == 8 or raw.get("load_in_8bit") or "8" in method
        raise _refusal("quant_method", method, _EIGHT_BITS if is_8_bit else _FOUR_BITS)
    if raw.get("transform_config"):
        raise _refusal("transform_config", raw["transform_config"], "the same format without it")
    quantization = replace(readers[method](raw), skipped=tuple(_skipped(raw)))
    try:
        for patterns in quantization.skipped, *(each.targets for each in quantization.formats):
            _any_of(patterns)
    except re.error as error:
        raise SetupError(f"A pattern in the model's quantization_config is damaged: {error}.") from None
    return quantization


def with_short_names(fp8: Quantization, fp4_experts: bool) -> Quantization:
    """DeepSeek-V4's scales are named `scale`, both those of FP8 and those of experts in MXFP4."""
    experts = Quantization("mxfp4", "scale", (1, 32), targets=(r".*\.experts\.\d+\.",))
    first = replace(fp8, stored_as="scale", others=())
    return replace(first, others=(*[experts] * fp4_experts, replace(fp8, others=()), *fp8.others))


def _mixed(formats: Iterable[Quantization]) -> Quantization:
    """NVFP4 has all of the tensors that other 4-bit formats have, and those have FP8's, so they go first."""
    first, *others = sorted(
        dict.fromkeys(formats), key=lambda each: (each.dtype != "nvfp4", not each.has_nibbles)
    )
    return replace(first, others=tuple(others))


def _fp8(raw: Json) -> Quantization:
    """transformers has one name for the scales and vLLM two, whatever their shape."""
    _require(raw, _EIGHT_BITS, fmt=(None, "e4m3", "e4m3fn", FP8))
    if sizes := raw.get("weight_block_size"):
        return _mixed(Quantization(FP8, name, _block(sizes)) for name in ("weight_scale_inv", "weight_scale"))
    return _mixed(Quantization(FP8, name) for name in ("weight_scale", "weight_scale_inv"))


def _awq(raw: Json) -> Quantization:
    layouts = (None, "gemm", "GEMM")
    _require(
        raw,
        "an AWQ checkpoint of 4 bits in the gemm layout",
        bits=(None, 4),
        w_bit=(None, 4),
        version=layouts,
        format=layouts,
        zero_point=(None, True),
    )
    group = raw.get("group_size", raw.get("q_group_size", 128))  # The second is from AutoAWQ's own file.
    return Quantization("int4", "awq", _group(group), has_zeros=True)


def _gptq(raw: Json) -> Quantization:
    """`dynamic` changes the settings of the modules that match a pattern. The first match counts."""
    exceptions = (
        replace(_gptq_format({**raw, **changes}), targets=(pattern.removeprefix("+:"),))
        for pattern, changes in (raw.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    )
    return _mixed([_gptq_format(raw), *exceptions])


def _gptq_format(raw: Json) -> Quantization:
    formats = (None, "gptq", "gptq_v2")
    _require(
        raw,
        "a GPTQ checkpoint of 4 bits in the gptq format",
        bits=(4,),
        checkpoint_format=formats,
        format=formats,
        pack_dtype=(None, "int32"),
        is_marlin_format=(None, False),
    )
    block = _group(raw.get("group_size", 128))
    return Quantization(
        "int4",
        raw.get("checkpoint_format") or raw.get("format") or "gptq",
        block,
        has_zeros=not raw.get("sym", True),
        is_reordered=bool(block and raw.get("desc_act") and not raw.get("static_groups")),
    )


def _modelopt(raw: Json) -> Quantization:
    layers = raw.get("quantized_layers") if raw.get("quant_algo") == "MIXED_PRECISION" else None
    if not layers:
        return _modelopt_format(raw)
    patterns: dict[Quantization, set[str]] = defaultdict(set)
    for (
        module,
        layer,
    ) in layers.items():  # A layer's experts run as one matrix, and may be listed by thousands.
        patterns[_modelopt_format(layer)].add(
            re.escape(re.sub(r"(?<=\.experts)\..*", "", module)) + r"(\.|$)"
        )
    formats = (replace(each, targets=tuple(sorted(own))) for each, own in patterns.items())
    return replace(_mixed(formats), lists_all=True)


def _modelopt_format(raw: Json) -> Quantization:
    _require(
        raw,
        "ModelOpt's FP8 or NVFP4",
        quant_algo=("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"),
    )
    if raw["quant_algo"].endswith("NVFP4"):
        return Quantization("nvfp4", "modelopt", _block([1, raw.get("group_size") or 16]))
    return Quantization(FP8, "weight_scale")


def _compressed(raw: Json) -> Quantization:
    """A group's targets are names, patterns or classes. A group for a class takes what the others leave."""
    groups = [group for group in (raw.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        raise _refusal("config_groups", raw.get("config_groups"), "one whose groups quantize weights")
    formats = []
    for group in sorted(groups, key=lambda group: "Linear" not in group.get("targets", ())):
        names = (name for name in group.get("targets", ()) if name != "Linear")
        targets = tuple(name[3:] if name.startswith("re:") else f"{re.escape(name)}$" for name in names)
        layout = group.get("format") or raw.get("format")
        formats.append(replace(_compressed_format(group["weights"], layout), targets=targets))
    return _mixed(formats)


def _compressed_format(weights: Json, layout: str | None) -> Quantization:
    match kind := f"{weights.get('type')}{weights.get('num_bits')}":
        case "float8":
            _require(weights, _EIGHT_BITS, strategy=("tensor", "channel", "block"))
            block = _block(weights.get("block_structure")) if weights["strategy"] == "block" else None
            return Quantization(FP8, "weight_scale", block)
        case "int4":
            _require({"format": layout}, format=(None, "pack-quantized", "mixed-precision"))
            _require(weights, strategy=("group", "channel"))
            return Quantization(
                "int4",
                "compressed",
                _group(weights.get("group_size")) if weights["strategy"] == "group" else None,
                has_zeros=not weights.get("symmetric", True),
                is_reordered=weights.get("actorder") in ("group", "dynamic", True),
            )
        case "float4":
            _require(weights, group_size=(16, 32), symmetric=(None, True))
            dtype: Literal["nvfp4", "mxfp4"] = "nvfp4" if weights["group_size"] == 16 else "mxfp4"
            return Quantization(dtype, f"compressed {dtype}", (1, weights["group_size"]))
    raise _refusal("compressed-tensors weights of", kind, _EIGHT_BITS if kind.endswith("8") else _FOUR_BITS)


def _group(size: Any) -> tuple[int, int] | None:
    return None if size == -1 else _block([1, size])


def _block(sizes: Any) -> tuple[int, int]:
    match sizes:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise SetupError(f"The model's quantization_config needs two sizes for a block, not {sizes!r}.")


def _skipped(raw: Json) -> Iterator[str]:
    keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
    names = [name for key in keys for name in raw.get(key) or ()]
    if globs := [
        re.escape(name.strip(".")).replace(r"\*", ".*") for name in names if not name.startswith("re:")
    ]:
        yield rf"(.*\.)?({'|'.join(globs)})s?(\.|$)"  # Lists have shared_expert for shared_experts.
    yield from (name[3:] for name in names if name.startswith("re:"))
    yield from (pattern[2:] for pattern in raw.get("dynamic") or () if pattern.startswith("-:"))


def _matches(patterns: tuple[str, ...], module: str) -> bool:
    return bool(patterns) and any(map(_any_of(patterns).match, in_any_class(module)))


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


def _require(raw: Json, nearest: str = _FOUR_BITS, **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        if raw.get(key) not in values:
            raise _refusal(key, raw.get(key), nearest)


def _refusal(key: str, value: Any, nearest: str) -> SetupError:
    source = " on the model's 16-bit checkpoint" * ("--" in nearest)
    return SetupError(
        f"A checkpoint whose quantization_config has {key} {str(value)[:200]} is not supported. "
        f"The nearest that works is {nearest}{source}."
    )
