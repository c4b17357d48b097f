"""Checkpoints in which some modules are quantized, each in a format of its own."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from podline.runner.loading.checkpoint import SINGLE_FILE
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import read_model
from podline.workers.sources.source import ModelSource
from support.models import configure


def fp8(scales, block=None):
    def pack(matrix):
        scale = matrix.abs().max() / 448
        numbers = (matrix / scale).to(torch.float8_e4m3fn)
        grid = scale.expand([-(-size // block) for size in matrix.shape]) if block else scale
        return {"weight": numbers, scales: grid}, numbers.float() * scale

    return {"quant_method": "fp8", "weight_block_size": block and [block, block]}, pack


def save_mixed(original, root, settings, packs):
    """`packs` has a format for each pattern. Gives the checkpoint, and a plain one with the same numbers."""
    stored, meant = (shutil.copytree(original, root / name) for name in ("stored", "meant"))
    narrow, wide = load_file(original / SINGLE_FILE), load_file(original / SINGLE_FILE)
    for pattern, pack in packs.items():
        for name in [name for name in wide if re.search(pattern, name) and wide[name].ndim == 2]:
            parts, matrix = pack(narrow.pop(name))
            wide[name] = matrix.contiguous()
            narrow |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    save_file(narrow, stored / SINGLE_FILE)
    save_file(wide, meant / SINGLE_FILE)
    configure(stored, quantization_config=settings)
    return stored, meant


def model_of(folder):
    return read_model(EngineOptions(model=str(folder)), ModelSource.find(str(folder)))
