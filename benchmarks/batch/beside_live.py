"""What /v1/batches costs live requests, and how its rate on an idle server compares with `run-batch`'s."""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import openai

from benchmarks.tools.load import Answer, Target, percentile, random_prompt
from benchmarks.tools.server import MODEL, PODLINE, podline_serve

FLAGS = "--max-num-seqs", "32"
PROMPT, TOKENS, LIVE_TOKENS = 64, 32, 8
_GAPS = {"steady": (0.2, 0.6), "sparse": (2.5, 3.0)}  # seconds between one live answer and the next request
_SECONDS = 1800


def batch_file(lines: int) -> bytes:
    dice, options = random.Random(), {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    bodies = ({"prompt": random_prompt(PROMPT, dice)} | options for _ in range(lines))
    requests = (
        {"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)
    )
    return "\n".join(map(json.dumps, requests)).encode()


def rate_of(count_rows: Callable[[], int], lines: int) -> float:
    """From the first row to the last, so that no start of a server counts."""
    first, deadline = None, time.monotonic() + _SECONDS
    while (rows := count_rows()) < lines:
        first = first or (rows and (rows, time.monotonic()))
        if time.monotonic() > deadline:
            raise SystemExit("The batch did not end.")
        time.sleep(0.2)
    assert first, "the batch is too small"
    return (lines - first[0]) / (time.monotonic() - first[1])


def rate_of_run_batch(model: str, lines: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "in")).write_bytes(batch_file(lines))
        (target := Path(folder, "out")).touch()
        command = *PODLINE, "run-batch", model, "-i", str(source), "-o", str(target), *FLAGS
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            return rate_of(lambda: target.read_bytes().count(b"\n"), lines)


class Batch:
    def __init__(self, client: openai.OpenAI, lines: int) -> None:
        file = client.files.create(file=batch_file(lines), purpose="batch")
        made = client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        self._client, self._id = client, made.id

    def rows(self) -> int:
        counts = self._client.batches.retrieve(self._id).request_counts
        return counts.completed if counts else 0

    def cancel(self) -> None:
        self._client.batches.cancel(self._id)


def live_answers(target: Target, gaps: tuple[float, float], count: int) -> list[Answer]:
    answers = []
    for _ in range(count):
        time.sleep(random.uniform(*gaps))
        answers.append(target.generate(random_prompt(PROMPT, random.Random()), LIVE_TOKENS))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--lines", type=int, default=320, help="For each rate.")
    parser.add_argument("--requests", type=int, default=100, help="Live ones. A fifth as many are sparse.")
    arguments = parser.parse_args()
    counts = {"steady": arguments.requests, "sparse": arguments.requests // 5}
    theirs = rate_of_run_batch(arguments.model, arguments.lines)
    with podline_serve(arguments.model, *FLAGS) as server:
        client, target = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused"), Target(server.url)
        ours = rate_of(Batch(client, arguments.lines).rows, arguments.lines)
        print(f"Rows a second: {ours:.2f}, which is {ours / theirs:.1%} of run-batch's {theirs:.2f}")
        alone = {name: live_answers(target, gaps, counts[name]) for name, gaps in _GAPS.items()}
        batch = Batch(client, 20 * arguments.lines)
        time.sleep(10)
        print(f"{'live requests':14}{'median':>16}{'p95':>16}{'between tokens':>16}{'batch':>8}")
        for name, gaps in _GAPS.items():
            tokens, start = target.metric("vllm:generation_tokens_total"), time.monotonic()
            beside = live_answers(target, gaps, counts[name])
            made = target.metric("vllm:generation_tokens_total") - tokens - LIVE_TOKENS * len(beside)
            waits = [[each.first_token_seconds for each in run] for run in (alone[name], beside)]
            pauses = [[gap for each in run for gap in each.gaps] for run in (alone[name], beside)]
            pairs = (
                [percentile(run, q) for run in runs]
                for runs, q in ((waits, 0.5), (waits, 0.95), (pauses, 0.5))
            )
            cells = "".join(f"{f'{1000 * old:.0f} ms {new / old - 1:+.0%}':>16}" for old, new in pairs)
            print(f"{name:14}{cells}{made / TOKENS / (time.monotonic() - start) / ours:8.0%}")
        batch.cancel()


if __name__ == "__main__":
    main()
