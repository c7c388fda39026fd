"""The lasting launcher: one process for each caller, which forks jails and keeps their trees prepared.

It only saves time. Whenever it is missing, stale or dead, the same plan runs from the start.
"""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import os
from errno import EBADF, ENOENT, ESTALE

from .._base.descriptors import Descriptor, own, shut_down, socket_pair
from .._base.errors import JailerError
from .._base.forks import after_fork
from .._host.cgroups.parent import Parent, find_parent
from .setup import cgroup_steps, prepared_tree
from .setup.command_steps import CommandSteps
from .setup.plan import Plan
from .setup.prepared_tree import Recipe, Tree
from .setup.template import Template
from .wire import channel, linux, slots
from .wire.failures import StepError
from .wire.init_process import InitProcess, fork_launcher
from .wire.native import ffi, lib
from .wire.steps import CWD, Program, Steps, encode

NAME = "jailer-launcher"
IDLE_SECONDS = 5
_STATE_SIZE = 8192
_RECIPES_REMEMBERED, _TEMPLATES = 16, 8

State = tuple[bytes, str | None]


class Launcher:
    """The caller's socket to a lasting launcher. The socket closes when no launch holds this any more."""

    def __init__(self, state: State) -> None:
        self.state, self.socket, self._inode = state, Descriptor(), 0
        self.scope: Parent | None = None  # where its jails' cgroups go, if systemd gave it a scope
        self.templates: tuple[Template, ...] = ()  # the newest first
        self._trees: dict[Recipe, Tree] = {}  # the oldest first
        self._seen: dict[Recipe, bool] = {}  # False if no tree can be made from it
        self._preparing = _thread.allocate_lock()

    def start(self) -> None:
        parent, process, wrapper = find_parent(), InitProcess(), None
        steps = Steps().about("start the lasting launcher")
        steps.do("PRCTL_TEXT", linux.PR_SET_NAME, NAME).do("CHDIR", "/")
        if parent and parent.systemd_run:  # one scope for all its jails spares each a call of systemd-run
            unit = f"{NAME}-{os.urandom(5).hex()}.scope"
            wrapper = cgroup_steps.wrapper(parent, unit)
            self.scope, dividing = cgroup_steps.divide_scope(parent, unit)
            steps += dividing
        try:
            process.launch(Program.of(steps.do("LAST", IDLE_SECONDS)), (), wrapper)
            # Above stdio, in case the caller has closed that and opens it again.
            self._inode = os.fstat(process.socket.number).st_ino
            self.socket = own(fcntl.fcntl, process.socket.number, fcntl.F_DUPFD_CLOEXEC, 3)
        finally:
            process.let_go()

    def has_socket(self) -> bool:
        """False if the program has closed the descriptor, whose number may now belong to something else."""
        try:
            return os.fstat(self.socket.number).st_ino == self._inode
        except OSError:
            return False

    def drop(self) -> None:
        """The launcher takes no more plans, and exits when its last jail has ended."""
        global _current
        if _current is self:
            _current = None
        if self.has_socket():
            shut_down(self.socket.number, linux.SHUT_RDWR)

    def close(self) -> None:
        if not self.has_socket():
            self.socket.detach()
        self.socket.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # the interpreter may be half gone
            self.close()

    def remember(self, plan: Plan, program: Program, commands: CommandSteps) -> None:
        if Template.suits(plan):
            others = [template for template in self.templates if template.spec != plan.spec]
            self.templates = (Template(plan, program, commands), *others[: _TEMPLATES - 1])

    def forget(self, template: Template) -> None:
        self.templates = tuple(other for other in self.templates if other is not template)

    # Prepared trees.

    def tree_for(self, recipe: Recipe) -> Tree | None:
        """A tree costs about as much as a jail, so any but the first is made only when it is wanted twice."""
        tree = self._trees.get(recipe)
        if tree or self._preparing.locked():
            return tree
        with self._preparing:
            if self._seen.get(recipe, not self._seen):
                self._seen[recipe] = False
                with contextlib.suppress(OSError):
                    tree = self._prepare(recipe)
            if tree or recipe not in self._seen:
                self._seen[recipe] = True
            if len(self._seen) > _RECIPES_REMEMBERED:
                del self._seen[next(iter(self._seen.copy()))]
            return tree

    def forget_tree(self, recipe: Recipe, error: int) -> None:
        """For a tree from which a jail could not start. If it was only stale, another will be made."""
        self._trees.pop(recipe, None)
        self._seen[recipe] = error in (ESTALE, EBADF, ENOENT)

    def _prepare(self, recipe: Recipe) -> Tree | None:
        trees = self._trees.copy()  # another thread may forget one meanwhile
        if len(trees) == len(slots.TREES):
            oldest = next(iter(trees))
            del trees[oldest]
            self._trees.pop(oldest, None)
        slot = min(set(slots.TREES) - {tree.slot for tree in trees.values()})
        tree, building = prepared_tree.plan_tree(recipe, slot)
        # The launcher empties these slots whenever the host's mounts change. So this one is filled
        # first, and the tree is kept only if the slot is still full when the tree is ready.
        reserve = Steps().do("OPEN", CWD, "/", os.O_PATH | os.O_CLOEXEC, 0, keep=slot)
        keep = Steps().do("FCNTL", slot, fcntl.F_GETFD, 0)
        ours, theirs = socket_pair()
        with ours:
            with theirs:
                channel.send(self.socket, encode([*reserve, *fork_launcher()]), [theirs])
            channel.send(ours, encode(building))
            record = channel.wait_for_record(ours)
            if record.kind != channel.SENT:
                return None
            for offset in range(len(record.fds)):
                keep.do("FCNTL", 1 + offset, fcntl.F_DUPFD_CLOEXEC, 0, keep=slot + offset)
            channel.send(self.socket, encode(keep), [ours, *record.fds])
        self._trees[recipe] = tree
        return tree


_current: Launcher | None = None
_last_state: State | None = None
_starting = _thread.allocate_lock()


def find(*, may_start: bool) -> Launcher | None:
    """A launcher that has all that a new process would inherit from this thread, or None."""
    global _current, _last_state
    launcher, before, state = _current, _last_state, _caller_state()
    if launcher and launcher.state == state and launcher.has_socket():
        return launcher
    _last_state = state
    if launcher:
        launcher.drop()
    # Threads that differ, as in their CPUs, must not replace each other's launcher at every call.
    if not (state and may_start and before in (None, state)) or _starting.locked():
        return None
    # If it fails, a start without it will say what is wrong.
    with _starting, contextlib.suppress(JailerError, StepError, OSError):
        if _current is None:
            launcher = Launcher(state)
            launcher.start()
            _current = launcher
            return launcher
    return None


def _caller_state() -> State | None:
    """None if this caller is to have no launcher."""
    if os.environ.get("JAILER_LAUNCHER") == "0":
        return None
    room = _uncleared("char[]", _STATE_SIZE)
    size = lib.jailer_caller_state(room, _STATE_SIZE)
    return None if size < 0 else (ffi.unpack(room, size), os.environ.get("JAILER_CGROUP"))


_uncleared = ffi.new_allocator(should_clear_after_alloc=False)


@after_fork
def _forget_in_child() -> None:
    global _current, _last_state, _starting
    if _current:
        _current.close()
    _current, _last_state, _starting = None, None, _thread.allocate_lock()
