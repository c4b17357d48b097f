"""A request's tokens and logprobs have the same bits, however its steps are put together."""

import numpy as np
import pytest
from jax.pallas import tpu as pltpu

from podline.kernels import native
from podline.kernels.backend import Backend
from podline.runner import programs
from podline.runner.batching.plan import Admission, Sampling
from podline.runner.compiling import compiler_options
from podline.runner.config import Limits, StageConfig
from podline.runner.spec.config import NgramConfig
from support.families import LONG_TAIL, TINY_FAMILIES
from support.models import random_prompt, save_tiny_model
from support.stages import Ring

pytestmark = pytest.mark.skipif(not native.available(), reason="the native kernels were not built")

FAMILIES = {"llama": {}} | TINY_FAMILIES | LONG_TAIL
LIMITS = Limits(slots=4, step_tokens=64, max_model_len=128, max_logprobs=2)
WIDE = {"hidden_size": 576, "vocab_size": 20000}  # XLA sums long lines in other ways than short ones.
COUNT = 8


@pytest.fixture(autouse=True)
def optimized(monkeypatch):
    """Other tests switch LLVM's passes off, and it is those that reorder sums."""
    passes = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    monkeypatch.setattr(programs, "compiler_options", lambda mesh: compiler_options(mesh) | passes)


def ring_of(folder, **options):
    return Ring(folder, limits=LIMITS, dtype="bfloat16", logprobs_mode="raw_logprobs", **options)


def run(ring, prompts, dice=None, slots=range(4)):
    """Each prompt's tokens and logprobs. With `dice` they share steps, in chunks, and are preempted."""
    known, logprobs = [list(prompt) for prompt in prompts], [[] for _ in prompts]
    done, seated = [0] * len(prompts), [0] * len(prompts)
    while live := [each for each, made in enumerate(logprobs) if len(made) < COUNT]:
        rows, admissions = [], []
        for each in live[:1] if dice is None else [one for one in live if dice.random() < 0.7] or live:
            if dice is not None and dice.random() < 0.08:
                done[each] = 0
            if not done[each]:
                sampling = Sampling(temperature=each % 2, top_p=0.9, seed=each, logprobs=True)
                admissions.append(Admission(slots[each], np.int32(known[each]), len(prompts[each]), sampling))
                seated[each] = len(known[each])
            size = min(64 if dice is None else int(dice.integers(1, 15)), len(known[each]) - done[each])
            drafts = ring.drafts * (done[each] >= seated[each])
            rows.append((slots[each], done[each], size, drafts, done[each] + size == len(known[each])))
            done[each] += size
        for samples in ring.step(sorted(rows, key=lambda row: row[2]), admissions).samples:
            for row, slot in enumerate(samples.slots):
                each, count = list(slots).index(slot), samples.counts[row]
                known[each] += samples.tokens[row, :count].tolist()
                logprobs[each] += samples.logprobs.values[row, :count, 0].tolist()
                done[each] = len(known[each]) - 1
    return [
        (tokens[: len(p) + COUNT], made[:COUNT])
        for p, tokens, made in zip(prompts, known, logprobs, strict=True)
    ]


def scores(ring, tokens):
    admission = Admission(0, np.int32(tokens), len(tokens), Sampling(score_prompt=True))
    result = ring.step([(0, 0, len(tokens), 0, 1)], [admission])
    return np.concatenate([each.logprobs.values[:, 0] for each in result.scores]).tolist()


def check(folder, **options):
    prompts = [random_prompt(0, 6) * 6, random_prompt(1, 45), random_prompt(2, 1), random_prompt(3, 17)]
    ring, dice = ring_of(folder, **options), np.random.default_rng(0)
    alone = run(ring, prompts)
    for tokens, logprobs in alone:
        assert scores(ring, tokens)[-COUNT:] == logprobs
    slots = [7, 0, 5, 2] if options.get("dp") else range(4)
    assert run(ring, prompts, dice, slots) == alone
    assert run(ring_of(folder, drafts=2, drafter=NgramConfig(1, 3), **options), prompts, dice, slots) == alone


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name == "qwen3.5-moe" else pytest.mark.slow) for name in FAMILIES],
)
def test_a_family(tmp_path, monkeypatch, family):
    monkeypatch.setattr(StageConfig, "pool_size", lambda self, reach, pages: pages)  # A ring frees no window.
    check(save_tiny_model(tmp_path, **FAMILIES[family]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5-moe", "deepseek-v3", "gemma3"])
def test_a_tpus_kernels_in_the_interpreter(tmp_path, monkeypatch, family):
    monkeypatch.setattr(StageConfig, "pool_size", lambda self, reach, pages: pages)
    sizes = {"qk_rope_head_dim": 64, "kv_lora_rank": 128} if "deepseek" in family else {}
    model = save_tiny_model(tmp_path, **FAMILIES[family] | sizes | {"head_dim": 64})
    with pltpu.force_tpu_interpret_mode():
        check(model, backend=Backend.PALLAS, batch_invariant=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5-moe", "deepseek-v3", "cohere"])
@pytest.mark.parametrize("tp", [1, 4])
def test_wide_layers_and_shards(tmp_path, family, tp):
    check(save_tiny_model(tmp_path, **FAMILIES[family] | WIDE), tp=tp)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tp"), [("qwen3-moe", 1), ("qwen3-moe", 4), ("deepseek-v3", 2)])
def test_experts_that_all_ranks_share(tmp_path, family, tp):
    check(save_tiny_model(tmp_path, **FAMILIES[family]), tp=tp, dp=2, expert_parallel=True)
