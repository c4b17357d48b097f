"""Kills one of two replicas under 300 streams, and then Ray Serve's controller. No stream may suffer."""

import argparse
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.load import Target, at_once
from benchmarks.tools.server import Server, podline_serve

STREAMS, TOKENS, PROMPTS = 300, 400, 10
FLAGS = "--replicas=2", "--max-num-seqs=320", "--max-model-len=512", "--dtype=float32"
_SECONDS = 180
_CONTROLLER_SECONDS = 30  # for the new one to have checked every replica several times


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"It did not come true within {_SECONDS} s: {condition.__code__}")
        time.sleep(0.1)


class Streams:
    def __init__(self, server: Server) -> None:
        self.target, self._server = Target(server.url), psutil.Process(server.process.pid)
        self._expected = at_once(self._ask, range(PROMPTS))

    def _ask(self, number: int) -> list[int] | None:
        answer = self.target.generate([3 + number % PROMPTS], TOKENS, temperature=1, seed=number % PROMPTS)
        return None if answer.error else answer.tokens.get(0)

    def _is_right(self, number: int) -> bool:
        tokens = self._ask(number)
        return tokens is not None and len(tokens) == TOKENS and tokens == self._expected[number % PROMPTS]

    def processes(self, name: str) -> set[psutil.Process]:
        family = (each for each in self._server.children(recursive=True) if each.status() != "zombie")
        return {each for each in family if name in " ".join(each.cmdline())}

    def _servers(self) -> set[psutil.Process]:
        return self.processes("ServeReplica") | self.processes("ray::Replica")

    def lose_a_replica(self) -> bool:
        stages = self.processes("StageActor")
        with ThreadPoolExecutor(STREAMS) as pool:
            for stage in stages:  # Or the first streams would have ended before the last had begun.
                stage.suspend()
            streams = [pool.submit(self._is_right, number) for number in range(STREAMS)]
            start = time.perf_counter()
            self.target.replicas()
            print(f"/cluster answered in {time.perf_counter() - start:.2f} s while {STREAMS} streams opened")
            wait_for(lambda: time.perf_counter() > start + 4)
            for stage in stages:
                stage.resume()
            wait_for(lambda: sum(each["running"] for each in self.target.replicas()) == STREAMS)
            stages.pop().send_signal(signal.SIGKILL)
            late = self.target.generate([5], 16)
            print(f"a request sent just after the kill was answered in {late.arrivals[-1] - late.sent:.2f} s")
        right = sum(each.result() for each in streams)
        moved = self.target.metric("podline:requests_migrated_total")
        print(f"{right} of {STREAMS} streams were right, and {moved:.0f} had moved")
        return right == STREAMS and moved > 0 and not late.error

    def lose_the_controller(self) -> bool:
        wait_for(lambda: [each["state"] for each in self.target.replicas()] == ["ready"] * 2)
        before, end = self._servers(), time.monotonic() + _CONTROLLER_SECONDS

        def keep_asking(number: int) -> list[bool]:
            return [self._is_right(number) for _ in iter(lambda: time.monotonic() < end, False)]

        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(keep_asking, number) for number in range(8)]
            [controller] = self.processes("ServeController")
            controller.kill()
        answers = [is_right for client in clients for is_right in client.result()]
        replaced = len(before - self._servers())
        print(f"with the controller killed, {sum(answers)} of {len(answers)} answers were right")
        print(f"{replaced} ingresses or replicas were replaced")
        return all(answers) and not replaced and bool(self.processes("ServeController"))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        podline_serve(save_idle_model(Path(folder)), *FLAGS) as server,
    ):
        streams = Streams(server)
        if not all([streams.lose_a_replica(), streams.lose_the_controller()]):
            raise SystemExit("Harm was done.")


if __name__ == "__main__":
    main()
