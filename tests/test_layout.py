"""Imports go one way, and vLLM stays in one folder."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINE = {"vllm", "torch"}
FORBIDDEN = {
    "kernels": {"podline.runner", "podline.workers", "podline.cluster", "ray", "flax", "socket", *ENGINE},
    "runner": {"podline.workers", "podline.cluster", "ray", "socket", "os", *ENGINE},
    "workers": {"podline.cluster", "podline.workers.engine", *ENGINE},
    "workers/engine": {"podline.cluster"},
    "cluster": ENGINE,
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    paths = [
        path
        for path in (ROOT / folder).rglob("*.py")
        if ("engine" in path.parts[-2:]) == ("engine" in folder)
    ]
    assert paths
    for path in paths:
        for name in imports_of(path):
            assert not any(f"{name}.".startswith(f"{banned}.") for banned in FORBIDDEN[folder]), (path, name)


def test_the_generated_grpc_messages_are_those_of_the_proto_file(tmp_path):
    protoc = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-Ipodline/cluster=cluster",
        f"--python_out={tmp_path}",
    ]
    subprocess.run([*protoc, "cluster/generate.proto"], cwd=ROOT, check=True, timeout=60)
    assert (tmp_path / "podline/cluster/generate_pb2.py").read_text() == (
        ROOT / "cluster/generate_pb2.py"
    ).read_text()
