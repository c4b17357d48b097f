"""Changes a server seven times under steady load, and checks that no client can tell."""

import argparse
import contextlib
import itertools
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

from benchmarks.tools.load import Answer, Target
from benchmarks.tools.server import MODEL, PODLINE, run_server
from podline.workers.host.address import free_port
from podline.workers.host.environment import HAPROXY_ENVIRONMENT

Settings = dict[str, Any]
_SERVE = str(Path(sys.executable).with_name("serve"))
_SECONDS = 900


class Step(NamedTuple):
    name: str
    settings: Settings  # that are applied, or that an undo leads to
    fault: str = ""  # words of the cause, if it must not take
    is_undo: bool = False


def steps_from(first: Settings, other_model: str) -> list[Step]:
    flag = first | {"max-num-seqs": 6}
    stages = flag | {"pipeline-parallel-size": 2}
    pools = flag | {"prefill": "replicas=1", "decode": "replicas=1", "prefill-threshold": 8}
    other = pools | {"model": other_model}
    too_large = flag | {"num-gpu-blocks-override": None, "kv-cache-memory-bytes": 4096}
    return [
        Step("a harmless flag", flag),
        Step("pp 1 to 2", stages),
        Step("prefill and decode pools", pools),
        Step("another model", other),
        Step("a typo", other | {"enable-auto-tool-choice": True, "tool-call-parser": "hermez"}, "hermez"),
        Step("a model that can't load", too_large, "is too little"),
        Step("an undo", pools, is_undo=True),
    ]


def by_apply(url: str, file: Path, step: Step) -> str:
    """Gives the cause if it did not take."""
    file.write_text(yaml.safe_dump(step.settings))
    words = ("undo",) if step.is_undo else ("apply", str(file))
    ended = subprocess.run([*PODLINE, *words, "--url", url], capture_output=True, text=True, timeout=_SECONDS)
    return ended.stderr or "It said nothing." if ended.returncode else ""


def serve_config(settings: Settings, port: int) -> Settings:
    application = {
        "name": "podline",
        "import_path": "podline.cluster.application:build_app",
        "args": settings,
    }
    return {
        "proxy_location": "HeadOnly",
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": [application],
    }


def by_serve_deploy(dashboard: str, port: int, file: Path, step: Step) -> str:
    config = serve_config(step.settings, port) | {
        "controller_options": {"runtime_env": {"env_vars": HAPROXY_ENVIRONMENT}}
    }
    file.write_text(yaml.safe_dump(config))
    subprocess.run(
        [_SERVE, "deploy", str(file), "-a", dashboard], check=True, capture_output=True, timeout=_SECONDS
    )
    return await_verdict(ServeSubmissionClient(dashboard).get_serve_details)


def await_verdict(details: Callable[[], Settings]) -> str:
    """Waits until Serve has replaced the application's processes, and gives the cause of a failure."""
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline:
        time.sleep(1)
        application = details()["applications"]["podline"]
        parts = application["deployments"].values()
        if application["status"] != "DEPLOYING" and all(each["status"] != "UPDATING" for each in parts):
            failed = [each["message"] for each in parts if each["status"] == "DEPLOY_FAILED"]
            return "" if application["status"] == "RUNNING" else " ".join([application["message"], *failed])
    raise TimeoutError("Serve is still deploying.")


class Load:
    """Each client asks for the same seeded answer again and again. Another watches /health."""

    def __init__(self, url: str, clients: int, tokens: int) -> None:
        self.target, self._clients, self._tokens = Target(url), clients, tokens
        self.answers: list[tuple[int, Answer]] = []
        self.statuses: list[int] = []

    def ask(self, client: int) -> Answer:
        prompt = list(range(5 + client, 25 + 3 * client))
        return self.target.generate(prompt, self._tokens, temperature=1, seed=client)

    def texts(self) -> list[list[int]]:
        """Two at a time, since more would take the clients' slots."""
        with ThreadPoolExecutor(2) as pool:
            return [each.tokens[0] for each in pool.map(self.ask, range(self._clients))]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        calm = threading.Event()

        def keep_asking(client: int) -> None:
            while not calm.is_set():
                self.answers.append((client, self.ask(client)))

        def watch() -> None:
            while not calm.wait(0.1):
                self.statuses.append(self.target.get("/health").status_code)

        with ThreadPoolExecutor(self._clients + 1) as pool:
            loops = [pool.submit(watch), *(pool.submit(keep_asking, n) for n in range(self._clients))]
            try:
                yield
            finally:
                calm.set()
        for loop in loops:
            loop.result()

    def longest_pause(self, start: float, end: float) -> float:
        """Before a first token or between two."""
        pairs = (pair for _, each in self.answers for pair in itertools.pairwise([each.sent, *each.arrivals]))
        return max(
            (later - earlier for earlier, later in pairs if start < later and earlier < end), default=0
        )


