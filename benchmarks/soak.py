"""Mixed traffic while processes are killed and frozen. Every answer must equal that of an undisturbed run."""

import argparse
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import psutil

from benchmarks.tools.load import Answer, Target, at_once, random_prompt
from benchmarks.tools.server import MODEL, podline_serve
from podline.cluster.state.records import TAKEN_OUT

CLIENTS = 16
KINDS: list[dict[str, Any]] = [
    {"logprobs": 1},
    {"temperature": 1, "seed": 1, "frequency_penalty": 0.5, "top_p": 0.9},
    {
        "temperature": 1,
        "seed": 2,
        "structured_outputs": {"regex": "([a-z]{3}-[0-9]{3},){7}"},
        "ignore_eos": False,
    },
    {"temperature": 1, "seed": 3, "n": 2, "min_tokens": 20, "ignore_eos": False},
]
Replica = dict[str, Any]
FAULTS: dict[str, tuple[Callable[[Replica], int], signal.Signals]] = {
    "kill a first stage": (lambda replica: replica["stages"][0]["hosts"][0]["pid"], signal.SIGKILL),
    "kill a last stage": (lambda replica: replica["stages"][-1]["hosts"][0]["pid"], signal.SIGKILL),
    "kill an engine": (lambda replica: replica["pid"], signal.SIGKILL),
    "freeze a stage": (lambda replica: replica["stages"][-1]["hosts"][0]["pid"], signal.SIGSTOP),
}


