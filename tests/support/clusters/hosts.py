"""Machines made of Linux namespaces, on a network of their own that has no route out."""

import contextlib
import os
import select
import shutil
import subprocess
from pathlib import Path

import psutil

USER = "ubuntu"
_PACKAGES = {
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "rsync": "rsync",
    "curl": "curl",
    "ip": "iproute2",
    "unshare": "util-linux",
    "nsenter": "util-linux",
}
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_BOOT_SECONDS = 30

# The machine lasts until its input closes, so it can't outlive the test's process.
_BOOT = """
set -e
hostname "$(basename "$PWD")"
ip link set lo up
mount -t tmpfs run /run
mount -t tmpfs shm /dev/shm
mkdir -p /run/sshd /tmp/ray
mount --bind ray /tmp/ray
mount --bind hosts /etc/hosts
mount --bind passwd /etc/passwd
"$(command -v sshd)" -f "$PWD/sshd_config" -E "$PWD/sshd.log"
echo booted
read
"""


def unmet_needs():
    packages = {package for program, package in _PACKAGES.items() if not shutil.which(program, path=_PATH)}
    return ["root"] * (os.geteuid() != 0) + [f"the package {name}" for name in sorted(packages)]


class Host:
    """It has its own network, processes, home and Ray folder, and shares all other files."""

    def __init__(self, folder, ip, key):
        self.ip, self.home, self.ray_folder = ip, folder / "home", folder / "ray"
        self.home.mkdir(parents=True)
        self.ray_folder.mkdir()
        (self.home / ".bashrc").write_text("export TPU_SKIP_MDS_QUERY=1 RAY_USAGE_STATS_REPORT_URL=\n")
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ip} {folder.name}\n")
        (folder / "passwd").write_text(
            f"{USER}:*:0:0::{self.home}:/bin/bash\nsshd:*:65534:65534::/run/sshd:/bin/false\n"
        )
        (folder / "sshd_config").write_text(
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPasswordAuthentication no\n"
        )
        namespaces = ["--net", "--pid", "--mount", "--uts", "--mount-proc", "--fork", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", _BOOT],
            cwd=folder,
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        spoke = select.select([self._process.stdout], [], [], _BOOT_SECONDS)[0]
        assert spoke and self._process.stdout.readline() == b"booted\n", f"{folder.name} did not boot"
        [self.init] = psutil.Process(self._process.pid).children()

    def start(self, *command, cwd="/", **options):
        """Nothing of the test's own environment goes along."""
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount", "--uts"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={cwd}", *map(str, command)],
            env={"PATH": _PATH, "HOME": str(self.home), "TMPDIR": str(self.home), "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            **options,
        )

    def run(self, *command, cwd="/", seconds=60):
        # Not a pipe, which the ssh processes that Ray leaves behind would hold open.
        with (self.home / "output").open("w+") as output:
            code = self.start(*command, cwd=cwd, stdout=output, stderr=output).wait(seconds)
        text = Path(output.name).read_text(errors="replace")
        assert code == 0, f"{command} exited with {code}:\n{text}"
        return text

    def process_names(self):
        names = set()
        for process in self.init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                names.update(Path(title).name for title in process.cmdline()[:1])
        return names

    def close(self):
        """When a PID namespace's first process ends, the kernel ends all the others."""
        if self._process.returncode is None:
            self._process.communicate(timeout=_BOOT_SECONDS)


@contextlib.contextmanager
def network(folder, *names):
    """Hosts that accept the ssh key `folder/key`. The first holds the switch, the others' only link."""
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True, timeout=30)
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(contextlib.closing(Host(folder / name, f"192.0.2.{number}", key)))
            for number, name in enumerate(names, 1)
        ]
        outer, *inner = hosts
        outer.run("ip", "link", "add", "name", "eth0", "type", "bridge")
        for number, host in enumerate(inner):
            cable = f"ip link add name port{number} master eth0 up type veth peer name eth0 netns"
            inside = ["nsenter", f"--target={outer.init.pid}", "--net"]
            subprocess.run(
                [*inside, *cable.split(), str(host.init.pid)], env={"PATH": _PATH}, check=True, timeout=30
            )
        for host in hosts:
            host.run("sh", "-c", f"ip address add {host.ip}/24 dev eth0 && ip link set eth0 up")
        yield hosts
