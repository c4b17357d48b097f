"""Reads --speculative-config."""

from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from podline.runner.config import tensor_parallel_sizes
from podline.runner.errors import SetupError
from podline.runner.models.config import ModelConfig, MtpConfig
from podline.runner.spec.config import DraftModelConfig, NgramConfig, parse_dflash_config, parse_eagle_config
from podline.workers.config.options import EngineOptions
from podline.workers.sources.source import ModelSource

_LONGEST_NGRAM, _SHORTEST_NGRAM = 5, 3


class Speculation(BaseModel, extra="forbid", frozen=True):
    method: Literal["ngram", "eagle3", "dflash", "mtp"]
    num_speculative_tokens: int = Field(ge=1, le=15)
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: PositiveInt | None = None
    prompt_lookup_max: int | None = Field(None, ge=1, le=32)

    @field_validator("method", mode="before")
    @classmethod
    def _respell(cls, method: Any) -> Any:
        """vLLM also calls it by each family's name, such as qwen3_next_mtp."""
        return "mtp" if isinstance(method, str) and method.endswith("_mtp") else method

    @classmethod
    def parse(cls, settings: dict[str, Any]) -> "Speculation":
        try:
            speculation = cls(**settings)
        except ValidationError as error:
            problems = (f"{' '.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise SetupError(f"--speculative-config {'; '.join(problems)}") from None
        lookup = "prompt_lookup_min", "prompt_lookup_max"
        foreign = {
            "ngram": ("model", "revision"),
            "eagle3": lookup,
            "dflash": lookup,
            "mtp": ("revision", *lookup),
        }
        for key in filter(settings.get, foreign[speculation.method]):
            raise SetupError(f"--speculative-config: {key} has no meaning for {speculation.method}.")
        return speculation

    def drafter(
        self, target: ModelConfig, tp: int, options: EngineOptions, source: ModelSource | None = None
    ) -> tuple[NgramConfig | DraftModelConfig | MtpConfig, ModelSource | None]:
        if self.method == "ngram":
            longest = self.prompt_lookup_max or max(_LONGEST_NGRAM, self.prompt_lookup_min or 0)
            shortest = self.prompt_lookup_min or min(_SHORTEST_NGRAM, longest)
            if shortest > longest:
                raise SetupError("--speculative-config: prompt_lookup_min is more than prompt_lookup_max.")
            return NgramConfig(shortest, longest), None
        if self.method == "mtp":
            if self.model not in (None, options.model):
                raise SetupError(
                    "--speculative-config: mtp uses the served model's own head, and no other model."
                )
            if not target.mtp:
                raise SetupError(
                    f"--speculative-config asks for mtp, and {options.model} ({target.architecture}) has no "
                    "MTP head that Podline can run. The method ngram needs none."
                )
            return target.mtp, None
        if not self.model:
            raise SetupError(f"--speculative-config: {self.method} needs a model.")
        source = source or options.find(self.model, self.revision)
        raw, drafts = source.read_config(), self.num_speculative_tokens
        draft = (
            parse_dflash_config(raw, target, drafts)
            if self.method == "dflash"
            else parse_eagle_config(raw, target)
        )
        if tp not in tensor_parallel_sizes(draft.model):
            raise SetupError(f"A tensor-parallel size of {tp} can't divide the draft model's heads.")
        return draft, source