class Soak:
    def __init__(self, target: Target, server: psutil.Process, seed: int) -> None:
        self.target, self.server, self.dice = target, server, random.Random(seed)
        self.requests = [
            (random_prompt(40 + 4 * i, self.dice), KINDS[i % len(KINDS)]) for i in range(CLIENTS)
        ]
        self.replicas = len(target.replicas())
        self.expected = at_once(lambda index: self.ask(index).tokens, range(CLIENTS))
        self.answers: list[Answer] = []
        self.problems: list[str] = []
        self.probed: dict[str, tuple[int, float]] = {}  # by replica: its probes, and their largest gap
        self.stop = threading.Event()

    def ask(self, index: int) -> Answer:
        prompt, options = self.requests[index]
        # A salt of its own, so that the prompt is computed, and travels, every time.
        return self.target.generate(prompt, 48, cache_salt=str(time.monotonic_ns()), **options)

    def keep_asking(self, index: int) -> None:
        while not self.stop.is_set():
            self.answers.append(answer := self.ask(index))
            if answer.error or answer.tokens != self.expected[index]:
                self.problems.append(f"request {index}: {answer.error or 'the text differs'}")

    def check_probes(self) -> None:
        """No chip is bad here. The failures also name a replica that never got ready."""
        cluster = self.target.get("/cluster").json()
        self.probed |= {r["id"]: (r["probes"], r["largest_probe_gap"]) for r in cluster["replicas"]}
        for failure in cluster["failures"]:
            if TAKEN_OUT in failure["cause"]:
                raise SystemExit(
                    f"The healthy replica {failure['replica']} was taken out: {failure['cause']}"
                )

    def wait_until_whole(self) -> None:
        deadline = time.monotonic() + 600
        while [replica["state"] for replica in self.target.replicas()].count("ready") < self.replicas:
            self.check_probes()
            if time.monotonic() > deadline:
                raise SystemExit(f"A replica did not come back: {self.target.replicas()}")
            time.sleep(0.5)

    def strike(self, fault: str, role: str) -> float | None:
        """The median pause of the streams that had to move, if any did."""
        find_pid, number = FAULTS[fault]
        ready = [r for r in self.target.replicas() if r["role"] == role and r["state"] == "ready"]
        victim = psutil.Process(find_pid(max(ready, key=lambda replica: replica["running"])))
        migrated, struck = self.target.metric("podline:requests_migrated_total"), time.perf_counter()
        self.check_probes()
        victim.send_signal(number)
        while (
            all(r["state"] == "ready" for r in self.target.replicas()) and time.perf_counter() < struck + 60
        ):
            time.sleep(0.1)
        self.wait_until_whole()
        back = time.perf_counter() - struck
        time.sleep(5)
        moved = int(self.target.metric("podline:requests_migrated_total") - migrated)
        crossed = [a for a in self.answers if a.arrivals and a.sent < struck < a.arrivals[-1]]
        longest = sorted((max([*a.gaps, a.arrivals[0] - struck]) for a in crossed), reverse=True)
        # Which streams moved isn't visible to a client. They are taken to be those that paused longest.
        pause = median(longest[:moved]) if moved and longest else None
        if victim.is_running():
            self.problems.append(f"process {victim.pid} outlived its replica")
        print(
            f"{fault} ({role}): {moved} moved, pause {pause or 0:.1f} s, ready again in {back:.0f} s",
            flush=True,
        )
        return pause

    def footprint(self) -> tuple[int, float]:
        """Ray's idle workers come and go, and are left out."""
        processes = [p for p in self.server.children(recursive=True) if "IDLE" not in " ".join(p.cmdline())]
        return len(processes), sum(process.memory_full_info().pss for process in processes) / 2**30

    def check_for_leaks(self) -> None:
        time.sleep(2)
        held = {name: self.target.metric(name) for name in ("podline:slots_used", "podline:kv_leases_open")}
        held["pages"] = sum(replica["kv_usage"] for replica in self.target.replicas())
        self.problems += [f"{name} is {value} at the end" for name, value in held.items() if value]

    def run(self, seconds: float, between_faults: float) -> None:
        roles = sorted({replica["role"] for replica in self.target.replicas()})
        faults = [(fault, role) for fault in FAULTS for role in roles]
        pauses, footprints, start = [], [], time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self.keep_asking, index) for index in range(CLIENTS)]
            try:
                time.sleep(10)
                upcoming: list[tuple[str, str]] = []
                while time.monotonic() < start + seconds:
                    footprints.append(self.footprint())
                    upcoming = upcoming or self.dice.sample(faults, len(faults))
                    due = time.monotonic() + self.dice.uniform(1, 1.5) * between_faults
                    pauses.append(self.strike(*upcoming.pop()))
                    time.sleep(max(min(due, start + seconds) - time.monotonic(), 0))
                footprints.append(self.footprint())
            finally:
                self.stop.set()
        for client in clients:
            client.result()
        self.check_for_leaks()
        self.check_probes()
        probes, gaps = zip(*self.probed.values(), strict=True)
        if not all(probes):
            self.problems.append("a replica ran no probe")
        print(f"{sum(probes)} probes took no replica out, and their largest gap was {max(gaps):.2g}")
        counts, memory = zip(*footprints, strict=True)
        if counts[-1] > counts[0]:
            self.problems.append(f"the number of processes went from {counts[0]} to {counts[-1]}")
        if memory[-1] > 1.1 * memory[0]:
            self.problems.append("memory grew by more than a tenth")
        print(f"{len(self.answers)} requests and {len(pauses)} faults in {time.monotonic() - start:.0f} s")
        print(f"median pause {median([pause for pause in pauses if pause] or [0]):.1f} s")
        print(f"processes {counts}; GiB before each fault and at the end: {[round(m, 2) for m in memory]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--between-faults", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--disaggregated", action="store_true", help="one prefill and one decode replica")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    pools = (
        ["--prefill", "pp=2", "--decode", "pp=2"]
        if arguments.disaggregated
        else ["--replicas", "2", "-pp", "2"]
    )
    limits = "--dtype", "float32", "--max-num-batched-tokens", "96", "--max-num-seqs", "24"
    with podline_serve(arguments.model, *pools, *limits) as server:
        soak = Soak(Target(server.url), psutil.Process(server.process.pid), arguments.seed)
        soak.run(60 * arguments.minutes, arguments.between_faults)
    if soak.problems:
        raise SystemExit("\n".join(soak.problems))
    print("No request failed or differed, and nothing leaked.")


if __name__ == "__main__":
    main()