class Outcome(NamedTuple):
    faults: list[str]
    spans: dict[str, tuple[float, float]]  # when each step began, and when its old replicas had gone


def roll(load: Load, steps: list[Step], change: Callable[[Step], str]) -> Outcome:
    faults, spans, texts = [], {}, {steps[0].settings["model"]: load.texts()}
    marks: list[tuple[float, set[str]]] = [(0, set(texts))]  # from when on a new request may get which models
    with load.running():
        for step in steps:
            start, model = time.perf_counter(), step.settings["model"]
            marks.append((start, marks[-1][1] if step.fault else marks[-1][1] | {model}))
            cause = change(step)
            if bool(cause) != bool(step.fault) or step.fault not in cause:
                faults.append(f"{step.name}: {cause or 'It took.'}")
            if not step.fault:
                marks.append((time.perf_counter(), {model}))
                texts[model] = texts.get(model) or load.texts()
            _await_rest(load.target)
            spans[step.name] = start, time.perf_counter()
    if len(texts) != len({str(each) for each in texts.values()}):
        faults.append("Another model gives the same text.")
    for client, answer in load.answers:
        first = max(index for index, (since, _) in enumerate(marks) if since < answer.sent)
        ended = answer.arrivals[-1] if answer.arrivals else answer.sent
        allowed = {model for since, models in marks[first:] if since < ended for model in models}
        if answer.error or answer.tokens.get(0) not in [texts[model][client] for model in allowed]:
            faults.append(f"A request failed, or has another text: {answer.error}")
    faults += (f"/health gave {status}" for status in set(load.statuses) - {200})
    return Outcome(faults, spans)


def _await_rest(target: Target) -> None:
    deadline = time.monotonic() + _SECONDS
    while True:
        cluster = target.get("/cluster").json()
        living = [each for each in cluster["replicas"] if each["state"] != "failed"]
        if len(living) == len(cluster["pools"]) and len(cluster["ingresses"]) == 1:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"Old processes are left: {cluster}")
        time.sleep(0.25)


def _pause_on_busy_cores(load: Load, seconds: float = 20) -> float:
    """With no roll-out, and as many other processes as start during one."""
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(4)]
    try:
        with load.running():
            start = time.perf_counter()
            time.sleep(seconds)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    return load.longest_pause(start, start + seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("other", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dashboard", metavar="URL", help="Of a Ray on this machine, to use `serve deploy`.")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=200)
    arguments = parser.parse_args()
    os.environ["PODLINE_ADMIN_KEY"] = secrets.token_hex(16)
    first = {"model": arguments.model, "served-model-name": "chat", "dtype": "float32", "drain-timeout": 1}
    first |= {
        "max-model-len": 512,
        "max-num-seqs": 8,
        "max-num-batched-tokens": 32,
        "num-gpu-blocks-override": 200,
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        (file := Path(folder, "config.yaml")).write_text(yaml.safe_dump(first))
        if arguments.dashboard:
            url = f"http://127.0.0.1:{(port := free_port())}"
            running.callback(
                subprocess.run, [_SERVE, "shutdown", "-y", "-a", arguments.dashboard], timeout=_SECONDS
            )
            if cause := by_serve_deploy(arguments.dashboard, port, file, Step("the start", first)):
                raise SystemExit(cause)
        else:
            url = running.enter_context(run_server([*PODLINE, "serve", "--config", str(file)])).url

        def change(step: Step) -> str:
            return (
                by_serve_deploy(arguments.dashboard, port, file, step)
                if arguments.dashboard
                else by_apply(url, file, step)
            )

        control = _pause_on_busy_cores(Load(url, arguments.clients, arguments.tokens))
        load = Load(url, arguments.clients, arguments.tokens)
        faults, spans = roll(load, steps_from(first, arguments.other), change)
        moved = load.target.metric("podline:requests_migrated_total")
    print(f"{'':28}{'seconds':>9}{'longest pause':>15}\n{'no change, on busy cores':28}{'':9}{control:15.2f}")
    for name, (start, end) in spans.items():
        print(f"{name:28}{end - start:9.0f}{load.longest_pause(start, end):15.2f}")
    print(f"{len(load.answers)} streams, {moved:.0f} moves, {len(load.statuses)} looks at /health")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
