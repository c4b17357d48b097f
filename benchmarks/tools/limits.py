"""How fast this machine can multiply and read memory, and so how fast any server of a model could be."""

import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from podline.cluster.planner.counts import Mix, StageCounts
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import resolve_spec
from podline.workers.sources.source import ModelSource

_SECONDS = 120


class Limits(NamedTuple):
    """For a second. Integer operations are 0 where they aren't measured, and then limit nothing."""

    bytes: float
    float_operations: float
    integer_operations: float


class Machine:
    def __init__(self, model: str, quantization: str) -> None:
        options = EngineOptions(model=model, quantization=quantization)  # type: ignore[arg-type]
        self._counts = StageCounts(resolve_spec(options, ModelSource.find(model)).last)
        self._quantization = quantization
        self._folder = tempfile.TemporaryDirectory()
        self._program = Path(self._folder.name, "limits")
        flags = "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
        source = Path(__file__).with_suffix(".cc")
        subprocess.run(["c++", *flags, source, "-o", self._program], check=True, timeout=_SECONDS)

    def measure(self) -> Limits:
        """It reads as many bytes as the weights have, so that caches help it as much as they do a server."""
        threads, size = len(os.sched_getaffinity(0)), int(self._counts.of(Mix(rows=1)).total.bytes)
        printed = subprocess.check_output([self._program, str(threads), str(size)], timeout=_SECONDS)
        return Limits(*map(float, printed.split()))

    def least_seconds(self, limits: Limits, clients: int, prompt_tokens: int, output_tokens: int) -> float:
        """One step for all prompts, and one for each further token of all answers."""
        floats, integers = limits.float_operations, limits.integer_operations or math.inf
        in_layers = floats if self._quantization == "auto" else integers
        in_head = integers if self._quantization == "int4" else floats

        def seconds(mix: Mix) -> float:
            counts = self._counts.of(mix)
            layers, attention = (
                sum(each.flops for each in part) for part in (counts.matmuls, counts.attention)
            )
            arithmetic = layers / in_layers + attention / floats + counts.head.flops / in_head
            return max(arithmetic, counts.total.bytes / limits.bytes)

        prefill = seconds(Mix(prompt_tokens=clients * prompt_tokens, prompt_length=prompt_tokens))
        return prefill + (output_tokens - 1) * seconds(Mix(clients, prompt_tokens + output_tokens / 2))
