"""Reads what sentence-transformers saves beside a model: its modules, and how it forms their input."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig
from podline.runner.pooling.config import (
    Dense,
    DenseActivation,
    InputForm,
    Layer,
    Logits,
    Mode,
    Normalize,
    Pooling,
    Similarity,
    Standardize,
)
from podline.workers.sources.source import MODULES_FILE, ModelSource

SETTINGS_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
# Each mode's name, and the switch for it in older files. Several switches combine in this order.
_MODES: dict[Mode, tuple[str, str]] = {
    "CLS": ("cls", "cls_token"),
    "MAX": ("max", "max_tokens"),
    "MEAN": ("mean", "mean_tokens"),
    "MEAN_SQRT_LEN": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "WEIGHTED_MEAN": ("weightedmean", "weightedmean_tokens"),
    "LAST": ("lasttoken", "lasttoken"),
}
_TOKENS, _VECTOR, _SCORES = "token_embeddings", "sentence_embedding", "scores"
# They choose how torch computes or how a batch is padded, and change no result.
_HOW_TO_LOAD = {"add_pooling_layer", "attn_implementation", "dtype", "torch_dtype", "trust_remote_code"}
_HOW_TO_PAD = {"logits_to_keep", "pad_to_multiple_of", "padding", "padding_side", "return_tensors"}


class _Module(BaseModel):
    type: str
    path: str

    @property
    def kind(self) -> str:
        """The class has moved between the library's versions. One from elsewhere may only share its name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelSettings(BaseModel):
    """Of the model as a whole."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    similarity_fn_name: Any = None  # The library takes the cosine for a name that it doesn't know.
    activation_fn: str | None = None


class _Modality(BaseModel):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits", "pooler_output"]
    format: Literal["auto", "flat", "structured"] = "auto"


class _Modalities(BaseModel):
    text: _Modality | None = None
    message: _Modality | None = None


class _Transformer(BaseModel, extra="forbid"):
    transformer_task: Literal[
        "feature-extraction", "sequence-classification", "text-generation", "any-to-any"
    ] = "feature-extraction"
    modality_config: _Modalities = _Modalities()
    module_output_name: str | None = None
    max_seq_length: PositiveInt | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    do_lower_case: bool = False
    processing_kwargs: dict[str, dict[str, Any]] = {}
    processor_kwargs: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("tokenizer_args", "processor_kwargs")
    )
    config_kwargs: dict[str, Any] = Field({}, validation_alias=AliasChoices("config_args", "config_kwargs"))
    model_kwargs: dict[str, Any] = Field({}, validation_alias=AliasChoices("model_args", "model_kwargs"))
    unpad_inputs: bool | None = None
    backend: str = "torch"
    query_expansion: None = None
    tokenizer_name_or_path: None = None


class _Cutting(BaseModel):
    max_length: PositiveInt | None = None
    truncation: bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None = True


class _Layer(BaseModel):
    module_input_name: str = _VECTOR
    module_output_name: str | None = None


class _Dense(_Layer):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LogitScore(BaseModel):
    true_token_id: int
    false_token_id: int | None = None


def _checked[Shape](kind: type[Shape], content: Any, file: str) -> Shape:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise SetupError(f"{key} in the model's {file} can't be honoured: {problem['msg']}.") from None


def _read[Shape](kind: type[Shape], source: ModelSource, file: str) -> Shape:
    return _checked(kind, source.read_json(file) if source.has(file) else {}, file)


def torch_class(path: str, known: Any) -> Any:
    """The last part of a name such as torch.nn.modules.activation.Tanh."""
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in known:
        raise SetupError(f"The model's activation {path} is not supported. These are: {', '.join(known)}.")
    return name


@dataclass(frozen=True)
class Saved:
    """A checkpoint without these files has no modules, and every default."""

    source: ModelSource
    modules: list[_Module]
    settings: _ModelSettings
    transformer: _Transformer

    @classmethod
    def read(cls, source: ModelSource) -> Self:
        listed = source.read_json(MODULES_FILE, list) if source.has(MODULES_FILE) else []
        modules = _checked(list[_Module], listed, MODULES_FILE)
        for kind in (module.kind for module in modules if module.kind not in _KINDS):
            raise SetupError(f"{MODULES_FILE} has a {kind} module. These are supported: {', '.join(_KINDS)}.")
        bodies = [module for module in modules if module.kind == "Transformer"]
        if bodies != modules[:1] or any(body.path.strip("./") for body in bodies):
            raise SetupError(f"{MODULES_FILE} must begin with its only Transformer, in the model's folder.")
        file = next(filter(source.has, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
        transformer = _read(_Transformer, source, file)
        for key in transformer.model_kwargs.keys() - _HOW_TO_LOAD:
            raise SetupError(f"{key} in the model_kwargs of the model's {file} can't be honoured.")
        return cls(source, modules, _read(_ModelSettings, source, SETTINGS_FILE), transformer)

    @property
    def config_changes(self) -> Json:
        """They are to config.json what --hf-overrides is."""
        return _without(self.transformer.config_kwargs, _HOW_TO_LOAD)

    def has_saved(self, raw: Json) -> bool:
        """Older versions save a cross-encoder without modules, and leave a key in its config.json."""
        return bool(
            self.modules or raw.keys() & {"sentence_transformers", "sbert_ce_default_activation_function"}
        )

    def longest_text(self, raw: Json) -> int | None:
        """In tokens. Newer versions of the library leave it to the tokenizer."""
        transformer, file = self.transformer, "tokenizer_config.json"
        tokenizer = self.source.read_json(file) if self.has_saved(raw) and self.source.has(file) else {}
        stated = (
            self._cutting.max_length
            or transformer.processor_kwargs.get("model_max_length")
            or transformer.max_seq_length
            or tokenizer.get("model_max_length")
        )
        return int(stated) if isinstance(stated, int | float) else None

    def pooling(self, model: ModelConfig) -> Pooling | None:
        """What the modules after the first compute. Without any, the architecture has to say."""
        flow = self._first_output(model)
        for module in self.modules[1:]:
            self._follow(module, flow, model)
        if (pooling := flow.get(_SCORES)) is not None:
            return replace(pooling, score_activation="Sigmoid")
        if (pooling := flow.get(_VECTOR)) is None:
            return None
        similarity = self.settings.similarity_fn_name
        is_scaled = pooling.layers[-1:] == (Normalize(),)  # A request may ask for the vector before that.
        return replace(
            pooling,
            layers=pooling.layers[: -1 if is_scaled else None],
            use_activation=is_scaled,
            dimensions=self.settings.truncate_dim,
            similarity=similarity if similarity in get_args(Similarity) else "cosine",
        )

    def _first_output(self, model: ModelConfig) -> dict[str, Pooling]:
        """Modules pass values on by name. Each is here described by the `Pooling` that computes it."""
        transformer, text = self.transformer, self.transformer.modality_config.text
        if text and text.method_output_name == "pooler_output":
            pooler = Dense(f"{model.prefix}.pooler.dense", model.hidden_size, activation="Tanh")
            return {transformer.module_output_name or _VECTOR: Pooling(("CLS",), (pooler,))}
        return {_TOKENS: Pooling(())} if transformer.transformer_task == "feature-extraction" else {}

    def _follow(self, module: _Module, flow: dict[str, Pooling], model: ModelConfig) -> None:
        file = f"{module.path}/config.json"

        def taken(name: str) -> Pooling:
            if name not in flow:
                raise SetupError(f"The module in {module.path} reads {name}, which none before it gives.")
            return flow[name]

        def add(layer: Layer, names: _Layer) -> None:
            before = taken(names.module_input_name)
            after = replace(before, layers=(*before.layers, layer))
            flow[names.module_output_name or names.module_input_name] = after

        match module.kind:
            case "Pooling":
                config = self.source.read_json(file)
                form = InputForm(pools_prompt=bool(config.get("include_prompt", True)))
                flow[_VECTOR] = Pooling(_modes(config, file), (), taken(_TOKENS).layers, inputs=form)
            case "Dense":
                dense = _read(_Dense, self.source, file)
                activation = torch_class(dense.activation_function, get_args(DenseActivation))
                residual = f"{module.path}/residual" if dense.use_residual else None
                layer = Dense(f"{module.path}/linear", dense.out_features, dense.bias, activation, residual)
                add(layer, dense)
            case "LayerNorm":
                add(Standardize(f"{module.path}/norm"), _Layer())
            case "Normalize":
                if (names := _read(_Layer, self.source, file)).module_input_name in flow:
                    add(Normalize(), names)
            case "LogitScore":
                score = _read(_LogitScore, self.source, file)
                tokens = tuple(
                    each for each in (score.false_token_id, score.true_token_id) if each is not None
                )
                if not all(0 <= token < model.vocab_size for token in tokens):
                    raise SetupError(f"The model's {file} names a token that is not in its vocabulary.")
                flow[_SCORES] = Pooling(("LAST",), (Logits(model.head, tokens),))

    def input_form(self, form: InputForm) -> InputForm:
        transformer, settings, cutting = self.transformer, self.settings, self._cutting
        prompts = {"query": None, "document": None, **settings.prompts}
        if settings.default_prompt_name not in (None, *prompts):
            raise SetupError(
                f"The default_prompt_name in the model's {SETTINGS_FILE} is none of its prompts."
            )
        lengths = {"query": transformer.query_length, "document": transformer.document_length}
        if cutting.truncation in (False, "do_not_truncate"):
            lengths = {}
        elif cutting.max_length:
            lengths = {"text": cutting.max_length}
        message, ours = transformer.modality_config.message, {*_HOW_TO_PAD, *_Cutting.model_fields}
        template = transformer.processing_kwargs.get("chat_template", {})
        return replace(
            form,
            prompts=tuple((name, prompt or "") for name, prompt in prompts.items()),
            default_prompt_name=settings.default_prompt_name,
            messages=message.format if message else None,
            lower_case=transformer.do_lower_case,
            truncation=cutting.truncation
            if cutting.truncation in ("only_first", "only_second")
            else "longest_first",
            lengths=tuple((name, length) for name, length in lengths.items() if length),
            tokenizer_options=json.dumps(_without(transformer.processor_kwargs, _HOW_TO_LOAD)),
            text_options=json.dumps({} if message else _without(self._text_options, ours)),
            template_options=json.dumps(_without(template, {*ours, "restore_suffix"})),
        )

    @property
    def _text_options(self) -> Json:
        """Which section wins depends on whether there is a chat template."""
        has_messages = self.transformer.modality_config.message
        order = ("common", "text", "chat_template") if has_messages else ("text", "common")
        sections = (self.transformer.processing_kwargs.get(name, {}) for name in order)
        return {key: value for section in sections for key, value in section.items()}

    @property
    def _cutting(self) -> _Cutting:
        return _checked(_Cutting, self._text_options, "processing_kwargs")


def _modes(config: Json, file: str) -> tuple[Mode, ...]:
    if not (named := config.get("pooling_mode")):
        switched = (mode for mode, (_, old) in _MODES.items() if config.get(f"pooling_mode_{old}"))
        return tuple(switched) or ("MEAN",)
    by_name = {name: mode for mode, (name, _) in _MODES.items()}
    names = list(map(str, named if isinstance(named, list) else [named]))
    for name in set(names) - by_name.keys():
        raise SetupError(f"{file} asks for pooling by {name}. These are supported: {', '.join(by_name)}.")
    return tuple(by_name[name] for name in names)


def _without(options: Json, keys: set[str]) -> Json:
    return {key: value for key, value in options.items() if key not in keys}
