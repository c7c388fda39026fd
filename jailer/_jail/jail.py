"""A jail, as the API uses it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._base.monkey_patching import require_plain_reads
from .._base.names import PRIVATE, Account
from .commands.execution import Execution
from .instance import Instance
from .network import Network
from .setup.command_steps import CommandSteps
from .setup.plan import ParentNamespace, Plan
from .spec import CommandSpec, JailSpec, Observer, Terms
from .start import start_jail
from .wire import slots
from .wire.failures import failure
from .wire.native import require
from .wire.steps import Steps, in_words
from .workers.worker import Worker
from .workspace import JailWorkspace

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from .._egress.decision import Decision
    from .files import Files
    from .storage import Storage

__all__ = ["Execution", "Forks", "Jail", "Outline", "failure", "outline", "require"]


class Forks(Protocol):
    """A preloaded interpreter that can fork itself into a jail. See preload/."""

    def namespace(self) -> AbstractContextManager[ParentNamespace]: ...
    def fork_into(self, jail: Instance) -> Worker: ...


class Jail:
    """Holds nothing until `open`, so that its owner can always close it, even after an interrupted start."""

    def __init__(self) -> None:
        self.workspace, self.network = JailWorkspace(), Network()
        self._instance: Instance | None = None
        self._forks: Forks | None = None
        self._running: set[Execution] = set()
        self._storage: Storage | None = None
        self._accounts: dict[str, Account] = {}  # as `find_user` last found them

    def open(
        self,
        spec: JailSpec,
        on_decision: Callable[[Decision], None],
        on_denied: Any = None,
        forks: Forks | None = None,
    ) -> None:
        require_plain_reads()
        self._forks = forks
        spec, needs = self.workspace.prepare(spec)
        spec = self.network.prepare(spec, on_decision, on_denied)
        if spec.policy.storage == "disk":
            from .storage import Storage

            self._storage = Storage()
            spec = self._storage.prepare(spec)
        if forks:
            with forks.namespace() as namespace:
                start_jail(spec, needs, namespace, self._hold, raw_socket=self.network.has_broker)
        else:
            start_jail(spec, needs, None, self._hold, raw_socket=self.network.has_broker)
        self.workspace.attach(self.instance)
        self.network.attach(self.instance)

    def _hold(self, instance: Instance) -> Instance:
        self._instance = instance
        if self._storage:
            self._storage.make_for(instance)
        return instance

    def watch_disk(self, on_full: Callable[[bool], object]) -> None:
        """`on_full` hears that a polled `disk` was passed, and with True it must kill the jail."""

        def stop_writing(must_end: bool) -> bool:
            if self.paused and not must_end:  # it writes nothing, and may not die until it goes on
                return False
            on_full(must_end)
            for execution in list(self._running):
                execution.expect_kill()
            if not must_end:
                self.clear()
            return not must_end

        if self._storage:
            self._storage.watch(self.instance, stop_writing)

    @property
    def instance(self) -> Instance:
        """For the other modules of this package."""
        assert self._instance is not None
        return self._instance

    @property
    def id(self) -> str:
        return self.instance.plan.id

    @property
    def files(self) -> Files:
        from .files import Files

        return Files(self.instance)

    @property
    def shared_paths(self) -> tuple[str, ...]:
        """Where it sees something of the host's, or a file that was generated for it."""
        places = self.instance.plan.layout.places
        return tuple([place.dst for place in places if place.kind not in ("tmp", "scratch", "folder")])

    @property
    def is_alive(self) -> bool:
        return self.instance.init.is_alive()

    @property
    def died(self) -> bool:
        return self.instance.died

    @property
    def inherited(self) -> bool:
        """True in a fork of the process that opened it."""
        return self._instance is not None and self._instance.init.inherited

    # Commands.

    def terms(self, spec: CommandSpec = CommandSpec("")) -> Terms:  # noqa: B008
        if spec.user in (None, self.instance.plan.policy.user):
            return self.instance.steps.terms(spec)
        assert spec.user is not None
        return self.instance.steps.terms(spec, self._accounts.get(spec.user) or self.find_user(spec.user))

    def find_user(self, user: str) -> Account:
        """Look a command's user up in the jail as it is now. This blocks."""
        from .accounts import account_in

        account = self._accounts[user] = account_in(self.instance, user)
        return account

    def enforced(self, terms: Terms, since: float) -> dict[str, str]:
        """The weakest of each layer that has held for a command since a moment of time.monotonic()."""
        plan = self.instance.plan
        return {
            **plan.layers,
            "network": self.network.enforced(since),
            **terms.limited_by,
            "users": plan.users,
        }

    def start(self, spec: CommandSpec, terms: Terms, observer: Observer) -> Execution:
        """Whoever calls this must `cancel` the Execution if anything is raised before it is done."""
        instance, worker, execution = self.instance, None, None
        fork = functools.partial(self._forks.fork_into, instance) if spec.forked and self._forks else None
        try:
            worker = instance.workers.take(fork)
            execution = Execution(instance, worker)
            execution.start(spec, terms, observer, self._running)
            return execution
        except BaseException as error:
            if execution:
                execution.cancel()
            elif worker:
                instance.workers.release(worker, ended=False, jail_is_empty=False)
            if isinstance(error, OSError):
                raise failure("start the command", error.errno) from error
            raise

    def wait_until_ready(self) -> None:
        """Wait for all that is prepared ahead, so that the first command has nothing left to wait for."""
        self.instance.workers.wait_for_standby()

    def count_as_used(self) -> None:
        self.instance.workers.count_as_used()

    def remove_script(self, path: str) -> None:
        name = path.removeprefix(f"{PRIVATE}/")
        self.instance.tell(Steps().about("remove the script").do("UNLINK", slots.PRIVATE, name, 0))

    def clear(self) -> None:
        """Kill every process of the workload, and wait until they are gone."""
        self.instance.clear(wait=True)

    # Time. Deadlines are kept on a clock that stands still while the jail is paused.

    def now(self) -> float:
        return self.instance.clock.now()

    @property
    def paused(self) -> bool:
        return self.instance.clock.paused

    def pause(self) -> bool:
        return self.instance.pause()

    def resume(self) -> None:
        self.instance.resume()

    # The end.

    def kill(self) -> None:
        """Begin to end every process. Any thread may call it, and it does not wait."""
        if self._instance:
            self._instance.kill()

    def stop(self) -> None:
        """End every process, and wait for that. The workspace's changes can still be read."""
        if self._instance:
            self._instance.kill()
            for execution in list(self._running):
                execution.wait_for_driver()
            self._instance.close()

    def close(self) -> None:
        """It may be begun again from any point."""
        try:
            self.stop()
        finally:
            try:
                self.network.close()
            finally:
                self._close_files()

    def _close_files(self) -> None:
        try:
            self.workspace.close()
        finally:
            if self._storage:
                self._storage.close()


class Outline(NamedTuple):
    """What a jail and its command would do, in the words of their steps."""

    jail: list[str]
    worker: list[str]
    limits: list[str]
    terms: Terms


def outline(spec: JailSpec, command: CommandSpec) -> Outline:
    """Starts nothing."""
    jail = Jail()
    try:
        spec, needs = jail.workspace.prepare(spec)
        spec = jail.network.prepare(spec, lambda decision: None, None)
        spec = spec._replace(storage="$JAILER_STORAGE") if spec.policy.storage == "disk" else spec
        plan = Plan(spec, needs, raw_socket=jail.network.has_broker)
        steps = CommandSteps(plan, True)
        terms = steps.terms(command)
        return Outline(
            in_words(plan.steps()),
            in_words(steps.new_worker(1 if plan.lasting else 0, "").steps),
            in_words([*steps.become(terms.account), *steps.limit(terms)]),
            terms,
        )
    finally:
        jail.close()
