"""Tiny checkpoints that embed or score, with sentence-transformers and transformers as their oracles."""

import json

import numpy as np
import torch
import transformers
from tokenizers import BertWordPieceTokenizer

from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import read_model
from podline.workers.sources.source import ModelSource
from support.models import TINY, VOCABULARY, loaded_once, randomize, save_tokenizer

_ENCODER = {
    **{key: TINY[key] for key in ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")},
    "num_attention_heads": 4,
    "max_position_embeddings": 66,
    "pad_token_id": 1,
}
_OWN_KEYS = {
    "DistilBert": {"intermediate_size": None, "hidden_dim": TINY["intermediate_size"]},
    "ModernBert": {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
        "local_attention": 8,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
}
_MODES = {"CLS": "cls_token", "MEAN": "mean_tokens", "LAST": "lasttoken"}


def save_pooling_model(folder, architecture, method=None, seed=0, **overrides):
    """With a method, it has sentence-transformers' files."""
    torch.manual_seed(seed)
    kind = getattr(transformers, architecture)
    is_encoder = "bert" in architecture.lower() or architecture.startswith("MPNet")
    own = next((keys for family, keys in _OWN_KEYS.items() if architecture.startswith(family)), {})
    config = (
        {key: value for key, value in (_ENCODER | own).items() if value is not None} if is_encoder else TINY
    )
    model = randomize(kind(kind.config_class(**config | overrides)))
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight.data += 1
    model.save_pretrained(folder)
    (_save_word_pieces if is_encoder else save_tokenizer)(folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)  # sentence-transformers would put texts into it.
    if method:
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{name}"}
            for place, (name, path) in enumerate(paths.items())
        ]
        modes = {f"pooling_mode_{mode}": name == method for name, mode in _MODES.items()}
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **modes}))
    return folder


def _save_word_pieces(folder):
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator([json.__doc__, np.linalg.__doc__], VOCABULARY, show_progress=False)
    transformers.BertTokenizer(vocab=tokenizer.get_vocab()).save_pretrained(folder)


def model_of(folder, **options):
    return read_model(EngineOptions(model=str(folder), **options), ModelSource.find(str(folder)))


@loaded_once
def load_pooling_model(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture).from_pretrained(folder).requires_grad_(False)


def expected_vector(model, tokens, method):
    """Before it is scaled to the length 1."""
    hidden = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0].numpy()
    return {"CLS": hidden[0], "LAST": hidden[-1], "MEAN": hidden.mean(0)}[method]


def probabilities(folder, texts, **options):
    """Of each label, from transformers' own pipeline."""
    classify = transformers.pipeline("text-classification", str(folder), device="cpu", dtype=torch.float32)
    labels = classify.model.config.id2label
    by_label = (
        {each["label"]: each["score"] for each in found} for found in classify(texts, top_k=None, **options)
    )
    return np.array([[scores[labels[place]] for place in range(len(labels))] for scores in by_label])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@loaded_once
def sentence_transformer(model):
    from sentence_transformers import SentenceTransformer  # Slow to import.

    loaded = SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": torch.float32})
    loaded.tokenizer.pad_token = loaded.tokenizer.pad_token or loaded.tokenizer.eos_token
    return loaded
