"""The frequencies of rotary position embeddings, and the ways in which models stretch them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from podline.runner.errors import SetupError

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    trained_length: int = 0
    # Waves that turn fewer times than the first over `trained_length` are slowed by the whole
    # factor, and those that turn more often than the second are left alone.
    turns: tuple[float, float] = (0.0, 0.0)
    round_ramp: bool = True
    amplitude: float = 1.0
    whole_head_gain: float = 1.0  # YaRN's, for models that turn only a part of each head
    rotary_share: float = 1.0  # of a head, from its start, within which the waves lie
    turning_share: float = 1.0  # of the waves; the slowest ones stand still
    interleaved: bool = False  # a wave's two numbers are neighbours, and not half a head apart
    # LongRoPE: by how much each wave is slowed, and by how much in sequences past `trained_length`.
    stretches: tuple[float, ...] = ()
    long_stretches: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()  # M-RoPE: with which of a token's three positions each wave turns

    @classmethod
    def parse(cls, config: Mapping[str, Any], partial: bool = False) -> Self:
        """`partial` says whether the family can turn only a part of each head."""
        raw = config["rope_parameters"]
        share = raw.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
        rope = cls._parse(config, raw)
        if rope.kind == "proportional" and not partial:
            return replace(rope, turning_share=share)
        if share != 1 and (rope.kind == "proportional" or not (partial and 0 < share < 1)):
            raise SetupError(f"A partial_rotary_factor of {share} is not supported in this model. 1 is.")
        return replace(rope, rotary_share=share)

    @classmethod
    def _parse(cls, config: Mapping[str, Any], raw: Mapping[str, Any]) -> Self:
        if (theta := raw.get("rope_theta") or config.get("rope_theta")) is None:
            raise SetupError("The model's rope_parameters lack rope_theta.")
        kind, theta = raw.get("rope_type") or raw.get("type") or "default", float(theta)
        trained = config.get(_TRAINED) or raw.get(_TRAINED) or config["max_position_embeddings"]
        if kind == "proportional":
            return cls(kind, theta, raw.get("factor", 1.0))
        try:
            gain = _yarn_gain(raw.get("factor") or 1, raw.get("mscale_all_dim") or 0)
            match kind:
                case "default" | "mrope":
                    return cls("default", theta)
                case "linear":
                    return cls(kind, theta, raw["factor"], whole_head_gain=gain)
                case "llama3":
                    turns = raw["low_freq_factor"], raw["high_freq_factor"]
                    return cls(kind, theta, raw["factor"], trained, turns, whole_head_gain=gain)
                case "yarn":
                    factor = raw.get("factor") or config["max_position_embeddings"] / trained
                    turns = raw.get("beta_slow") or 1, raw.get("beta_fast") or 32
                    amplitude = raw.get("attention_factor") or _yarn_amplitude(factor, raw)
                    gain = _yarn_gain(factor, raw.get("mscale_all_dim") or 0)
                    return cls(
                        kind, theta, factor, trained, turns, raw.get("truncate", True), amplitude, gain
                    )
                case "longrope":
                    factor = max(raw.get("factor") or config["max_position_embeddings"] / trained, 1)
                    amplitude = raw.get("attention_factor") or math.sqrt(1 + math.log(factor, trained))
                    short, long = tuple(raw["short_factor"]), tuple(raw["long_factor"])
                    return cls(
                        kind, theta, 1.0, trained, amplitude=amplitude, stretches=short, long_stretches=long
                    )
        except KeyError as missing:
            raise SetupError(f"The model's {kind} RoPE scaling lacks {missing}.") from None
        raise SetupError(
            f"RoPE scaling of type {kind!r} is not supported. "
            "These are: linear, llama3, longrope, proportional, yarn."
        )

    def reaching(self, length: int) -> Self:
        """Keys stay in their pages as they were turned, so a server uses one set of waves for all lengths."""
        return replace(self, stretches=self.long_stretches) if length > self.trained_length else self

    def frequencies(self, head_dim: int) -> np.ndarray:
        waves = np.arange(head_dim // 2)
        plain = self.theta ** (-2 * waves / head_dim) * (waves < self.turning_share * head_dim // 2)
        plain /= self.stretches or 1
        few, many = self.turns
        slowed = np.ones_like(plain)
        if self.kind == "llama3":
            slowed = (many - plain * self.trained_length / math.tau) / (many - few or 1e-9)
        elif self.kind == "yarn":
            first, last = (
                head_dim / 2 * math.log(self.trained_length / (turns * math.tau), self.theta)
                for turns in (many, few)
            )
            if self.round_ramp:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            slowed = (waves - first) / (last - first or 1e-3)
        slowed = slowed.clip(0, 1)
        return (plain * (1 - slowed + slowed / self.factor)).astype(np.float32)


NO_ROPE = Rope("default", 1.0, rotary_share=0.0)


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_amplitude(factor: float, raw: Mapping[str, Any]) -> float:
    if raw.get("mscale") and raw.get("mscale_all_dim"):
        return _yarn_gain(factor, raw["mscale"]) / _yarn_gain(factor, raw["mscale_all_dim"])
    return _yarn_gain(factor, 1)
