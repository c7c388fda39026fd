"""What this host offers, found without jailer's help.

Tests decide from this what to skip and what to expect. If they asked jailer, a fault in its detection
would turn them off. So nothing here may import jailer.
"""

import ctypes
import functools
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

KERNEL = tuple(map(int, re.match(r"(\d+)\.(\d+)", os.uname().release).groups()))
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine)
HAS_IPV6 = os.path.exists("/proc/net/if_inet6")

_LANDLOCK_CREATE_RULESET, _ASK_FOR_VERSION = 444, 1


def _tmpfs_keeps_attributes():
    """An overlay needs that. It came with Linux 6.6, and a distribution may have backported it."""
    if KERNEL >= (6, 6):
        return True
    try:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.setxattr(file.fileno(), "user.test", b"1")
    except OSError:
        return False
    return True


HAS_OVERLAY = _tmpfs_keeps_attributes()


def landlock_abi():
    """The version of Landlock, or 0 where there is none."""
    arguments = map(ctypes.c_long, (_LANDLOCK_CREATE_RULESET, 0, 0, _ASK_FOR_VERSION))
    return max(0, ctypes.CDLL(None).syscall(*arguments))


def has_32_bit_abi():
    """Whether `int 0x80` makes a system call. Where it does not, it kills the process."""
    code = """import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20 (getpid); int 0x80; ret
ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()"""
    return ARCHITECTURE == "amd64" and subprocess.run([sys.executable, "-c", code]).returncode >= 0


def is_under_seccomp():
    return "Seccomp:\t2" in Path("/proc/self/status").read_text()


def has_subordinate_ids():
    """Whether this user is granted a whole range of other ids, and has the programs that map them."""
    names = {str(os.geteuid()), *(user.pw_name for user in pwd.getpwall() if user.pw_uid == os.geteuid())}

    def is_granted(path):
        rows = [line.split(":") for line in path.read_text().split()] if path.exists() else []
        return any(row[0] in names and int(row[-1]) >= 65_535 for row in rows)

    return all(is_granted(Path(f"/etc/sub{kind}id")) and shutil.which(f"new{kind}idmap") for kind in "ug")


def has_cgroup_v1():
    """Whether the memory or pids controller is mounted as v1, whoever may write to it."""
    return bool(_own_cgroups().keys() & {"memory", "pids"})


class Cgroups(NamedTuple):
    """Where this user can have cgroups made."""

    version: int | None
    folders: dict[str, str]  # by controller
    through_systemd: bool = False


def cgroups():
    own = _own_cgroups()
    return _v2_subtree(own) or _v1_folders(own) or _v2_scopes(own) or Cgroups(None, {})


def cgroup_controllers():
    return set(cgroups().folders)


def _own_cgroups():
    """This process's folder for each v1 controller, and for v2 under the empty name."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {name: Path(line.split(":", 2)[2]) for line in lines for name in line.split(":")[1].split(",")}
    own = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, root, point, *_, kind, _, options = line.split(" ")
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            if name in paths and paths[name].is_relative_to(root):
                folder = point / paths[name].relative_to(root)
                if (folder / "cgroup.procs").exists():
                    own.setdefault(name, folder)
    return own


def _may_write(*paths):
    return all(os.access(path, os.W_OK) for path in paths)


def _v2_levels(own):
    """This process's v2 cgroup and those above it, the nearest first."""
    folders = [own[""], *own[""].parents] if "" in own else []
    return [folder for folder in folders if (folder / "cgroup.controllers").exists()]


def _v2_folders(offering, folder):
    offered = {"memory", "pids", "cpu"} & set((offering / "cgroup.controllers").read_text().split())
    # Every v2 cgroup can count CPU time and freeze, with no controller for either.
    return dict.fromkeys([*offered, "cpuacct", "freezer"], str(folder)) if offered else {}


@functools.cache
def _is_delegated(unit, uid):
    manager = "--user" if f"user@{uid}.service" in unit.parent.parts else "--system"
    command = ["systemctl", manager, "show", "--property=Delegate", "--value", "--", unit.name]
    return subprocess.run(command, capture_output=True).stdout == b"yes\n"


def _v2_subtree(own):
    has_systemd = os.path.isdir("/run/systemd/system")
    for folder in _v2_levels(own):
        if has_systemd and (folder.suffix == ".slice" or (folder / "init.scope").exists()):
            break
        if _may_write(folder, folder / "cgroup.procs") and (folders := _v2_folders(folder, folder)):
            if has_systemd and folder.suffix in (".service", ".scope"):
                is_free = _is_delegated(folder, os.geteuid())  # its processes can be moved down
            else:
                is_free = not (folder / "cgroup.type").exists() or not (folder / "cgroup.procs").read_text()
            if is_free:
                return Cgroups(2, folders)
    return None


def _v1_folders(own):
    names = own.keys() & {"memory", "pids", "cpu", "cpuacct", "freezer"}
    folders = {name: str(own[name]) for name in names if _may_write(own[name], own[name] / "tasks")}
    return Cgroups(1, folders) if folders.keys() & {"memory", "pids"} else None


def _v2_scopes(own):
    levels, uid = _v2_levels(own), os.geteuid()
    if not levels or not os.path.exists(
        f"/run/user/{uid}/systemd/private" if uid else "/run/systemd/private"
    ):
        return None
    manager = levels[-1] / (f"user.slice/user-{uid}.slice/user@{uid}.service" if uid else "")
    slices = [
        folder
        for folder in levels
        if folder.suffix == ".slice"
        and folder.is_relative_to(manager)
        and all(name.endswith(".slice") for name in folder.relative_to(manager).parts)
    ]
    usual = manager / ("app.slice" if uid else "system.slice")
    if _may_write(manager) and (folders := _v2_folders(manager, [*slices, usual][0])):
        return Cgroups(2, folders, through_systemd=True)
    return None
