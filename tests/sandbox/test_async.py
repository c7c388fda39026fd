"""The asyncio interface."""

import asyncio
import inspect
import threading

import pytest
from leftovers import jails, marker, processes_with
from probes import out

import jailer


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("plain", "awaited"), [(jailer.Sandbox, jailer.AsyncSandbox), (jailer.Pool, jailer.AsyncPool)]
)
def test_both_interfaces_take_the_same_arguments(plain, awaited):
    def methods(kind):
        public = inspect.getmembers(kind, inspect.isfunction)
        return {name: list(inspect.signature(method).parameters) for name, method in public if name[0] != "_"}

    assert methods(plain) == methods(awaited)


def test_arun():
    async def main():
        return await asyncio.gather(
            jailer.arun("cat; echo b >b", input="a", collect=["b"]),
            jailer.arun_python("print(2)"),
            jailer.arun("sleep 50", timeout=0.2),
        )

    first, second, third = asyncio.run(main())
    assert (first.stdout, first.files, out(second), third.timed_out) == ("a", {"b": b"b\n"}, "2", True)


def test_many_commands_wait_at_once_without_a_thread_each():
    async def main():
        async with jailer.AsyncSandbox() as box:
            before, seconds = threading.active_count(), marker()
            script = f"until [ -e go ]; do read -t 0.05 <>fifo; done # {seconds}"
            await box.run("mkfifo fifo")
            waiting = [asyncio.create_task(box.run(script)) for _ in range(40)]
            await until(lambda: len(processes_with(script)) == 40)
            assert threading.active_count() <= before + 1
            await box.write_file("go", "")
            await asyncio.gather(*waiting)

    asyncio.run(main())


@pytest.mark.guest
def test_cancelling_ends_that_commands_tree_only():
    server, victim = marker(), marker()

    async def main():
        async with jailer.AsyncSandbox() as box:
            await box.run(f"sleep {server} &")
            task = asyncio.create_task(box.run(f"setsid sleep {victim} & wait"))
            await until(lambda: processes_with(victim))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert processes_with(victim) == [] and processes_with(server)

    asyncio.run(main())


def test_cancelling_at_any_moment_leaves_nothing():
    async def with_box():
        async with jailer.AsyncSandbox() as box:
            await box.run("sleep 50")

    async def main():
        for step in range(60):
            task = asyncio.create_task(with_box() if step % 2 else jailer.arun("sleep 50", files={"a": ""}))
            await asyncio.sleep(step / 4000)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and not jails()

    asyncio.run(main())


def test_processes_files_and_state(tmp_path):
    async def main():
        box = jailer.AsyncSandbox(workspace=tmp_path)  # it starts at its first use
        async with await box.spawn(["cat"]) as process:
            await process.stdin.write("a\nb\n")
            process.stdin.close()
            assert [line async for line in process.stdout] == ["a\n", "b\n"] and (await process.wait()).ok
        shell, python = await box.shell(), box.python()
        await shell.run("export A=1")
        await python.run("x = 2")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(python.run("while True: pass"), 0.2)
        await shell.run("echo $A >a")
        assert (await box.read_file("a"), (await python.run("x")).value) == ("1\n", "2")
        assert (await box.changes()).added == ["a"]
        await box.close()

    asyncio.run(main())
