"""vLLM has rules of its own for many architectures, and its front end must take each that the stages do."""

import pytest

from support.architectures import ARCHITECTURES, save_architecture
from support.front_end import front_end_of


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gpt2")) for name in ARCHITECTURES]
)
def test_a_prompt_reaches_the_replica(tmp_path, name):
    with front_end_of(save_architecture(tmp_path, name, with_tokenizer=True)) as front_end:
        answer = front_end.post("/v1/completions", {"prompt": [30, 31, 32], "max_tokens": 2}, "Hi")
    assert answer.status == 200 and [work.prompt.tolist() for work in answer.works] == [[30, 31, 32]]
