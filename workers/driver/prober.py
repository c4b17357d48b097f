"""Runs fixed prompts through a replica's own engine, on every rank, and collects the numbers that they give.

The prompts are the same in every release, since replicas of two releases compare their numbers.
"""

import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from podline.runner.batching.plan import Sampling
from podline.workers.config.replica_spec import ReplicaSpec, Role
from podline.workers.protocol.replica_messages import Declined, Failed, ToIngress
from podline.workers.protocol.work import COUNT, NUMBER, TOKENS, Outputs, PoolingOptions, Work
from podline.workers.scheduler.scheduler import Probe

_PROMPT_TOKENS, _ANSWER_TOKENS = 40, 12
_POOLED_TEXTS, _NUMBERS_OF_A_VECTOR = 3, 16
_SCORED = Sampling(score_prompt=True)


class Reading(NamedTuple):
    """Each array has a line for each rank, and NaN where a rank gave no numbers."""

    signatures: np.ndarray
    # The logprobs of the tokens that it made: as it decoded them, and as it then scored them in a prompt.
    decoded: np.ndarray | None = None
    rescored: np.ndarray | None = None


@dataclass
class _Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    numbers: np.ndarray | None = None  # its prompt's logprobs, or its vector


class _Dropped(Exception):
    pass


class _NoNumbers(Exception):
    pass


def prompt_length(spec: ReplicaSpec) -> int:
    """Scoring a prompt with its answer takes room for one more token."""
    room = spec.limits.max_model_len - 1
    return min(_PROMPT_TOKENS, room - room // 5)


class Prober:
    """`read` is for one thread at a time, which is not the engine's."""

    def __init__(self, spec: ReplicaSpec, submit: Callable[[Probe], None]) -> None:
        self._spec, self._submit, self._ranks = spec, submit, spec.last.dp
        self._heard: queue.SimpleQueue[ToIngress | None] = queue.SimpleQueue()
        self._number = 0

    def hear(self, message: ToIngress) -> None:
        self._heard.put(message)

    def close(self) -> None:
        self._heard.put(None)

    def read(self, weights_version: int, patience: float) -> Reading | None:
        """None if the probe was dropped or is late. After `patience` seconds it may preempt a request."""
        patient_until = time.monotonic() + patience

        def run(work: Work) -> list[_Answer]:
            return self._run(Probe(self._number, work, weights_version, patient_until))

        try:
            return self._pool(run) if self._spec.last.model.pooling else self._generate(run)
        except _Dropped:
            return None
        except _NoNumbers:
            return Reading(np.full((self._ranks, 1), np.nan))

    def _prompt(self, which: int = 0) -> np.ndarray:
        """Its tokens are strewn over the vocabulary, so that each shard of it has some."""
        length = prompt_length(self._spec)
        places = np.arange(which * length, (which + 1) * length, dtype=np.int64) + 1
        return (places**2 * 2654435761 % (2**31 - 1) % self._spec.last.model.vocab_size).astype(np.int32)

    def _generate(self, run: Callable[[Work], list[_Answer]]) -> Reading:
        prompt = self._prompt()
        count = min(_ANSWER_TOKENS, self._spec.limits.max_model_len - 1 - len(prompt))
        if self._spec.role == Role.PREFILL or not count:
            return Reading(_numbers_of(run(Work(prompt, sampling=_SCORED, prompt_logprobs=1))))
        # Ranks may part at a tie between two tokens, so each different answer is scored.
        answers = run(Work(prompt, count, Sampling(logprobs=True), logprobs=1))
        decoded, rescored, signatures = [], [], np.zeros((self._ranks, len(prompt) - 1))
        for tokens in dict.fromkeys(tuple(each.tokens) for each in answers):
            whole = np.concatenate([prompt, tokens], dtype=np.int32, casting="unsafe")
            scores = _numbers_of(run(Work(whole, sampling=_SCORED, prompt_logprobs=1)))
            for rank, answer in enumerate(answers):
                if tuple(answer.tokens) == tokens:
                    signatures[rank] = scores[rank, : len(prompt) - 1]
                    decoded.append(answer.logprobs)
                    rescored.append(scores[rank, len(prompt) - 1 :])
        return Reading(signatures, np.array(decoded), np.array(rescored))

    def _pool(self, run: Callable[[Work], list[_Answer]]) -> Reading:
        """It takes several texts, since a reranker has only one number for each."""
        pooling, parts = self._spec.last.model.pooling, []
        for which in range(_POOLED_TEXTS):
            vectors = _numbers_of(run(Work(self._prompt(which), pooling=PoolingOptions(None, False))))
            if pooling and pooling.task == "embed":
                vectors /= np.sqrt(np.square(vectors).mean(axis=1, keepdims=True)).clip(1e-30)
            parts.append(vectors[:, :: -(-vectors.shape[1] // _NUMBERS_OF_A_VECTOR)])
        return Reading(np.concatenate(parts, axis=1))

    def _run(self, probe: Probe) -> list[_Answer]:
        """What is still heard of an earlier probe has other numbers."""
        self._number = (self._number + self._ranks) % (self._ranks << 16)
        answers = {probe.number + rank: _Answer() for rank in range(self._ranks)}
        left = set(answers)
        deadline = max(probe.patient_until, time.monotonic()) + self._spec.options.step_timeout
        self._submit(probe)
        while left:
            try:
                message = self._heard.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise _Dropped from None
            match message:
                case None:
                    self.close()  # The next probe is to hear of the end too.
                    raise _Dropped
                case Declined(request_id) if int(request_id) in answers:
                    raise _Dropped
                case Failed(request_id) if int(request_id) in answers:
                    raise _NoNumbers
                case Outputs():
                    left -= _take_in(message, answers)
        return list(answers.values())


def _take_in(outputs: Outputs, answers: dict[int, _Answer]) -> set[int]:
    """Gives the numbers of those that have ended."""
    for row, line in enumerate(outputs.table.tolist()):
        if answer := answers.get(line[NUMBER]):
            answer.tokens += line[TOKENS : TOKENS + line[COUNT]]
            if outputs.logprobs:
                answer.logprobs += outputs.logprobs.values[row, : line[COUNT], 0].tolist()
    remarks = {number: remark for number, remark in outputs.remarks.items() if number in answers}
    for number, remark in remarks.items():
        scores = remark.start and remark.start.scores
        answers[number].numbers = scores.values[:, 0] if scores else remark.vector
    return {number for number, remark in remarks.items() if remark.finish}


def _numbers_of(answers: list[_Answer]) -> np.ndarray:
    return np.array([each.numbers for each in answers], np.float64)
