"""Stand-ins on loopback for Google Cloud's TPU API and metadata service, after their reference documents.

As a script it is a VM's metadata service, on a given port: the VM is preempted once a given file exists.
"""

import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

ZONE = "projects/project/locations/zone"
_PAGE = 3


@contextlib.contextmanager
def serving(answer, port=0):
    """`answer(request)` gives a status and a body. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            status, body = answer(self)
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_DELETE = handle_any

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def metadata(is_preempted):
    def answer(request):
        values = {"preempted": str(is_preempted()).upper(), "maintenance-event": "NONE"}
        key = request.path.removeprefix("/computeMetadata/v1/instance/")
        if request.headers["Metadata-Flavor"] != "Google":
            return 403, "Missing required header"
        return (200, values[key]) if key in values else (404, "Not found")

    return answer


class TpuApi:
    """With a Compute Engine that has no instances."""

    def __init__(self):
        self.nodes, self.deleted, self.refusals = {}, [], 0

    def add(self, name, labels, state="READY", hosts=(), **fields):
        endpoints = [{"ipAddress": host} for host in hosts or ["127.0.0.1"]]
        node = {"name": f"{ZONE}/nodes/{name}", "state": state, "labels": labels}
        self.nodes[name] = node | {"networkEndpoints": endpoints} | fields

    def __call__(self, request):
        url, done = urlsplit(request.path), {"name": f"{ZONE}/operations/1", "done": True, "response": {}}
        path, query = url.path.removeprefix(f"/v2alpha1/{ZONE}/").split("/"), parse_qs(url.query)
        match request.command, path:
            case "GET", ["nodes"]:
                first, nodes = int(query.get("pageToken", [0])[0]), list(self.nodes.values())
                more = {"nextPageToken": str(first + _PAGE)} if first + _PAGE < len(nodes) else {}
                return 200, {"nodes": nodes[first : first + _PAGE]} | more
            case "POST", ["nodes"]:
                body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
                self.add(query["nodeId"][0], body["labels"], "CREATING")
                return 200, done
            case "DELETE", ["nodes", _] if self.refusals:
                self.refusals -= 1
                return 409, {"error": {"code": 409, "message": "unable to queue the operation"}}
            case "DELETE", ["nodes", name]:
                self.nodes[name]["state"] = "DELETING"
                self.deleted.append(name)
                return 200, done
            case "GET", ["operations", _]:
                return 200, done
            case "GET", [*_, "instances"]:
                return 200, {}
        return 404, {"error": {"code": 404, "message": request.path}}


if __name__ == "__main__":
    with serving(metadata(Path(sys.argv[2]).exists), int(sys.argv[1])):
        threading.Event().wait(3600)
