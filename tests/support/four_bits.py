"""4-bit checkpoints, packed and widened by vLLM's reference code, compressed-tensors and transformers.

Each format is a function of the group size. It gives a quantization_config, and a function from a matrix to
its stored tensors and to the numbers that those stand for.
"""

import json
import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.scalar_type import scalar_types

from support.families import MXFP4

_MATRIX = re.compile(
    r".*(model|mtp)\.layers\..*((?<!weights_)(?<!eh_)proj[^.]*|input_gate|\.w(\d|k|q_b))\.weight|.*experts\.\w+_proj"
)


def _by_input(matrix, group, has_zeros):
    """vLLM's codes, scales and zeros, each with a column for each output, and the matrix that they mean."""
    kind = scalar_types.uint4 if has_zeros else scalar_types.uint4b8
    _, codes, scales, zeros = quant_utils.quantize_weights(matrix.T, kind, group, zero_points=has_zeros)
    scales, zeros = scales.half(), zeros.clamp(min=1) if has_zeros else torch.full(scales.shape, 8)
    spread = partial(torch.repeat_interleave, repeats=len(codes) // len(scales), dim=0)
    return codes, scales, zeros, ((codes - spread(zeros)) * spread(scales).float()).T


def awq(group):
    def pack(matrix):
        codes, scales, zeros, meant = _by_input(matrix, group, has_zeros=True)
        words = (quant_utils.awq_pack(each, 4, *each.shape) for each in (codes, zeros))
        return dict(zip(("qweight", "qzeros"), words, strict=True), scales=scales), meant

    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "version": "gemm",
        "zero_point": True,
    }, pack


def gptq(group, **settings):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True} | settings

    def pack(matrix):
        inputs, group = matrix.shape[1], settings["group_size"]
        order = torch.arange(inputs)
        if settings.get("desc_act"):  # Projections of one input have one order, as they do in GPTQ.
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        codes, scales, zeros, meant = _by_input(matrix[:, order], group, has_zeros=not settings["sym"])
        back, lowered = order.argsort(), zeros - int(settings.get("checkpoint_format") != "gptq_v2")
        return {
            "qweight": quant_utils.gptq_pack(codes[back], 4, *codes.shape),
            "qzeros": quant_utils.pack_cols(lowered, 4, *zeros.shape),
            "scales": scales,
            "g_idx": (back // (inputs if group < 0 else group)).int(),
        }, meant[:, back]

    return settings, pack


def compressed(layout, weights):
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=weights),
        BaseCompressor.get_value_from_registry(layout),
    )

    def pack(matrix):
        state, groups = {"weight": matrix}, matrix.reshape(len(matrix), -1, weights.group_size)
        if layout.startswith("nvfp4"):
            state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        scales, state["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), weights, state.get("weight_global_scale")
        )
        stored = compressor.compress(state | {"weight_scale": scales.bfloat16().float()}, scheme)
        if layout.startswith("nvfp4"):  # Its own widening rounds to bfloat16.
            return stored, _widen_nvfp4(
                stored["weight_packed"], stored["weight_scale"], 1 / stored["weight_global_scale"]
            )
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, pack


def _widen_nvfp4(codes, scales, gain):
    return dequantize_to_dtype(codes, scales, gain, torch.float32, swizzle=False)


def compressed_int4(group, symmetric=True):
    return compressed("pack-quantized", QuantizationArgs(num_bits=4, group_size=group, symmetric=symmetric))


def compressed_float4(kind, _group):
    return compressed(f"{kind}-pack-quantized", preset_name_to_scheme(f"{kind}A16", ["Linear"]).weights)


def modelopt(_group):
    def pack(matrix):
        stored, _ = compressed_float4("nvfp4", 16)[1](matrix)
        parts = stored["weight_packed"], stored["weight_scale"], 1 / stored["weight_global_scale"][0]
        names = "weight", "weight_scale", "weight_scale_2"
        return dict(zip(names, parts, strict=True), input_scale=torch.ones(())), _widen_nvfp4(*parts)

    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, pack


def gpt_oss(_group):
    def pack(stack):
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(
            blocks, scales, dtype=torch.float32
        )

    return MXFP4["quantization_config"], pack


FORMATS = {
    "awq": awq,
    "gptq": gptq,
    "gptq in activation order": partial(gptq, desc_act=True, sym=False),
    "gptq_v2 by channel": partial(gptq, checkpoint_format="gptq_v2", sym=False, group_size=-1),
    "compressed int4": compressed_int4,
    "compressed int4 with zeros": partial(compressed_int4, symmetric=False),
    "compressed mxfp4": partial(compressed_float4, "mxfp4"),
    "compressed nvfp4": partial(compressed_float4, "nvfp4"),
    "modelopt": modelopt,
    "gpt-oss": gpt_oss,
}


def save_in_four_bits(original, root, name, group=32):
    """The checkpoint as it would be published, and one in float32 with the same numbers."""
    (settings, pack), tensors = FORMATS[name](group), load_file(original / "model.safetensors")
    stored, meant = (shutil.copytree(original, root / each) for each in ("stored", "meant"))
    narrow = dict(tensors)
    for key in [key for key in tensors if _MATRIX.fullmatch(key) and (name != "gpt-oss" or "experts" in key)]:
        parts, wide = pack(narrow.pop(key))
        tensors[key], stem = (
            wide.contiguous(),
            key.removesuffix("weight") if key.endswith("weight") else f"{key}_",
        )
        narrow |= {stem + suffix: part.contiguous() for suffix, part in parts.items()}
    save_file(narrow, stored / "model.safetensors")
    save_file(tensors, meant / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    (stored / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return stored, meant


def best_int4_fit(groups):
    """Of five grids for each group, the one whose error, weighted by the inputs' importance, is least."""
    squares = groups[:128].square().mean(0)
    importance = (squares / squares.mean(-1, keepdim=True) + 0.02) ** -1.5
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    fits, errors = [], []
    for steps in 14.5, 15, 15.5, 16, 16.5:
        zero = (7.5 - (low + high) / (2 * (high - low)) * steps).round().clamp(0, 15)
        levels = (groups / (high - low) * steps).round().clamp(-zero, 15 - zero)
        scale = (importance * levels * groups).sum(-1, True) / (importance * levels**2).sum(-1, True)
        errors.append((importance * (levels * scale - groups) ** 2).sum(-1, True))
        fits.append(levels * scale.half())
    return torch.stack(fits).take_along_dim(torch.stack(errors).argmin(0, keepdim=True), 0)[0]


def _on_sixteen_levels(groups):
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).half().float()
    first = (low / scales).round()
    levels = (groups / scales).round().clamp(first, first + 15)
    return torch.where(groups == groups.amax(-1, keepdim=True), first + 15, levels) * scales


def round_to_int4(folder, fit=_on_sixteen_levels):
    """By default, to numbers of which `--quantization int4` then loses nothing."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if _MATRIX.fullmatch(key) and "vision" not in key]:
        matrix = tensors[key]
        groups = torch.nn.functional.pad(matrix, (0, -matrix.shape[-1] % 32)).unflatten(-1, (-1, 32))
        matrix.copy_(fit(groups).flatten(-2)[..., : matrix.shape[-1]])
    for table in (tensors[key] for key in tensors if key.endswith(("embed_tokens.weight", "lm_head.weight"))):
        scales = table.abs().amax(1, keepdim=True) / 127
        table.copy_((table / scales).round() * scales)
    save_file(tensors, folder / "model.safetensors")
    return folder
