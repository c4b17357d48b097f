"""Talks to a server as a client does."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import requests
from prometheus_client.parser import text_string_to_metric_families

DEFAULTS = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
PATIENCE = 120


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s: {condition.__code__}"
        time.sleep(0.05)
    return result


def together(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def events(response):
    assert response.ok, response.text
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


class Client:
    def __init__(self, url, key=None):
        self.url = url
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=PATIENCE)

    def post(self, path, /, **body):
        stream = bool(body.get("stream"))
        return requests.post(
            self.url + path, json=body, headers=self.headers, stream=stream, timeout=PATIENCE
        )

    def choices(self, prompt, **options):
        response = self.post("/v1/completions", prompt=prompt, **DEFAULTS | options)
        assert response.ok, response.text
        return response.json()["choices"]

    def complete(self, prompt, **options):
        return self.choices(prompt, **options)[0]

    def tokens(self, prompt, **options):
        return self.complete(prompt, **options)["token_ids"]

    def stream(self, prompt, **options):
        return self.post("/v1/completions", prompt=prompt, stream=True, **DEFAULTS | options)

    def abandon(self, prompt, **options):
        """Sends a request, and returns the socket whose closing disconnects it."""
        body = json.dumps({"prompt": prompt, **DEFAULTS | options}).encode()
        headers = self.headers | {
            "Host": "test",
            "Content-Type": "application/json",
            "Content-Length": len(body),
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), PATIENCE)
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode() + body)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no series {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def replicas(self, **wanted):
        return [r for r in self.get("/cluster").json()["replicas"] if wanted.items() <= r.items()]

    def is_idle(self):
        busy = any(r["running"] or r["waiting"] or r["kv_usage"] for r in self.replicas())
        return not (busy or self.metric("podline:slots_used") or self.metric("podline:kv_leases_open"))

    def await_statuses(self):
        """Until each replica has been heard from since the last request."""
        time.sleep(0.6)

    def assert_clean(self):
        """No slot, page or lease is held, and nothing has been compiled since warm-up."""
        self.await_statuses()
        eventually(self.is_idle, 30)
        assert self.metric("podline:compiles_after_warmup_total") == 0


def stage_pid(replica, stage):
    return replica["stages"][stage]["hosts"][0]["pid"]
