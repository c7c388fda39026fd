"""Other sandboxes, each set up to keep its state in a temporary folder and its cgroups beneath ours.

Every peer is called from a worker process of its own, and timed there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .baselines import BUBBLEWRAP, SYSTEM_FOLDERS, bubblewrap_prefix
from .harness import TRUE, Skip, need
from .layers import PROBE, PROBE_PROGRAMS
from .worker import UNIQUE, Worker, start_worker

_NOBODY = 65534
_TAG = os.urandom(4).hex()
_CGROUP = f"bench-peers-{_TAG}"

# Peers keep locks and caches in fixed places, and some leave a process that tidies up after them. In these
# namespaces both vanish with the worker. The shell stays, as PID 1, to reap orphans.
_UNSHARE = ["--mount", "--propagation", "private", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_COVER = """set -e
for place in /run /var/lib /dev/shm; do mount -n -t tmpfs tmpfs $place; done
mkdir -p /run/user/0 /run/lock
"$@" || exit"""


@dataclasses.dataclass(frozen=True)
class Peer:
    job: dict[str, Any]
    version: list[str]  # the command that prints it, if there is one
    also: str = "no limits"  # what a program cannot see from inside
    secluded: bool = True
    python: str = sys.executable
    env: dict[str, str] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def started(self, folder: Path) -> Iterator[Worker]:
        python, env = [self.python], None
        if self.secluded:
            python = [*_seclusion(), *python]
            env = _private_env(folder) | self.env
        if user := self.job.get("user"):
            os.chown(folder, user, user)
        try:
            with start_worker({**self.job, "tag": _TAG, "folder": str(folder)}, python, env) as worker:
                yield worker
        finally:
            _remove_cgroups()

    def find_version(self) -> str:
        if not self.version:
            return "unknown"
        command = [*(_seclusion() if self.secluded else []), *self.version]
        said = subprocess.run(command, capture_output=True, text=True)
        found = re.search(r"\d+\.\d+(?:[.~]\d+)*", said.stdout) if said.returncode == 0 else None
        return found[0] if found else "unknown"


def _private_env(folder: Path) -> dict[str, str]:
    return {"PATH": os.environ["PATH"], **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(folder))}


def _seclusion() -> list[str]:
    if os.geteuid() != 0:
        raise Skip("keeping its state away from the host's folders needs root")
    return [need("unshare"), *_UNSHARE, "sh", "-c", _COVER, "sh"]


def _find(program: str) -> str:
    """The `bin` of the venv that JAILER_BENCH_PEERS names, then PATH."""
    venv = os.environ.get("JAILER_BENCH_PEERS")
    if path := (venv and shutil.which(program, path=f"{venv}/bin")) or shutil.which(program):
        return os.path.abspath(path)
    raise Skip(f"{program} is neither on PATH nor in the venv that JAILER_BENCH_PEERS names")


def make_rootfs(root: Path) -> Path:
    """The host's own programs and their libraries, so that every peer runs the same /bin/true."""
    programs = [*TRUE, *PROBE_PROGRAMS]
    listed = subprocess.run([need("ldd"), *programs], capture_output=True, text=True).stdout
    for path in {*programs, *re.findall(r"(/\S+) \(0x", listed)}:
        copy = root / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    for name in ("proc", "dev", "sys", "tmp", "etc", "run"):
        (root / name).mkdir()
    return root


def _own_cgroups() -> dict[str, str]:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return {names.removeprefix("name="): path for _, names, path in (line.split(":", 2) for line in lines)}


def _remove_cgroups() -> None:
    for names, path in _own_cgroups().items():
        hierarchies = [names] if names else ["unified", ""]
        for hierarchy in hierarchies:
            for folder, _, _ in os.walk(f"/sys/fs/cgroup/{hierarchy}/{path}/{_CGROUP}", topdown=False):
                with contextlib.suppress(OSError):  # another peer is using it, and will remove it
                    os.rmdir(folder)


def _require_relative_cgroups() -> None:
    if _own_cgroups().get("", "/") != "/":
        raise Skip("on cgroup v2, runc puts a relative cgroup beside the caller's own, not beneath it")


def _command(*prefix: str | Path, **more: object) -> dict[str, Any]:
    return {"kind": "command", "prefix": [str(word) for word in prefix], **more}


def _bundles(folder: Path, rootfs: Path, *runtime: str | Path) -> dict[str, Any]:
    """The runtime's own default configuration, on our root folder and with no terminal."""
    bundles = {}
    for command in (TRUE, PROBE):
        bundle = folder / f"bundle-{os.path.basename(command[0])}"
        bundle.mkdir()
        made = subprocess.run([*_seclusion(), runtime[0], "spec"], cwd=bundle, capture_output=True, text=True)
        if made.returncode:
            raise Skip(f"it could not write a configuration: {made.stderr.strip()}")
        config = json.loads((bundle / "config.json").read_text())
        config["process"] |= {"args": command, "terminal": False}
        config["root"] = {"path": str(rootfs), "readonly": True}
        # With no path, runc makes a cgroup with the container's name beneath its own.
        config["linux"].pop("cgroupsPath", None)
        (bundle / "config.json").write_text(json.dumps(config))
        bundles[command[0]] = str(bundle)
    return {**_command(*runtime, "--root", folder / "state", "run"), "kind": "bundle", "bundles": bundles}


def bubblewrap(folder: Path, rootfs: Path) -> Peer:
    prefix = bubblewrap_prefix()
    return Peer(_command(*prefix), [prefix[0], "--version"], secluded=False)


