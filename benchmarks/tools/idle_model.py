"""A model that costs next to nothing, so that only the cluster's own cost is left."""

import sys
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 256


def save_idle_model(folder: Path, tokenizer_of: str | None = None, context: int = 2048) -> str:
    """Unless it has another model's tokenizer, every token is a word, and so makes a chunk for the client."""
    tokenizer = (
        transformers.AutoTokenizer.from_pretrained(tokenizer_of) if tokenizer_of else _word_tokenizer()
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=context, **sizes)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _word_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }} {% endfor %}"
    return tokenizer


if __name__ == "__main__":
    save_idle_model(Path(sys.argv[1]))
