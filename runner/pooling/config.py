"""How a text becomes tokens, and how their hidden states become its vector or its scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import numpy as np

Mode = Literal["CLS", "LAST", "MEAN", "MAX", "MEAN_SQRT_LEN", "WEIGHTED_MEAN"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
# Both kinds of activation go by the names of torch's classes.
DenseActivation = Literal[
    "ELU", "GELU", "Identity", "LeakyReLU", "Mish", "ReLU", "SiLU", "Sigmoid", "Softplus", "Tanh"
]
SCORE_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.copy,
    "LogSigmoid": lambda x: -np.logaddexp(0, -x),
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Tanh": np.tanh,
}
LEAST_NORM = 1e-12
DISTANCE_BUCKETS = 32  # in MPNet's table


@dataclass(frozen=True)
class Dense:
    name: str
    outputs: int
    has_bias: bool = True
    activation: DenseActivation = "Identity"
    residual: str | None = None  # If set, the input is added, through this matrix if the widths differ.


@dataclass(frozen=True)
class Logits:
    """One token's logit from an output head, or with two tokens the second's less the first's."""

    name: str
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Standardize:
    """A layer norm."""

    name: str
    eps: float = 1e-5  # torch's default
    has_bias: bool = True


@dataclass(frozen=True)
class Normalize:
    """It scales a vector to the length 1."""


Layer = Dense | Logits | Standardize | Normalize


@dataclass(frozen=True)
class InputForm:
    """What sentence-transformers has saved about forming an input. Options are JSON, so that they hash."""

    prompts: tuple[tuple[str, str], ...] = ()  # by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    joins_pairs: bool = False  # into one text, and not as the tokenizer does
    padding_token: int | None = None  # If set, the model scores by the last token that isn't this one.
    # If set, texts go through the chat template, as messages whose content has this format.
    messages: Literal["auto", "flat", "structured"] | None = None
    lower_case: bool = False
    truncation: str = "longest_first"
    lengths: tuple[tuple[str, int], ...] = ()  # to which a "query", a "document" or any "text" is always cut
    tokenizer_options: str = "{}"  # for loading it
    text_options: str = "{}"  # for calling it
    template_options: str = "{}"


@dataclass(frozen=True)
class Pooling:
    """Each token passes `token_layers`. The results of all `modes`, side by side, then pass `layers`."""

    modes: tuple[Mode, ...]
    layers: tuple[Layer, ...] = ()
    token_layers: tuple[Layer, ...] = ()
    score_activation: str | None = None  # Only a model with labels has one. A vector's is `Normalize`.
    use_activation: bool = True  # unless a request says otherwise
    dimensions: int | None = None  # the same
    similarity: Similarity = "cosine"
    inputs: InputForm = field(default_factory=InputForm)

    @property
    def task(self) -> Literal["embed", "classify"]:
        return "classify" if self.score_activation else "embed"

    def width(self, hidden_size: int) -> int:
        return width_after(self.layers, len(self.modes) * width_after(self.token_layers, hidden_size))

    def finish(self, pooled: np.ndarray, dimensions: int | None, use_activation: bool) -> np.ndarray:
        """A request's `dimensions` cuts before the scaling, as in vLLM, and the saved width after it."""
        if self.score_activation:
            return SCORE_ACTIVATIONS[self.score_activation if use_activation else "Identity"](pooled)
        vector = pooled[:dimensions]
        vector = vector / max(np.linalg.norm(vector), LEAST_NORM) if use_activation else vector.copy()
        return vector[: dimensions or self.dimensions]


def width_after(layers: tuple[Layer, ...], width: int) -> int:
    for layer in layers:
        width = layer.outputs if isinstance(layer, Dense) else 1 if isinstance(layer, Logits) else width
    return width


class Classifier(NamedTuple):
    """A family's head for sequence classification: `mode`, then `layers`, then a matrix for the labels."""

    layers: tuple[Layer, ...]
    labels: str = "classifier"
    mode: Mode = "CLS"


class BlockNames(NamedTuple):
    qkv: tuple[str, str, str]
    output: str
    after_attention: str
    up: str
    down: str
    after_mlp: str


@dataclass(frozen=True)
class BertConfig:
    """Of an encoder with learnt positions, and a norm after each attention and MLP."""

    blocks: str  # the name of their list in the checkpoint
    classifier: Classifier
    names: BlockNames
    token_types: int = 0
    positions: int = 0
    first_position: int = 0
    distance_bias: str | None = None  # the name of MPNet's table


@dataclass(frozen=True)
class ModernBertConfig:
    blocks: str
    classifier: Classifier
    token_types: ClassVar[int] = 0


# An encoder's tokens see later ones too.
EncoderConfig = BertConfig | ModernBertConfig
