"""Runs Mosaic's layout passes over kernels. It needs jaxlib 0.8.1, the last that has them, and nothing else.

Takes a generation and files of serialized kernels. Prints a JSON object of those that it rejects, and why.
"""

import json
import sys
from pathlib import Path

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu


def pipeline(generation):
    chip, side = f"hardware-generation={generation}", 128 if generation < 6 else 256
    unit = f"mxu-contracting-size={side} mxu-noncontracting-size={side} max-sublanes-in-scratch=16"
    passes = [
        f"func.func(tpu-infer-memref-layout{{{chip}}})",
        "canonicalize,cse",
        f"func.func(tpu-canonicalize-mosaic{{{chip}}})",
        "canonicalize,cse",
        f"func.func(tpu-infer-vector-layout{{{chip}}})",
        f"func.func(tpu-relayout-insertion{{{chip}}})",
        f"func.func(tpu-apply-vector-layout{{{chip} {unit}}})",
    ]
    return f"builtin.module(mosaic-serde{{serialize=false}},{','.join(passes)})"


def objection(generation, text):
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    with ir.Context() as context:
        context.append_dialect_registry(registry)
        context.load_all_available_dialects()
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        try:
            PassManager.parse(pipeline(generation)).run(ir.Module.parse(text).operation)
        except ir.MLIRError as error:
            return str(error)[:600]
    return None


if __name__ == "__main__":
    found = {Path(name).stem: objection(int(sys.argv[1]), Path(name).read_text()) for name in sys.argv[2:]}
    print(json.dumps({name: why for name, why in found.items() if why}))
