"""Which of an embedded Ray's workers are forks, and what they are given."""

import json
import os
import subprocess
import sys

from podline.cluster.cli.fork_server import start_fork_servers
from podline.cluster.cli.reaper import reaped_folder
from podline.workers.host.environment import FORK_VARIABLE

WORKER = """
import json, os, pathlib, sys
facts = ["ray.serve" in sys.modules, os.environ["WORD"], sys.argv[2:]]
pathlib.Path(sys.argv[1]).write_text(json.dumps(facts))
"""


def test_a_worker_is_a_fork_only_if_ray_was_imported_with_its_settings(tmp_path, monkeypatch):
    (script := tmp_path / "worker.py").write_text(WORKER)
    monkeypatch.setenv("PODLINE_FORK_SERVERS", "")

    def is_fork(server, **variables):
        word, told = os.urandom(4).hex(), tmp_path / "told"
        context = json.dumps({"env_vars": {FORK_VARIABLE: server, "WORD": word} | variables})
        rays = f"--serialized-runtime-env-context={context}", "--language=PYTHON"
        subprocess.run(
            [sys.executable, launcher, "-s", script, told, "--a=b", *rays], check=True, timeout=120
        )
        has_serve, *given = json.loads(told.read_text())
        assert given == [word, ["--a=b"]]
        return has_serve

    with reaped_folder() as folder:
        launcher = start_fork_servers(folder)
        assert is_fork("serve")
        assert not is_fork("serve", RAY_SERVE_ENABLE_HA_PROXY="another")
        assert not is_fork("none")
        assert is_fork("serve")
    assert not is_fork("serve")  # Its server has ended.
