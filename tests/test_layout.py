"""Imports go one way, and each process loads only what it needs."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SOURCE = ("cluster", "workers", "runner", "kernels")
ENGINE = "vllm torch"
IO = "asyncio concurrent datetime os pathlib queue random ray secrets select socket subprocess threading time"


def ours(folder, names):
    return " ".join(f"podline.{folder}.{name}" for name in names.split())


# A folder's files may import none of these. Those of a folder within it are held to both.
FORBIDDEN = {
    "kernels": f"podline.runner podline.workers podline.cluster ray flax socket {ENGINE}",
    "runner": f"podline.workers podline.cluster ray socket os {ENGINE}",
    "workers": "podline.cluster",
    "workers/config": f"{ours('workers', 'driver engine stage')} {ENGINE}",
    "workers/host": f"{ours('workers', 'driver engine stage')} {ENGINE}",
    "workers/sources": f"{ours('workers', 'driver engine stage')} {ENGINE}",
    "workers/protocol": f"{ours('workers', 'driver engine stage')} {ENGINE}",
    "workers/stage": f"{ours('workers', 'driver engine')} {ENGINE}",
    "workers/driver": f"podline.workers.engine {ENGINE}",
    "workers/scheduler": (
        f"{IO} {ENGINE} jax logging {ours('workers', 'driver engine host sources stage protocol.link')}"
    ),
    "cluster": ENGINE,
    "cluster/batch": f"jax ray {ours('cluster', 'cli ingress offline.server replica')}",
    "cluster/config": ours("cluster", "cli control database ingress replica routing state"),
    "cluster/control": ours("cluster", "cli ingress routing"),
    "cluster/database": ours("cluster", "cli control ingress replica routing"),
    **{
        f"cluster/control/{name}.py": f"{IO} {ours('cluster', 'database replica state.registry')}"
        for name in ("keeper", "listings", "scaling", "shortage", "steering", "view")
    },
    "cluster/state": ours("cluster", "cli control database ingress replica routing"),
    "cluster/ingress": f"{ours('cluster', 'cli control database replica')} {ours('workers', 'driver stage')}",
    "cluster/replica": (
        f"{ours('cluster', 'cli control database ingress routing')} podline.workers.engine.frontend"
    ),
    "cluster/routing": (
        f"{IO} {ours('cluster', 'cli ingress replica state.registry')} "
        f"{ours('workers', 'driver engine host stage protocol.link')}"
    ),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    paths = [ROOT / folder] if folder.endswith(".py") else list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for name in imports_of(path):
            banned = [each for each in FORBIDDEN[folder].split() if f"{name}.".startswith(f"{each}.")]
            assert not banned, (path, name)


def with_dependencies(requirements):
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            for needed in map(Requirement, metadata.requires(each.name) or []):
                if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *each.extras)):
                    waiting.append(needed)
    return {canonicalize_name(each.name) for each in found}


def test_a_stage_needs_only_the_light_install():
    """The rules above see only what our own files import."""
    light = with_dependencies(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["stage"]
    )
    assert not [name for name in light if name.startswith(("vllm", "torch", "nvidia", "transformers"))]
    owners = metadata.packages_distributions()
    absent = [
        top for top, names in owners.items() if not {*light, "podline"} & set(map(canonicalize_name, names))
    ]
    absent = set(absent) - {"colorama"}  # Ray brings a copy of its own.
    modules = [f"podline.workers.stage.{path.stem}" for path in (ROOT / "workers/stage").glob("[a-z]*.py")]
    modules += [
        "podline.runner.lora.adapter",
        "podline.cluster.selftest.host",
        "podline.cluster.selftest.probe",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", script, *absent], check=True, timeout=120)


def test_importing_llm_loads_no_framework_and_changes_no_variable():
    script = (
        "import os, sys; before = dict(os.environ); import podline.cluster.offline; "
        "assert os.environ == before and not {'jax', 'ray', 'torch', 'vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def modules_under(*folders):
    """A C++ header and its source file are one module."""
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return {path.with_suffix("") for path in paths if path.suffix in (".py", ".cc", ".h")}


def test_the_tests_folders_mirror_the_source():
    folders = {module.parent.relative_to(ROOT / "tests") for module in modules_under("tests")}
    own = {
        Path("serving"),
        Path("serving/pages"),
        Path("simulation"),
        Path("support"),
        Path("support/clusters"),
        Path("support/heads"),
        Path("support/site"),
        Path("support/cloud"),
    }
    assert {folder for folder in folders if not (ROOT / folder).is_dir()} == own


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
