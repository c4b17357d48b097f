"""What the scheduler tells the stages about a step, and what the last stage answers. NumPy only."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Grid = tuple[int, int]  # an image's rows and columns of tokens
# vLLM's own limit on the tokens in all of a request's bad words.
MAX_BAD_WORD_TOKENS = 1024
NO_TOKEN = -1  # is sampled where a request's constraints allow none


class PlacedImage(NamedTuple):
    """One image in one prompt."""

    key: str  # the same for two images only if their pixels are
    places: np.ndarray  # the indices of the prompt's tokens that its embeddings replace, ascending
    grid: Grid | None = None  # None for tiles


class Encoding(NamedTuple):
    """An image that a rank lacks, as the model's processor gives it."""

    rank: int
    key: str
    pixels: np.ndarray  # [tiles, channels, height, width], or with a grid [patches, numbers]
    grid: Grid | None = None


class EncoderWork(NamedTuple):
    """For the first stage, before the step's layers. Room is freed first."""

    freed: tuple[tuple[int, str], ...] = ()  # rank and key
    encodings: tuple[Encoding, ...] = ()


@dataclass(frozen=True)
class Controls:
    """The options that change a request's logits before it is sampled."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_tokens: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    logprobs: bool = False
    score_prompt: bool = False
    controls: Controls | None = None
    logprob_tokens: tuple[int, ...] = ()  # whose logprobs are given in the place of the best ones'
    experts_from: int | None = None  # the first position whose choices of experts are given

    @property
    def packed(self) -> tuple[int, ...]:
        """The numbers that a draw needs, as the bits of six int32."""
        numbers = self.seed, self.top_k, self.temperature, self.top_p, self.min_p
        return struct.unpack("<6i", struct.pack("<Qi3f", *numbers))


@dataclass(frozen=True)
class Admission:
    """A request takes a slot. After a preemption or a migration, `tokens` includes its output so far."""

    slot: int
    tokens: np.ndarray
    prompt_length: int
    sampling: Sampling
    adapter: int = 0  # its id; 0 for the base model
    images: tuple[PlacedImage, ...] = ()
    unpooled: int = 0  # first tokens that pooling leaves out, as some models ask for their prompt's


class NewPages(NamedTuple):
    slot: int
    group: int
    first: int  # in the slot's table for that cache group
    ids: list[int]


class PlannedRows(NamedTuple):
    """One entry for each request in the step. Rank r has the r-th run of `Limits.slots` slots."""

    table: np.ndarray  # int32 [5, rows]

    @property
    def slots(self) -> np.ndarray:
        return self.table[0]

    @property
    def starts(self) -> np.ndarray:
        """For a row that continues from the Frontier, only an upper bound."""
        return self.table[1]

    @property
    def counts(self) -> np.ndarray:
        """Tokens, without drafts."""
        return self.table[2]

    @property
    def drafts(self) -> np.ndarray:
        """The most drafts that the scheduler made room for."""
        return self.table[3]

    @property
    def samples(self) -> np.ndarray:
        """0 for a chunk that doesn't reach the end of its prompt."""
        return self.table[4]

    @classmethod
    def of(cls, rows: list[tuple[int, int, int, int, int]]) -> "PlannedRows":
        return cls(np.array(rows, np.int32).reshape(-1, 5).T)


@dataclass(frozen=True)
class StepPlan:
    """The default is the empty plan, which is valid in every bucket."""

    step: int = -1
    rows: PlannedRows = field(default_factory=lambda: PlannedRows.of([]))
    admissions: tuple[Admission, ...] = ()
    new_pages: tuple[NewPages, ...] = ()
    frontier_step: int = -1  # the first stage starts from the Frontier of this step
    masked: bool = False  # grammar masks follow, and the last stage waits for them
    encoder_work: EncoderWork | None = None  # only the first stage is sent it

    @property
    def samples(self) -> bool:
        return any(self.rows.samples.tolist())


class Masks(NamedTuple):
    """The tokens that grammars allow, one bit each."""

    slots: np.ndarray
    bits: np.ndarray  # int32 [slots, window, ceil(vocabulary / 32)]


class Logprobs[Array](NamedTuple):
    """Column 0 is the position's own token, and the best tokens follow."""

    tokens: Array  # [..., 1 + max_logprobs]
    values: Array
    ranks: Array  # [...]: the own token's, from 1


class Samples(NamedTuple):
    slots: np.ndarray
    table: np.ndarray  # [rows, 2 * window]: counts, tokens and drafts, as the devices have left them
    logprobs: Logprobs[np.ndarray] | None = None
    experts: np.ndarray | None = None  # [rows, window, layers, choices], of the token before each

    @property
    def counts(self) -> np.ndarray:
        """How many of a row's tokens count: one more than its accepted drafts."""
        return self.table[:, 0]

    @property
    def tokens(self) -> np.ndarray:
        return self.table[:, 1 : 1 + self.table.shape[1] // 2]

    @property
    def drafts(self) -> np.ndarray:
        """[rows, window - 1] for the next step; -1 where there is none."""
        return self.table[:, 1 + self.table.shape[1] // 2 :]


class Scores(NamedTuple):
    """Logprobs of prompt tokens, each slot's in the order of its prompt."""

    slots: np.ndarray
    logprobs: Logprobs[np.ndarray]


class PromptExperts(NamedTuple):
    """A piece of a prompt's choices. The step that ends the prompt has all of them, in order."""

    slot: int
    choices: np.ndarray  # [tokens, layers, choices]


class Pooled(NamedTuple):
    """What a pooling model has for the rows that would sample."""

    slots: np.ndarray
    vectors: np.ndarray  # [rows, width], before the last activation


class StepResult(NamedTuple):
    """One host's part of the answer: an entry for each rank, and for each chunk of scores."""

    samples: tuple[Samples, ...] = ()
    scores: tuple[Scores, ...] = ()
    pooled: tuple[Pooled, ...] = ()
    experts: tuple[PromptExperts, ...] = ()
