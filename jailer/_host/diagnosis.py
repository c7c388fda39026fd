"""Why a host refuses a jail, and what its owner can do. Facts are gathered apart from their wording,
so that hosts that are not at hand can be simulated."""

from __future__ import annotations

import errno
import os
import sys
from typing import NamedTuple

from . import kernel, pseudo
from .mounts import MountTable

CGROUP_REMEDY = (
    "Give this user a cgroup: start the program with `systemd-run --user --scope -p Delegate=yes` "
    "(over ssh or in CI, `loginctl enable-linger` first), put `Delegate=yes` in its service's unit, or set "
    "JAILER_CGROUP to an empty cgroup v2 folder that it owns"
)
CPU_REMEDY = (
    "The cpu controller is not delegated to this user: put `Delegate=cpu memory pids` under [Service] in "
    "/etc/systemd/system/user@.service.d/delegate.conf and log in again, or in the unit if this is a service"
)
# Under jailer's own AppArmor profile or a container's, writing a profile would not help.
_OTHER_CAUSE = ("jailer ", "docker-default ", "containers-default", "cri-containerd")


class Facts(NamedTuple):
    """The host's settings that can explain why a jail did not start."""

    max_user_namespaces: str = ""
    unprivileged_userns_clone: str = ""
    apparmor_restricts: str = ""
    filtered: bool = False  # the caller runs under a seccomp filter
    proc_masked: bool = False
    memfd_noexec: str = ""
    apparmor_label: str = ""


def gather() -> Facts:
    def sysctl(name: str) -> str:
        return pseudo.read_or(f"/proc/sys/{name}").strip()

    points = (mount.point for mount in MountTable())
    return Facts(
        sysctl("user/max_user_namespaces"),
        sysctl("kernel/unprivileged_userns_clone"),
        sysctl("kernel/apparmor_restrict_unprivileged_userns"),
        pseudo.field(pseudo.read_or("/proc/self/status"), "Seccomp:") != 0,
        any(point.startswith("/proc/") and "binfmt_misc" not in point for point in points),
        sysctl("vm/memfd_noexec"),
        pseudo.read_or("/proc/self/attr/apparmor/current"),
    )


def platform_problem(platform: str, release: str, machine: str) -> str | None:
    if platform == "darwin":
        return "jailer needs Linux, and this is macOS. Run it in a Linux virtual machine, such as Lima's"
    if platform in ("win32", "cygwin"):
        return "jailer needs Linux, and this is Windows. Run it under WSL 2 (`wsl --install`)"
    if platform != "linux":
        return f"jailer needs Linux, and this is {platform}. Run it in a Linux virtual machine"
    if release.endswith("-Microsoft"):
        return "WSL 1 has no Linux kernel. Convert the distribution with `wsl --set-version NAME 2`"
    if machine not in ("x86_64", "aarch64"):
        return f"jailer runs on x86-64 and arm64, and this machine is {machine}"
    if not kernel.is_recent(release) and (missing := kernel.missing_calls()):
        return (
            f"Linux {release} lacks {', '.join(missing)}, which jailer needs. Upgrade to Linux 5.14 or later"
        )
    return None


def this_platform_problem() -> str | None:
    release, machine = (os.uname().release, os.uname().machine) if sys.platform == "linux" else ("", "")
    return platform_problem(sys.platform, release, machine)


def remedy(layer: str, error: int, facts: Facts) -> str | None:
    """For a step of `layer` that failed with `error`, if the host's settings explain it."""
    refused = error in (errno.EPERM, errno.EACCES)
    if layer == "launcher":
        if refused and facts.memfd_noexec == "2":
            return "This host forbids running programs from memory. Set the sysctl vm.memfd_noexec to 1"
        return None
    if error == errno.ENOSYS and (missing := kernel.missing_calls()):
        return (
            f"The kernel lacks {', '.join(missing)}, or a seccomp filter hides it. Upgrade the one at fault"
        )
    if layer == "userns" and error == errno.ENOSPC:
        state = "switched off" if facts.max_user_namespaces == "0" else "used up"
        return f"User namespaces are {state}. Raise the limit: `sysctl user.max_user_namespaces=15000`"
    if layer == "userns" and refused and facts.unprivileged_userns_clone == "0":
        return "User namespaces are switched off. Allow them: `sysctl kernel.unprivileged_userns_clone=1`"
    if layer == "namespaces" and error == errno.ENOSPC:
        return "The host's limit on namespaces is reached. Raise the sysctls user.max_*_namespaces"
    if layer == "proc" and refused and facts.proc_masked:
        return (
            "Parts of /proc are masked here, so the kernel refuses a fresh one. Start the container with "
            "`--security-opt systempaths=unconfined` (Docker) or `--security-opt unmask=ALL` (podman)"
        )
    if layer not in ("userns", "namespaces", "proc") or not (refused or error == errno.ENOSYS):
        return None
    if refused and facts.apparmor_restricts == "1" and not facts.apparmor_label.startswith(_OTHER_CAUSE):
        from . import apparmor

        return apparmor.remedy()
    if facts.filtered:
        return (
            "A seccomp filter forbids namespaces here, as a container's does. Start the container with "
            "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`"
        )
    return "The kernel forbids namespaces here. A chroot does that, and so can a security module"
