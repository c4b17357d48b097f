"""Podline beside llama.cpp in 16, 8 and 4 bits, and beside what this machine could do at best."""

import argparse
import os
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from benchmarks.throughput import WORKLOADS, median_ratio, take_turns
from benchmarks.tools.limits import Limits, Machine
from benchmarks.tools.load import Target
from benchmarks.tools.server import MODEL, Server, podline_serve, run_server
from podline.workers.sources.source import ModelSource

_SECONDS = 600


def gguf_file(llama_cpp: Path, model: str, kind: str) -> Path:
    """It is made once, by llama.cpp's own tools."""
    path = Path("build/gguf", f"{Path(model).name}-{kind}.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished, command = path.with_suffix(".part"), list[str | Path]()
        if kind in ("f16", "bf16"):
            (source := ModelSource.find(model)).checkpoint()
            command += sys.executable, llama_cpp / "convert_hf_to_gguf.py", source.folder()
            command += "--outtype", kind, "--outfile", unfinished
        else:
            command += (
                llama_cpp / "build/bin/llama-quantize",
                gguf_file(llama_cpp, model, "f16"),
                unfinished,
                kind,
            )
        subprocess.run(command, check=True, timeout=_SECONDS, capture_output=True)
        unfinished.rename(path)
    return path


def llama_server(llama_cpp: Path, model: str, kind: str) -> AbstractContextManager[Server]:
    command = [str(llama_cpp / "build/bin/llama-server"), "-m", str(gguf_file(llama_cpp, model, kind))]
    command += f"--host 127.0.0.1 -t {len(os.sched_getaffinity(0))} -np 16 -c 16384 --cache-ram 0".split()
    return run_server(command, sign="listening on")


def race(llama_cpp: Path, model: str, quantization: str, kind: str, rounds: int) -> None:
    machine = Machine(model, quantization)
    with (
        podline_serve(model, "--quantization", quantization) as ours,
        llama_server(llama_cpp, model, kind) as peer,
    ):
        limits = Limits(*map(median, zip(*(machine.measure() for _ in range(3)), strict=True)))
        for name, workload in WORKLOADS.items():
            results = take_turns([Target(ours.url), Target(peer.url)], workload, rounds)
            own, other = (
                median(each.tokens_per_second for each in side) for side in zip(*results, strict=True)
            )
            share = own * machine.least_seconds(limits, *workload) / workload.counted_tokens
            figures = f"{own:.0f} | {other:.0f} | {median_ratio(results):.2f} | {share:.0%}"
            print(f"| {quantization.replace('auto', 'bfloat16')}, {kind} | {name} | {figures} |", flush=True)
    print("Limits, in billions a second:", {key: round(each / 1e9) for key, each in limits._asdict().items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source, with llama-server and llama-quantize built")
    parser.add_argument(
        "--ctranslate2", metavar="FOLDER", help="where it is installed, to time the model alone"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--wide", choices=("f16", "bf16"), default="f16", help="llama.cpp's faster 16-bit file"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Weights | Workload | Tokens/s | llama.cpp's | Ratio | Share of the limit |\n" + "|---" * 6 + "|")
    for quantization, kind in ("auto", arguments.wide), ("int8", "Q8_0"), ("int4", "Q4_0"):
        race(arguments.llama_cpp, arguments.model, quantization, kind, arguments.rounds)
    if arguments.ctranslate2:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        flags = "--model", arguments.model, "--quantization", "int8", "--ctranslate2", arguments.ctranslate2
        subprocess.run([sys.executable, "-m", "benchmarks.step", *flags], check=True, timeout=_SECONDS)


if __name__ == "__main__":
    main()
