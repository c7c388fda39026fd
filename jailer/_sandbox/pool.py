"""Pool and AsyncPool: a jail that no one has used for every call, built before the call comes."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Self, TypeAlias, Unpack

from .._base.errors import PolicyError
from .._base.exports import public
from .._base.tasks import blocking, perform, perform_async
from .._base.units import parse_count
from .._base.wording import show
from .._jail.jail import require
from .._policy.options import make_policy
from .._policy.policy import Policy
from .._policy.values import StrPath
from .async_sandbox import AsyncSandbox
from .box import SandboxOptions
from .lifetime import Lifetime
from .pool_supply import Supply
from .request import CommandLine, Request, RunOptions, make_request, take_hooks
from .result import Result
from .sandbox import Sandbox
from .session import Session

# A command, or a mapping with "command" or "code" and any arguments of `run`.
Job: TypeAlias = CommandLine | Mapping[str, Any]

_MOST_JAILS = 4096
_READ_AHEAD = 4  # times the concurrency, so that one slow job does not leave the others' CPUs idle


class _Pooling:
    """The base of Pool and AsyncPool."""

    def __init__(
        self,
        size: int = 4,
        *,
        preload: Iterable[str] = (),
        snapshot: StrPath | None = None,
        policy: Policy | StrPath | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        fields: dict[str, Any] = dict(options)
        hooks = take_hooks(fields)
        size = parse_count(size, "size", minimum=1, maximum=_MOST_JAILS)
        self._supply = Supply(make_policy(policy, fields), hooks, size, _modules(preload), snapshot)
        require()
        self._lifetime = Lifetime(self._supply.close)

    @property
    def policy(self) -> Policy:
        return self._supply.policy

    def _concurrency(self, jobs: object, concurrency: int | None) -> int:
        self._supply.require_own()
        if isinstance(jobs, str | Mapping):
            raise PolicyError(f"map takes a list of jobs: write [{show(jobs)}]")
        if concurrency is None:
            return min(self._supply.size, len(os.sched_getaffinity(0)))
        return parse_count(concurrency, "concurrency", minimum=1, maximum=_MOST_JAILS)


@public
class Pool(_Pooling):
    """Keeps `size` jails ready, and builds one on the spot when they run out.

    `preload` names modules that one interpreter imports once; `run_python` then gets a fork of it.
    `snapshot` names a file that every jail starts from. The options are those of Sandbox.
    """

    def __init__(
        self,
        size: int = 4,
        *,
        preload: Iterable[str] = (),
        snapshot: StrPath | None = None,
        policy: Policy | StrPath | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        super().__init__(size, preload=preload, snapshot=snapshot, policy=policy, **options)
        self._supply.open()

    def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> Result:
        return perform(self._supply.run(make_request("run", command, options)))

    def run_python(self, code: str, **options: Unpack[RunOptions]) -> Result:
        return perform(self._supply.run(make_request("python", code, options)))

    def sandbox(self) -> Sandbox:
        """A whole fresh Sandbox. It is the caller's to close, and may outlive the pool."""
        box = Sandbox._unopened(self.policy)
        perform(self._supply.hand_over(box._adopt))
        return box

    def map(
        self,
        jobs: Iterable[Job],
        *,
        python: bool = False,
        concurrency: int | None = None,
        progress: bool = False,
        **options: Unpack[RunOptions],
    ) -> Iterator[Result]:
        """Each job's Result, in order. Jobs are drawn as they are needed; leaving early kills those running.

        A job is a command (with `python`, source), or a mapping with "command" or "code" and any arguments
        of `run`, which override `options`. `concurrency` defaults to the size, or the CPUs if fewer.
        """
        return self._map(jobs, python, self._concurrency(jobs, concurrency), progress, options)

    def _map(
        self, jobs: Iterable[Job], python: bool, concurrency: int, progress: bool, options: Mapping[str, Any]
    ) -> Iterator[Result]:
        from concurrent.futures import Future, ThreadPoolExecutor, wait

        pending: collections.deque[Future[Result]] = collections.deque()
        running: set[Session] = set()

        def next_result() -> Result:
            result = pending[0].result()
            pending.popleft()
            advance()
            return result

        with _progress(jobs, progress) as advance, ThreadPoolExecutor(concurrency, "jailer-map") as threads:
            try:
                for job in jobs:
                    pending.append(
                        threads.submit(
                            lambda j: perform(self._supply.run(_request(j, python, options), running)), job
                        )
                    )
                    while pending and (len(pending) >= concurrency * _READ_AHEAD or pending[0].done()):
                        yield next_result()
                while pending:
                    yield next_result()
            finally:
                unfinished = [future for future in pending if not future.cancel()]
                while wait(unfinished, timeout=0.01).not_done:
                    for session in list(running):
                        session.monitor.kill("its map was left early")

    def close(self) -> None:
        """End every jail, running calls too. Calling it again does nothing."""
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@public
class AsyncPool(_Pooling):
    """Pool, with every method awaited and `map` an async iterator. It fills at `async with`, or first use."""

    async def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> Result:
        return await perform_async(self._supply.run(make_request("run", command, options)))

    async def run_python(self, code: str, **options: Unpack[RunOptions]) -> Result:
        return await perform_async(self._supply.run(make_request("python", code, options)))

    async def sandbox(self) -> AsyncSandbox:
        box = AsyncSandbox._unopened(self.policy)
        await perform_async(self._supply.hand_over(box._adopt))
        return box

    async def map(
        self,
        jobs: Iterable[Job] | AsyncIterable[Job],
        *,
        python: bool = False,
        concurrency: int | None = None,
        progress: bool = False,
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Result]:
        import asyncio

        limit = self._concurrency(jobs, concurrency)
        free = asyncio.Semaphore(limit)
        pending: collections.deque[asyncio.Task[Result]] = collections.deque()

        async def run(job: Job) -> Result:
            async with free:
                return await perform_async(self._supply.run(_request(job, python, options)))

        async def next_result() -> Result:
            result = await pending[0]
            pending.popleft()
            advance()
            return result

        with _progress(jobs, progress) as advance:
            try:
                async for job in _each(jobs):
                    pending.append(asyncio.create_task(run(job)))
                    while pending and (len(pending) >= limit * _READ_AHEAD or pending[0].done()):
                        yield await next_result()
                while pending:
                    yield await next_result()
            finally:
                for task in pending:
                    task.cancel()
                await asyncio.gather(*pending, return_exceptions=True)

    async def close(self) -> None:
        await perform_async(blocking(self._lifetime.end))

    async def __aenter__(self) -> Self:
        try:
            await perform_async(blocking(self._supply.open))
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _modules(preload: object) -> tuple[str, ...]:
    if isinstance(preload, str):
        raise PolicyError(f"preload must be a list: write [{show(preload)}]")
    if not isinstance(preload, Iterable):
        raise PolicyError(f"preload must be a list of module names, not {show(preload)}")
    names = tuple(preload)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise PolicyError(f"preload: {show(name)} is no module name")
    return names


def _request(job: Job, python: bool, options: Mapping[str, Any]) -> Request:
    if not isinstance(job, Mapping):
        return make_request("python" if python else "run", job, options)
    own = {**options, **job}
    if ("command" in own) == ("code" in own):
        raise PolicyError('a job that is a mapping needs either "command" or "code"')
    if "env" in job and "env" in options:
        own["env"] = {**options["env"], **job["env"]}
    return (
        make_request("python", own.pop("code"), own)
        if "code" in own
        else make_request("run", own.pop("command"), own)
    )


async def _each(jobs: Iterable[Job] | AsyncIterable[Job]) -> AsyncIterator[Job]:
    if isinstance(jobs, AsyncIterable):
        async for job in jobs:
            yield job
    else:
        for job in jobs:
            yield job


@contextlib.contextmanager
def _progress(jobs: object, shown: bool) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=len(jobs) if isinstance(jobs, Sized) else None, unit="job") as bar:
        yield bar.update
