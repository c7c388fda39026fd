"""Usage: hostile_host.py KIND COMMAND...

Runs a command on a host that lacks something. All is done in new user and mount namespaces, or by a
seccomp filter on this process, so the real host stays as it is.
"""

import ctypes
import errno
import os
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x1000_0000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, kind, flags):
    check(libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None))


def become_a_user_in_namespaces():
    uid, gid = os.geteuid(), os.getegid()
    check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"1000 {uid} 1"), ("gid_map", f"1000 {gid} 1")):
        Path("/proc/self", name).write_text(text)
    mount("none", "/", "", MS_REC | MS_PRIVATE)


def refuse(*calls, error=errno.EPERM, new_user_namespaces=False):
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for call in calls:
        rules.add_rule(seccomp.ERRNO(error), call)
    if new_user_namespaces:
        has_flag = seccomp.Arg(0, seccomp.MASKED_EQ, CLONE_NEWUSER, CLONE_NEWUSER)
        rules.add_rule(seccomp.ERRNO(errno.EPERM), "clone", has_flag)
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    rules.load()


def hide_libseccomp():
    ctypes.CDLL("libseccomp.so.2")
    path = next(word for word in Path("/proc/self/maps").read_text().split() if "/libseccomp.so" in word)
    mount("/dev/null", path, "", MS_BIND)


KINDS = {
    "no-user-namespaces": lambda: Path("/proc/sys/user/max_user_namespaces").write_text("0"),
    "container-filter": lambda: refuse("unshare", "setns", "mount", new_user_namespaces=True),
    "masked-proc": lambda: mount("/dev/null", "/proc/uptime", "", MS_BIND),
    "no-mounts": lambda: refuse("mount"),
    "no-mount_setattr": lambda: refuse("mount_setattr", error=errno.ENOSYS),
    "no-landlock": lambda: refuse("landlock_create_ruleset"),
    "no-cgroup": lambda: None,
    "no-libseccomp": hide_libseccomp,
}

if __name__ == "__main__":
    become_a_user_in_namespaces()
    mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0)
    KINDS[sys.argv[1]]()
    os.execv(sys.argv[2], sys.argv[2:])
