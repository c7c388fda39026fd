"""Starts a project for one sample: a jail for each service, the links between them, and their commands."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import anyio

from ... import AsyncSandbox, Policy, PolicyError, SetupError
from ..._base.wording import show
from .._tool_calls import clip
from .health import Health, until_healthy
from .project import Project
from .service import COMPLETED, HEALTHY, USE_MACHINE, Service

if TYPE_CHECKING:
    from ..._sandbox.process import AsyncProcess

# These only keep a container from ending, and a jail lasts without them.
_IDLE = ((), ("tail", "-f", "/dev/null"), ("sleep", "infinity"))
_JOB_TIMEOUT = 600  # for a service that others wait for to end. Inspect gives `docker compose up` as long


class Running:
    """One service's jail and command."""

    def __init__(self, service: Service, policy: Policy, is_linked: bool) -> None:
        self.service = service
        # Links go through the broker, which a jail with this hook has even if it may reach no host.
        self.box = AsyncSandbox(policy=policy, on_denied=(lambda denial: False) if is_linked else None)
        self._process: AsyncProcess | None = None
        self._is_healthy = False

    def failure(self) -> str | None:
        """How its command failed, if it has."""
        result = None if self._process is None or self.box.closed else self._process.poll()
        if result is None or result.ok:
            return None
        return f"{result.explain()}\n{clip(result.stdout + result.stderr, 2000)}".rstrip()

    async def open(self) -> None:
        with self._errors():
            await self.box.__aenter__()
            for folder in filter(None, (*self.service.folders, self.service.working_dir)):
                await self._make(folder)

    async def start(self) -> None:
        service = self.service
        command = (*(service.entrypoint or ()), *(service.command or ()))
        if command not in _IDLE:
            with self._errors():
                self._process = await self.box.spawn(
                    command,
                    cwd=service.working_dir,
                    tty=service.tty,
                    input=None if service.tty or service.stdin_open else b"",
                )

    async def wait(self, condition: str) -> None:
        with self._errors():
            health = Health(**self.service.health)
            if condition == COMPLETED and self._process:
                with anyio.move_on_after(_JOB_TIMEOUT):
                    await self._process.wait()
                if self._process.poll() is None:
                    raise SetupError(f"its command has not ended after {_JOB_TIMEOUT} s")
            elif condition == HEALTHY and health.test and not self._is_healthy:
                await until_healthy(self.box, health, self.service.working_dir, self.failure)
                self._is_healthy = True
            if failure := self.failure():
                raise SetupError(f"its command failed. {failure}")

    async def _make(self, folder: str) -> None:
        """Docker makes a missing working folder, and a volume's, as root."""
        try:
            await self.box.list_files(folder)
        except PermissionError:
            pass
        except FileNotFoundError:
            policy = self.box.policy
            made = await self.box.run(
                ["mkdir", "-p", folder], cwd="/", user="root" if policy.allow_root else None
            )
            if not made.ok:
                advice = made.stderr.strip() or made.explain() if policy.writable_root else USE_MACHINE
                raise PolicyError(
                    f"{show(folder)} is not in the image, and cannot be made: {advice}"
                ) from None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (PolicyError, SetupError) as error:
            kind = PolicyError if isinstance(error, PolicyError) else SetupError
            raise kind(f"service {show(self.service.name)}: {error}") from error


async def start(project: Project, adjust: Callable[[Policy], Policy]) -> dict[str, Running]:
    """The services that go on running, the default one first. If one fails, all are closed."""
    running = {
        name: Running(service, adjust(service.policy), name in project.hosts)
        for name, service in project.services.items()
    }
    try:
        for each in running.values():
            await each.open()
        if project.hosts:
            await anyio.to_thread.run_sync(_link, project, running)
        jobs = set()
        for each in running.values():
            for name, condition in each.service.depends_on.items():
                if condition == HEALTHY and not running[name].service.health["test"]:
                    raise PolicyError(
                        f"{show(each.service.name)} waits for {show(name)}, which has no healthcheck"
                    )
                await running[name].wait(condition)
                if condition == COMPLETED and name != project.default:
                    jobs.add(name)
            await each.start()
        await close(running[name].box for name in jobs)
        lasting = {name: each for name, each in running.items() if name not in jobs}
        for each in lasting.values():
            await each.wait(HEALTHY)
        return {project.default: lasting[project.default]} | lasting
    except BaseException:
        await close(each.box for each in running.values())
        raise


async def close(boxes: Iterable[AsyncSandbox]) -> None:
    with anyio.CancelScope(shield=True):
        async with contextlib.AsyncExitStack() as stack:
            for box in boxes:
                stack.push_async_callback(box.close)


def _link(project: Project, running: dict[str, Running]) -> None:
    from ..._sandbox.links import link

    link(
        {
            running[name].box: {host: running[peer].box if peer else None for host, peer in table.items()}
            for name, table in project.hosts.items()
        }
    )
