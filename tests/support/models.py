"""Tiny real checkpoints, and their oracle: transformers in float32, for every family that it has."""

import copy
import functools
import json
import re
import threading
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from podline.runner.models.families import parse_model_config
from podline.runner.models.hf_config import config_class
from support import kimi_k3

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 330  # Neither a multiple of 32 nor of 4, so masks and shards both have a ragged end.
EOS = 0
TINY = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_LOADING = threading.Lock()


def save_tiny_model(folder, family="Llama", with_tokenizer=False, shard_size="1GB", seed=0, **overrides):
    torch.manual_seed(seed)
    if family == "KimiK3":
        kimi_k3.save(folder, TINY | overrides)
    else:
        config = getattr(transformers, f"{family}Config")(**copy.deepcopy(TINY | overrides))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        randomize(model).save_pretrained(folder, max_shard_size=shard_size)
    if with_tokenizer:
        save_tokenizer(folder)
    return folder


def randomize(model):
    with torch.no_grad():
        # Large enough that every weight, bias and position matters to the logits.
        for name, parameter in model.named_parameters():
            is_scale = re.search(r"norm(?!.*bias)|ln_.\.weight|(router\.|hc).*scale", name)
            parameter.normal_(1.0 if is_scale else 0.0, 2 if name.endswith("sinks") else 0.15)
            if name.endswith("A_log"):  # Some heads then remember for hundreds of tokens.
                parameter.uniform_(-6, 0)
        for name, buffer in model.named_buffers():
            if name.endswith(("_bias", "layer_scalar", "std_scale", "put_max")):
                buffer.normal_(1.0, 0.15)
            elif name.endswith("tid2eid"):
                buffer.copy_(
                    torch.rand(len(buffer), model.config.n_routed_experts).topk(buffer.shape[1]).indices
                )
            elif name.endswith("put_min"):
                buffer.normal_(-1.0, 0.15)
    return model


def save_tokenizer(folder):
    tokenizer = ByteLevelBPETokenizer()
    text = [json.__doc__, functools.__doc__, np.linalg.__doc__]
    tokenizer.train_from_iterator(text, VOCABULARY, special_tokens=["<|end|>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="<|end|>")
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(folder)


def configure(folder, file="config.json", **keys):
    saved = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(saved | keys))
    return folder


def config_of(folder):
    return parse_model_config(json.loads((folder / "config.json").read_text()))


def loaded_once(load):
    """transformers patches its own classes while it loads, and two threads at once leave them patched."""
    cached = functools.cache(load)

    def alone(*arguments):
        with _LOADING:
            return cached(*arguments)

    return alone


def load_reference(folder, **options):
    raw, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    (architecture,) = raw["architectures"]
    if architecture.startswith("KimiK3"):
        return kimi_k3.Oracle(Path(folder))
    # Once vLLM has read some types of config, AutoConfig gives vLLM's classes for them.
    options["config"] = config_class(raw["model_type"]).from_pretrained(folder)
    auto = "AutoModelForImageTextToText" if "Conditional" in architecture else "AutoModelForCausalLM"
    return (
        getattr(transformers, auto)
        .from_pretrained(folder, dtype=torch.float32, **options)
        .requires_grad_(False)
    )


_reference = loaded_once(load_reference)


def reference_logits(model, tokens):
    """Row i chooses the token after `tokens[i]`."""
    with torch.no_grad():
        return _reference(str(model))(torch.tensor([list(tokens)])).logits[0].numpy()


def reference_logprobs(model, tokens):
    return torch.tensor(reference_logits(model, tokens)).log_softmax(-1).numpy()


def assert_greedy(model, prompt, output, tolerance=2e-3):
    """Each token is the reference's best, or ties with it."""
    assert len(output) > 0
    logits = reference_logits(model, [*prompt, *output[:-1]])[len(prompt) - 1 :]
    behind = logits.max(-1) - logits[np.arange(len(output)), output]
    assert behind.max() <= tolerance, f"token {behind.argmax()} is {behind.max():.3f} behind the best"


def random_prompt(seed, length):
    return np.random.default_rng(seed).integers(1, VOCABULARY, length).tolist()