def nsjail(folder: Path, rootfs: Path) -> Peer:
    # Its package on PyPI starts the program from a Python script, which takes many times as long.
    venv = os.environ.get("JAILER_BENCH_PEERS")
    packaged = list(Path(venv).absolute().glob("lib/*/site-packages/nsjail/bin/nsjail")) if venv else []
    program = str(packaged[0]) if packaged else _find("nsjail")
    with open(program, "rb") as file:
        if file.read(2) == b"#!":
            raise Skip("the nsjail that was found is a script, whose own start would be counted")
    job = _command(program, "-Mo", "--quiet", "--chroot", rootfs, "--user", "99999", "--group", "99999", "--")
    return Peer(job, [], "its default rlimits")


def kern(folder: Path, rootfs: Path) -> Peer:
    program = _find("kern")
    options = ["--security-profile", "untrusted", "--allow-uncapped", "--rm", "--quiet"]
    # As a user that owns no cgroup, it cannot make one outside ours.
    job = _command(program, "box", UNIQUE, "--rootfs", rootfs, *options, "--", user=_NOBODY)
    return Peer(job, [program, "--version"], env={"KERN_NO_SCOPE": "1"})


def sandlock(folder: Path, rootfs: Path) -> Peer:
    python = _find("python3")
    version = [python, "-c", "import importlib.metadata as m; print(m.version('sandlock'))"]
    if subprocess.run(version, capture_output=True).returncode:
        raise Skip("it is installed neither for python3 nor in the venv that JAILER_BENCH_PEERS names")
    job = {"kind": "sandlock", "readable": [*SYSTEM_FOLDERS, "/proc"]}
    return Peer(job, version, "Landlock; no limits", python=python)


def runc(folder: Path, rootfs: Path) -> Peer:
    program = _find("runc")
    _require_relative_cgroups()
    return Peer(_bundles(folder, rootfs, program), [program, "--version"], "a cgroup, with no limits")


def crun(folder: Path, rootfs: Path) -> Peer:
    program = _find("crun")
    # It would take even a relative cgroup path from the top of the hierarchy.
    return Peer(_bundles(folder, rootfs, program, "--cgroup-manager=disabled"), [program, "--version"])


def gvisor(folder: Path, rootfs: Path) -> Peer:
    program = _find("runsc")
    job = _bundles(folder, rootfs, program, "--ignore-cgroups", "--network=none", "--platform=ptrace")
    also = "all as its own kernel shows them, which runs in user space on ptrace; no limits"
    return Peer(job, [program, "--version"], also)


def _podman(folder: Path, storage: str) -> list[str]:
    """`storage` is "vfs", "overlay" or "fuse-overlayfs"."""
    program = _find("podman")
    _require_relative_cgroups()
    places = [
        f"--{place}={folder}/{place[:3]}" for place in ("root", "runroot", "tmpdir", "network-config-dir")
    ]
    driver = [f"--storage-driver={'vfs' if storage == 'vfs' else 'overlay'}"]
    if storage == "fuse-overlayfs":
        driver.append(f"--storage-opt=overlay.mount_program={_find(storage)}")
    runtime = ["--cgroup-manager=cgroupfs", "--events-backend=none", f"--runtime={_find('runc')}"]
    return [program, *places, *driver, *runtime]


def podman_pull(folder: Path, layout: Path, storage: str) -> str:
    """Copies the one image of an OCI layout into podman's storage in `folder`, and returns its id."""
    # podman would name the image after its path, which may hold what a name may not.
    command = [*_seclusion(), *_podman(folder, storage), "pull", "--quiet", f"oci:{layout.name}"]
    done = subprocess.run(
        command, cwd=layout.parent, env=_private_env(folder), capture_output=True, text=True
    )
    if done.returncode:
        raise Skip(f"it could not store the image: {done.stderr.strip()[-400:]}")
    return done.stdout.strip()


def podman_on(folder: Path, *what: str | Path, storage: str = "vfs") -> Peer:
    program, *options = _podman(folder, storage)
    job = _command(
        *(program, *options),
        *("run", "--rm", "--network=none", "--cgroups=no-conmon", f"--cgroup-parent={_CGROUP}"),
        *("--ulimit=host", *what),
    )
    return Peer(job, [program, "--version"], "a cgroup, with its default limit on processes")


def podman(folder: Path, rootfs: Path) -> Peer:
    return podman_on(folder, "--read-only", "--rootfs", shutil.copytree(rootfs, folder / "rootfs"))


def docker(folder: Path, rootfs: Path) -> Peer:
    program, image = _find("docker"), os.environ.get("JAILER_BENCH_DOCKER_IMAGE")
    if not image or not os.environ.get("DOCKER_HOST"):
        raise Skip(
            "its daemon keeps state and cgroups of its own, so it is used only if DOCKER_HOST names one "
            "and JAILER_BENCH_DOCKER_IMAGE names an image that it has"
        )
    job = _command(program, "run", "--rm", "--pull=never", "--network=none", image)
    return Peer(job, [program, "--version"], "a cgroup, with no limits", secluded=False)


PEERS: dict[str, Callable[[Path, Path], Peer]] = {
    BUBBLEWRAP: bubblewrap,
    "nsjail": nsjail,
    "kern": kern,
    "sandlock": sandlock,
    "runc": runc,
    "crun": crun,
    "podman": podman,
    "Docker": docker,
    "gVisor": gvisor,
}
