"""Runs a command as an ordinary user. Usage, as root: python tests/as_user.py [OPTION] COMMAND...

The user gets a home folder, and cgroups beneath the caller's own where the host has v1; all are removed
afterwards. In a private mount namespace, this Python and this checkout are made reachable for it.
With --no-cgroup it gets no cgroups. With --subids it has an account and subordinate ids, in that namespace.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from host import cgroups

UID, FIRST_SUBORDINATE = 54321, 543_210_000
CHECKOUT = Path(__file__).resolve().parent.parent
CLONE_NEWNS = 0x20000


def open_the_way(paths):
    """Cover each folder that shuts the user out, and bind back what is needed from it."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "unshare")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    handles = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, handle in handles.items():
        for folder in reversed(path.parents):
            if folder.exists() and not folder.stat().st_mode & 1:
                subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder], check=True)
        if not path.exists():
            path.mkdir(parents=True)
            bind = ["mount", "--no-canonicalize", "--rbind", f"/proc/self/fd/{handle}", path]
            subprocess.run(bind, check=True, pass_fds=[handle])
    os.chdir(os.getcwd())


def grant_subordinate_ids(home):
    """newuidmap reads these files, and wants the user to have a name."""
    added = {
        "passwd": Path("/etc/passwd").read_text() + f"tester:x:{UID}:{UID}::{home}:/bin/sh\n",
        **dict.fromkeys(("subuid", "subgid"), f"tester:{FIRST_SUBORDINATE}:65536\n"),
    }
    for name, text in added.items():
        Path(home, f".{name}").write_text(text)
        subprocess.run(["mount", "--bind", f"{home}/.{name}", f"/etc/{name}"], check=True)


def delegate(folders):
    for folder in folders:
        os.mkdir(folder)
        for path in (folder, f"{folder}/tasks", f"{folder}/cgroup.procs"):
            os.chown(path, UID, UID)


def remove(folders):
    for top in folders:
        for folder, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):  # the command left a process in it
                os.rmdir(folder)


def main():
    option = sys.argv[1] if sys.argv[1] in ("--no-cgroup", "--subids") else None
    with_cgroup, command = option != "--no-cgroup", sys.argv[2 if option else 1 :]
    parent = cgroups()
    on_v1 = with_cgroup and parent.version == 1
    folders = (
        sorted({f"{folder}/as-user-{os.getpid()}" for folder in parent.folders.values()}) if on_v1 else []
    )
    os.umask(0o022)
    open_the_way({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), CHECKOUT})

    def become_user():
        for folder in folders:
            Path(folder, "cgroup.procs").write_text("0")
        os.setgroups([])
        os.setgid(UID)
        os.setuid(UID)

    with tempfile.TemporaryDirectory(prefix="as-user-") as home:
        os.mkdir(f"{home}/tmp")
        for path in (home, f"{home}/tmp"):
            os.chown(path, UID, UID)
        if option == "--subids":
            grant_subordinate_ids(home)
        kept = {
            k: v
            for k, v in os.environ.items()
            if k in ("PATH", "LANG", "TERM", "PYTHONPATH") or k.startswith("JAILER_TEST")
        }
        own = {
            "HOME": home,
            "TMPDIR": f"{home}/tmp",
            "USER": "tester",
            "PYTEST_ADDOPTS": "-p no:cacheprovider",
        }
        try:
            delegate(folders)
            return subprocess.run(command, env=kept | own, preexec_fn=become_user).returncode
        finally:
            remove(folders)


if __name__ == "__main__":
    sys.exit(main())
