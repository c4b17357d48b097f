"""Perplexity with quantized pages and weights, beside bfloat16's. The text is Python's language reference."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

from benchmarks.tools.server import MODEL
from podline.runner.batching.plan import Admission, NewPages, PlannedRows, Sampling, StepPlan
from podline.runner.sharding import make_mesh, zeros
from podline.runner.stage import Stage
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import resolve_spec
from podline.workers.sources.source import ModelSource
from podline.workers.stage.devices import choose_backend

LENGTH = 512
SETTINGS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "--kv-cache-dtype fp8_e4m3": {"kv_cache_dtype": "fp8_e4m3"},
    "--kv-cache-dtype fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "--kv-cache-dtype int8": {"kv_cache_dtype": "int8"},
    "--quantization int8": {"quantization": "int8"},
    "int8, --dtype float32": {"quantization": "int8", "dtype": "float32"},
    "--quantization fp8": {"quantization": "fp8"},
    "int8, --quantize-activations": {"quantization": "int8", "quantize_activations": True},
    "fp8, --quantize-activations": {"quantization": "fp8", "quantize_activations": True},
    "--quantization int4": {"quantization": "int4"},
    "int4, --dtype float32": {"quantization": "int4", "dtype": "float32"},
}


def load_stage(source: ModelSource, **settings: Any) -> Stage:
    options = EngineOptions(
        model=source.name, max_model_len=LENGTH, max_num_seqs=1, max_logprobs=0, **settings
    )
    spec, device = resolve_spec(options, source), jax.devices()[0]
    backend, _ = choose_backend(spec, device.platform)
    stage = Stage(spec.last, make_mesh([device], 1, 1), backend, source.checkpoint())
    stage.allocate(1 + len(stage.config.cache_groups.reaches) * spec.limits.pages_per_slot)
    return stage


def logprobs_of(stage: Stage, passage: np.ndarray) -> np.ndarray:
    """Attention reads every key and value from the pages, also those of the step itself."""
    tables = np.arange(1, len(jax.tree.leaves(stage.pages)[0])).reshape(
        len(stage.config.cache_groups.reaches), -1
    )
    plan = StepPlan(
        rows=PlannedRows.of([(0, 0, LENGTH, 0, 0)]),
        admissions=(Admission(0, passage, LENGTH, Sampling(score_prompt=True)),),
        new_pages=tuple(NewPages(0, group, 0, table.tolist()) for group, table in enumerate(tables)),
    )
    bucket = stage.buckets.pick(plan)
    tensors = stage.forward(plan, bucket, zeros(stage.describe_inflow(bucket)))
    _, result = stage.sample(plan, bucket, tensors, None)
    return np.concatenate([scores.logprobs.values[:, 0] for scores in result.wait().scores])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--passages", type=int, default=8)
    arguments = parser.parse_args()
    source = ModelSource.find(arguments.model)
    tokenizer = Tokenizer.from_file(str(source.folder() / "tokenizer.json"))
    corpus = np.array(
        tokenizer.encode(" ".join(" ".join(topics[name].split()) for name in sorted(topics))).ids, np.int32
    )
    starts = np.linspace(0, len(corpus) - LENGTH, arguments.passages, dtype=int)

    print(f"{'':28}{'perplexity':>11}{'change':>9}{'tokens held':>13}{'resident MiB':>14}")
    baseline = None
    for name, settings in SETTINGS.items():
        stage = load_stage(source, **settings)
        perplexity = np.exp(-np.mean([logprobs_of(stage, corpus[start:][:LENGTH]) for start in starts]))
        baseline = baseline or (perplexity, stage.layout.bytes)
        change, tokens = perplexity / baseline[0] - 1, baseline[1] / stage.layout.bytes
        print(
            f"{name:28}{perplexity:11.3f}{change:+9.2%}{tokens:12.2f}x{stage.resident_bytes / 2**20:14.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
