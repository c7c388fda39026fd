"""A jail's view of a workspace without the jail: a real overlay, or a copy, that tests edit directly."""

import ctypes
import os
import stat
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from host import HAS_OVERLAY

from jailer._workspace.entries import write_tree
from jailer._workspace.workspace import Workspace

both_modes = pytest.mark.parametrize("mode", ["overlay", "copy"])

_HOLDER = """
mount -t tmpfs tmpfs "$1" && cd "$1" && mkdir upper work view && echo ready && read -r _ &&
{ [ "$3" = copy ] ||
  mount -t overlay overlay -o "userxattr,lowerdir=$2,upperdir=upper,workdir=work" view; } &&
echo mounted && read -r _
"""


class Rig:
    """`view` is the folder that the jail would see. A process in a namespace of its own holds the mounts."""

    def __init__(self, host, mode, hide=(), snapshot=None):
        self.overlay = mode == "overlay"
        if self.overlay and not HAS_OVERLAY:
            pytest.skip("an overlay on tmpfs needs Linux 6.6")
        scratch = host.parent / "mounts"
        scratch.mkdir(exist_ok=True)
        with ExitStack() as stack:
            self.workspace = Workspace(str(host), hide)
            stack.callback(self.workspace.released)
            self.workspace.note_repositories()
            command = ["unshare", "-Urm", "sh", "-c", _HOLDER, "sh", scratch, host, mode]
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            )
            stack.callback(holder.kill)
            if holder.stdout.readline() != b"ready\n":
                pytest.skip("this host allows no user namespace with a tmpfs in it")
            top = Path(f"/proc/{holder.pid}/root{scratch}")
            self.view = top / "view"
            self._enter = ["nsenter", f"-t{holder.pid}", "-U", "-m", "--preserve-credentials"]
            self._enter += ["env", "-C", scratch / "view"]
            for path, _ in self.workspace.hidden() if self.overlay else ():
                (top / "upper" / path).parent.mkdir(parents=True, exist_ok=True)
                os.mknod(top / "upper" / path, stat.S_IFCHR)
            holder.stdin.write(b"\n")
            assert holder.stdout.readline() == b"mounted\n"
            self.fd = os.open(top / "upper" if self.overlay else self.view, os.O_RDONLY)
            stack.callback(os.close, self.fd)
            if self.overlay:
                self.workspace.mounted()
            else:
                write_tree(self.workspace.copy(), str(self.view))
                self.workspace.copied(self.fd)
            if snapshot is not None:
                self.replay(snapshot.resume(self.workspace))
            self.close = stack.pop_all().close

    def replay(self, entries):
        """Strictly: every entry must fit the tree as it is at that point."""
        for entry in entries:
            path = self.view / entry.path
            assert not any(parent.is_symlink() for parent in path.parents if self.view in parent.parents)
            is_folder = path.is_dir() and not path.is_symlink()
            if entry.kind == "removed":
                (path.rmdir if is_folder else path.unlink)()
            elif entry.kind == "hardlink":
                os.link(self.view / entry.target, path)
            elif entry.kind == "link":
                path.symlink_to(entry.target)
            else:
                if entry.kind == "file":
                    with path.open("xb") as file:
                        file.writelines(entry.chunks())
                elif not is_folder:
                    path.mkdir()
                path.chmod(entry.mode)

    def sh(self, script):
        subprocess.run([*self._enter, "sh", "-ec", script], check=True)

    def changes(self):
        return self.workspace.changes(self.fd)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def sh(folder, script):
    return subprocess.run(
        ["sh", "-ec", script], cwd=folder, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def changes_of(host, mode, script, hide=()):
    with Rig(host, mode, hide) as jail:
        jail.sh(script)
        return jail.changes()


def lists(changes):
    return changes.added, changes.modified, changes.deleted


def picture(folder, prefix=""):
    """path -> (kind, mode, content), read with nothing of jailer's."""
    found = {}
    for item in Path(folder).iterdir():
        status, path = item.lstat(), prefix + item.name
        if stat.S_ISLNK(status.st_mode):
            found[path] = ("link", 0, os.readlink(item))
        elif stat.S_ISDIR(status.st_mode):
            found[path] = ("folder", stat.S_IMODE(status.st_mode), None)
            found.update(picture(item, path + "/"))
        elif stat.S_ISREG(status.st_mode):
            found[path] = ("file", stat.S_IMODE(status.st_mode), item.read_bytes())
    return found


def as_git_sees(tree):
    return {path: (kind, mode & 0o100, data) for path, (kind, mode, data) in tree.items() if kind != "folder"}


def git_apply(folder, diff):
    if diff:
        subprocess.run(["git", "apply", "--whitespace=nowarn"], cwd=folder, input=diff.encode(), check=True)


@contextmanager
def opened(folder):
    fd = os.open(folder, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@contextmanager
def bound_by_modes():
    """Makes root, in this thread, obey file modes as any other owner must."""
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    sets = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
