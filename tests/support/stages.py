"""Drives real stages in this process, with a plan written by hand in place of the scheduler's."""

from dataclasses import replace

import jax
import numpy as np

from podline.kernels import native
from podline.kernels.backend import Backend
from podline.runner.batching.plan import Admission, EncoderWork, NewPages, PlannedRows, Sampling, StepPlan
from podline.runner.config import Limits, StageConfig, split_layers
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.sharding import make_mesh, zeros
from podline.runner.stage import Stage
from podline.runner.tensors import describe_frontier
from support.models import VOCABULARY, config_of

CPU_BACKEND = Backend.NATIVE if native.available() else Backend.PLAIN
LIMITS = Limits(slots=4, step_tokens=64, max_model_len=128, max_logprobs=VOCABULARY)


class Ring:
    def __init__(
        self,
        folder,
        stages=1,
        backend=CPU_BACKEND,
        limits=LIMITS,
        draft=None,
        model=None,
        checkpoint=Checkpoint,
        **options,
    ):
        model = model or config_of(folder)
        options = {"dtype": "float32", "logprobs_mode": "raw_logits"} | options
        limits = replace(limits, states=1 + 2 * limits.slots * limits.pages_per_slot)
        configs = [StageConfig(model, layers, limits, **options) for layers in split_layers(model, stages)]
        dp, tp = configs[0].dp, configs[0].tp
        mesh = make_mesh(jax.devices()[: dp * tp], dp, tp)
        self.stages = [
            Stage(config, mesh, backend, checkpoint(folder), draft and Checkpoint(draft))
            for config in configs
        ]
        self.groups = len(configs[0].cache_groups.reaches)
        for stage in self.stages:
            stage.allocate(1 + limits.slots * self.groups * limits.pages_per_slot)
        self.frontier = zeros(describe_frontier(configs[0], mesh))
        self.limits = limits
        self.drafts = configs[0].drafts

    def pages_of(self, slot, group=0):
        """Backwards, so that a page's id never equals its place."""
        first = 1 + (slot % self.limits.slots * self.groups + group) * self.limits.pages_per_slot
        return list(range(first, first + self.limits.pages_per_slot))[::-1]

    def step(self, rows, admissions=(), masks=None, encoder_work=None):
        pages = tuple(
            NewPages(request.slot, group, 0, self.pages_of(request.slot, group))
            for request in admissions
            for group in range(self.groups)
        )
        plan = StepPlan(0, PlannedRows.of(rows), tuple(admissions), pages, encoder_work=encoder_work)
        flow = self.frontier
        for stage in self.stages:
            flow = stage.forward(plan, stage.buckets.pick(plan), flow)
        self.frontier, pending = stage.sample(plan, stage.buckets.pick(plan), flow, masks)
        return pending.wait()

    def generate(self, prompt, count, sampling=None, slot=0, chunk=64, adapter=0, images=((), ())):
        """The output, and the logits that each of its tokens was chosen from.

        `images` is what `Shown.plan_entries` gives.
        """
        sampling = sampling or Sampling(logprobs=True)
        admissions = [Admission(slot, np.array(prompt, np.int32), len(prompt), sampling, adapter, images[0])]
        work = EncoderWork((), images[1])
        for start in range(0, len(prompt), chunk):
            size = min(chunk, len(prompt) - start)
            result = self.step([(slot, start, size, 0, start + size == len(prompt))], admissions, None, work)
            admissions, work = [], None
        output, logits = [], []
        while True:
            (samples,) = (samples for samples in result.samples if len(samples.slots))
            output += samples.tokens[0, : samples.counts[0]].tolist()
            if samples.logprobs:
                logits += list(dense(samples.logprobs)[0, : samples.counts[0]])
            if len(output) >= count:
                return output[:count], np.array(logits[:count])
            result = self.step([(slot, len(prompt) + len(output) - 1, 1, self.drafts, 1)])


def pool(ring, texts, slots=range(4), **options):
    """What a pooling model gives for each text, all in one step."""
    admissions = [
        Admission(slot, np.array(text, np.int32), len(text), Sampling(), **options)
        for slot, text in zip(slots, texts, strict=True)
    ]
    result = ring.step([(each.slot, 0, len(each.tokens), 0, 1) for each in admissions], admissions)
    by_slot = {slot: row for part in result.pooled for slot, row in zip(*part, strict=True)}
    return np.array([by_slot[slot] for slot in slots])


def dense(logprobs):
    """With max_logprobs at the vocabulary's size, the best tokens are all tokens."""
    values = np.empty_like(logprobs.values[..., 1:])
    np.put_along_axis(values, logprobs.tokens[..., 1:], logprobs.values[..., 1:], axis=-1)
    return values
