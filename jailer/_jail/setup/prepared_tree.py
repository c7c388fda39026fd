"""The steps that prepare the part of a root that many jails share, and those that start a jail from it.

A tree is two mount namespaces with no process in them. The first holds the prepared root, all of which is
read-only, and each jail gets a clone of that. The second holds only the host's /proc and cgroup folders,
which the remaining steps need. A jail copies it in place of the host's mounts, however many those are.
"""

from __future__ import annotations

import os
from errno import EEXIST
from typing import NamedTuple

from ..wire import linux, slots
from ..wire.steps import CWD, Step, Steps
from . import filesystem
from .filesystem import Base
from .namespaces import own_user_namespace, private_mounts

_CLONE_ALL = linux.OPEN_TREE_CLONE | linux.AT_RECURSIVE | os.O_CLOEXEC


class Recipe(NamedTuple):
    """All that a tree is made from. Jails with equal recipes can start from the same tree."""

    base: Base
    cgroups: tuple[str, ...]  # the folders that hold the cgroups which a jail is shown
    user: tuple[int, int] | None  # the ids of a caller who can mount only in a user namespace


class Tree(NamedTuple):
    """A tree that the launcher holds, and the steps with which a jail uses it."""

    slot: int  # of its first mount namespace. The second follows, and then a user namespace if it has one
    check: tuple[Step, ...]  # among the host's mounts: that none of its files has been replaced there
    enter: tuple[Step, ...]


def plan_tree(recipe: Recipe, slot: int) -> tuple[Tree, Steps]:
    """The tree, and the plan that builds it and sends its namespaces."""
    # Slots are used again. With a name of its own, one tree can never be taken for another.
    folder = f"/root-{os.urandom(8).hex()}"
    check = Steps().about("check that the prepared tree is current", "tree")
    for path in recipe.base.host_paths:
        try:
            status = os.stat(path)
            check.do("SAME_FILE", path, _signed(status.st_dev), _signed(status.st_ino))
        except FileNotFoundError:
            check.do("SAME_FILE", path, 0, 0)
    if recipe.user:
        check.do("SETNS", slot + 2, linux.CLONE_NEWUSER)
    enter = Steps().about("clone the prepared root", "tree").do("SETNS", slot, linux.CLONE_NEWNS)
    enter.do("OPEN_TREE", CWD, folder, _CLONE_ALL, keep=slots.PREPARED_ROOT)
    enter.do("SETNS", slot + 1, linux.CLONE_NEWNS)
    return Tree(slot, tuple(check), tuple(enter)), _build(recipe, folder)


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def _build(recipe: Recipe, folder: str) -> Steps:
    steps = Steps().about("prepare a tree").do("UMASK", 0o022)
    if recipe.user:
        own_user_namespace(steps, *(f"{number} {number} 1" for number in recipe.user))
    steps += private_mounts()
    steps += recipe.base.sources
    # The tree's own top is a tmpfs that is laid over /proc, so /proc is cloned first.
    top = "/proc"
    steps.do("OPEN_TREE", CWD, "/proc", _CLONE_ALL, keep=slots.SPARE)
    steps.do("MOUNT", "tmpfs", top, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755")
    steps.do("MKDIR", CWD, f"{top}/proc", 0o755)
    steps.do("MOVE_MOUNT", slots.SPARE, "", CWD, f"{top}/proc", linux.MOVE_MOUNT_F_EMPTY_PATH)
    for cgroup in recipe.cgroups:
        path = top
        for name in cgroup.strip("/").split("/"):
            steps.do("MKDIR", CWD, path := f"{path}/{name}", 0o755, tolerate=[EEXIST])
        steps.do("MOUNT", cgroup, path, None, linux.MS_BIND, None)
    steps += filesystem.empty_root(top + folder)
    steps += recipe.base.steps
    steps.do("CHDIR", top)
    steps += filesystem.pivot()
    first, flags = slots.FIRST_NAMESPACE, os.O_RDONLY | os.O_CLOEXEC
    steps.do("OPEN", CWD, "/proc/self/ns/mnt", flags, 0, keep=first)
    steps.do("UNSHARE", linux.CLONE_NEWNS).do("UMOUNT", folder, linux.MNT_DETACH)
    steps.do("OPEN", CWD, "/proc/self/ns/mnt", flags, 0, keep=first + 1)
    steps.do("OPEN", CWD, "/proc/self/ns/user", flags, 0, keep=first + 2)
    return steps.do("SEND", first, 3 if recipe.user else 2)
