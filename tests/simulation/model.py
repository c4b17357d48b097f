"""A model whose every number is a hash of the sequence, so that any answer can be checked.

A position's *mark* stands for its keys and values: it depends on the weights, the adapter, and all tokens
and images up to there.
"""

from itertools import accumulate

import numpy as np

from podline.runner.batching.plan import NO_TOKEN
from podline.workers.protocol.work import COUNT, LOGPROB_COLUMNS, TOKENS, Finish, Marker, ThinkingBudget
from podline.workers.scheduler.scheduler import Compiled

VOCABULARY = 1 << 12
WORDS = 31  # It says only the first tokens of its vocabulary, so a mask is one int32.
ANY = (1 << WORDS) - 1
OPEN, DEAD_END, INVALID = b"open", b"allows nothing after three tokens", b"invalid"  # grammars
FORCED = 1  # by a thinking budget


def mix(mark, token):
    return hash((mark, token))


def marks_of(weights, version, adapter, tokens, images=()):
    inputs = list(tokens)
    for key, places, _ in images:
        for index, place in enumerate(places.tolist()):
            inputs[place] = mix(int(key), index)
    return list(accumulate(inputs, mix, initial=mix(1000 * weights + version, adapter)))[1:]


def token_after(mark, seed, allowed=ANY):
    if not allowed:
        return NO_TOKEN
    token = mix(mark, seed) % WORDS
    while not allowed >> token & 1:
        token = (token + 1) % WORDS
    return token


def score_of(mark):
    """It serves as a logprob and as an embedding. A float32 holds it exactly."""
    return -float(mark % 4093)


def budget_of(tokens):
    """This model needs no markers: it is made to say `FORCED` after every run of that many tokens."""
    return ThinkingBudget(tokens, Marker("", ()), Marker("", ()), (FORCED,))


def next_forced(work, output):
    """Its place in the output."""
    return len(output) + (work.thinking.tokens - len(output)) % (work.thinking.tokens + 1)


def allowed_by(work, output):
    if work.grammar == DEAD_END and len(output) >= 3:
        return 0
    if work.thinking and next_forced(work, output) == len(output):
        return 1 << FORCED
    return ANY if work.grammar is None else hash((0, *output)) & ANY | 1


class Grammars:
    """The scheduler's `Grammars`. `report(event)` may take its time."""

    def __init__(self, window, report):
        self._window, self._report = window, report
        self.outputs = {}

    def compile(self, request):
        self.outputs[request] = request.tokens[len(request.work.prompt) :].tolist()
        self._report(Compiled(request, "Invalid grammar" if request.work.grammar == INVALID else None))

    def forget(self, request):
        del self.outputs[request]

    def accept(self, request, tokens):
        output = self.outputs[request]
        for token in tokens:
            assert allowed_by(request.work, output) >> token & 1, "a token has got past its grammar"
            output.append(token)
        return True

    def masks(self, drafts):
        bits = np.full((len(drafts), self._window, 1), ANY, np.int32)
        for line, (request, guesses) in zip(bits, drafts.items(), strict=True):
            for place in range(1 + sum(guess >= 0 for guess in guesses)):
                line[place] = allowed_by(request.work, self.outputs[request] + guesses[:place])
        return bits

    def masked_from(self, request):
        work = request.work
        return 0 if work.grammar else len(work.prompt) + next_forced(work, self.outputs[request])


class Answer:
    """What a client has been given for one `Work`, each part of which is checked as it comes."""

    def __init__(self, work, max_model_len):
        self.work, self.weights = work, 0
        self.tokens, self.preemptions = [], 0
        self.version = self.start = self.finish = self._mark = None
        self.most = min(work.max_tokens, max_model_len - len(work.prompt))

    @property
    def is_at_dead_end(self):
        return not allowed_by(self.work, self.tokens)

    def take(self, outputs, row, remark):
        line, work = outputs.table[row].tolist(), self.work
        assert not self.finish, "an answer goes on after its end"
        assert line[LOGPROB_COLUMNS] == work.logprobs, "a row has another's number of logprobs"
        is_first = self.version is None
        assert is_first == bool(remark and remark.start), "the first output, and no other, tells of the start"
        if outputs.weights_version != self.version:
            self.version, known = outputs.weights_version, work.prompt.tolist() + self.tokens
            images = [image.placed for image in work.images]
            marks = marks_of(self.weights, self.version, work.adapter, known, images)
            self._mark = marks[-1]
            if is_first:
                self._check_start(remark.start, marks)
        if work.pooling:
            assert remark.vector.tolist() == [score_of(self._mark)], "an embedding is wrong"
            self.finish = Finish.STOP
        for place, token in enumerate(line[TOKENS : TOKENS + line[COUNT]]):
            assert not self.finish, "an answer goes on after its end"
            right = token_after(self._mark, work.sampling.seed, allowed_by(work, self.tokens))
            assert token == right, "a token is wrong, lost or repeated"
            if work.logprobs:
                scores = outputs.logprobs.values[row, place, : work.logprobs].tolist()
                assert scores == [score_of(self._mark)] * work.logprobs, "a token has another's logprobs"
            self.tokens.append(token)
            self._mark, self.finish = mix(self._mark, token), self._reason_to_end()
        assert self.finish == (remark and remark.finish), "an answer ends in the wrong place"
        self.preemptions += remark.preemptions if remark else 0

    def _check_start(self, start, marks):
        self.start, width = start, self.work.prompt_logprobs
        assert start.cached_tokens < len(marks), "a prompt's last token counts as cached"
        scores = start.scores and start.scores.values.tolist()
        right = [[score_of(mark)] * width for mark in marks[:-1]] if width else None
        assert scores == right, "a prompt's scores are wrong"

    def _reason_to_end(self):
        work, tokens = self.work, self.tokens
        if tokens[-1] in (work.end_token, *work.stop_tokens):
            return Finish.STOP
        if len(tokens) == self.most:
            return Finish.LENGTH
        lengths, count = work.repetition or ((), 0)
        is_repeating = any(tokens[-size * count :] == tokens[-size:] * count for size in lengths)
        return Finish.REPETITION if is_repeating else None
