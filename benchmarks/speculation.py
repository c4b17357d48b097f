"""One stream's speed with a drafter, beside a server without one."""

import argparse
import contextlib
import json
from statistics import median

from transformers import AutoTokenizer

from benchmarks.tools.fit_eagle import chat_prompt
from benchmarks.tools.load import Target
from benchmarks.tools.server import MODEL, podline_serve
from benchmarks.tools.topics import HELD_OUT_QUESTIONS

_PASSAGES = (
    "The harbour froze early that year, and the ferry stayed at its mooring until March. People crossed on "
    "foot, following a line of spruce branches that the pilot had set into the ice. In the evenings the "
    "lamps of the village could be seen from the far shore, and the mail came over on a sledge.",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= right[0]:\n"
    "            result.append(left.pop(0))\n        else:\n            result.append(right.pop(0))\n"
    "    return result + left + right\n",
)
TOKENS = 56


def tokens_per_second(target: Target, prompt: list[int]) -> float:
    """From the first token to the last."""
    answer = target.generate(prompt, TOKENS)
    return (answer.count - 1) / sum(answer.gaps)


def compare(name: str, drafting: Target, plain: Target, prompts: list[list[int]]) -> None:
    def counts() -> list[float]:
        return [
            drafting.metric("vllm:generation_tokens_total"),
            drafting.metric("vllm:spec_decode_num_accepted_tokens_total"),
        ]

    before = counts()
    pairs = [(tokens_per_second(drafting, prompt), tokens_per_second(plain, prompt)) for prompt in prompts]
    made, accepted = (end - start for start, end in zip(before, counts(), strict=True))
    ours, theirs = map(median, zip(*pairs, strict=True))
    print(
        f"{name:24}{ours:6.1f} against {theirs:5.1f} tokens/s, ratio {median(a / b for a, b in pairs):.2f}, "
        f"{made / (made - accepted):.2f} tokens a step",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--eagle", metavar="FOLDER", help="a draft model, such as benchmarks.tools.fit_eagle makes"
    )
    parser.add_argument("--dflash", metavar="FOLDER", help="the same, from benchmarks.tools.fit_dflash")
    parser.add_argument("--drafts", type=int, default=3)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    copying = [
        tokenizer.encode(f"Original:\n{text}\n\nExact copy:\n{text[:16]}".rstrip()) for text in _PASSAGES
    ]
    tasks = {
        "copying": 3 * copying,
        "questions": [chat_prompt(tokenizer, q) for q in HELD_OUT_QUESTIONS[::3] + HELD_OUT_QUESTIONS[1::6]],
    }
    models = {"eagle3": arguments.eagle, "dflash": arguments.dflash}
    drafters: dict[str, dict[str, str]] = {"ngram": {}}
    drafters |= {method: {"model": folder} for method, folder in models.items() if folder}
    with contextlib.ExitStack() as servers:
        plain = Target(servers.enter_context(podline_serve(arguments.model)).url)
        for method, more in drafters.items():
            config = json.dumps({"method": method, "num_speculative_tokens": arguments.drafts, **more})
            with podline_serve(arguments.model, "--speculative-config", config) as server:
                for task, prompts in tasks.items():
                    compare(f"{method}, {task}", Target(server.url), plain, prompts)


if __name__ == "__main__":
    main()
