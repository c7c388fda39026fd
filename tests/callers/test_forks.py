"""A fork of the caller holds nothing that a jail waits for, and is told what it cannot use."""

import multiprocessing
import threading

import pytest
from leftovers import eventually, marker, processes_with
from probes import caller, out

import jailer

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def a_fork():
    return multiprocessing.get_context("fork").Pool(1)


def test_a_running_command_sees_the_end_of_its_input():
    sign, results = marker(), []
    command, options = ["sh", "-c", "sleep 1; wc -c", sign], {"input": "x" * 200_000, "timeout": 20}
    thread = threading.Thread(target=lambda: results.append(jailer.run(command, **options)))
    thread.start()
    assert eventually(lambda: processes_with(sign))
    with a_fork():
        thread.join()
    assert out(results[0]) == "200000"


def test_a_process_sees_its_input_end_and_its_output_close(box):
    with box.spawn("cat; yes", timeout=20) as process, a_fork():
        process.stdin.close()
        assert process.stdout.readline() == "y\n"
        process.stdout.close()
        assert process.wait().exit_code == 141


def test_an_interpreter_that_waited_in_a_pool_sees_the_end_of_its_input():
    with jailer.Pool(size=1, preload=["json"]) as pool, a_fork():
        assert out(pool.run_python("print(open(0).read())", input="hi", timeout=20)) == "hi"


def test_a_fork_is_told_that_it_cannot_use_what_it_inherited():
    code = """
        import asyncio
        pool, box, later = jailer.Pool(size=1), jailer.Sandbox(), jailer.AsyncPool(size=1)
        process, python = box.spawn("cat"), box.python()
        python.run("1")
        if os.fork() == 0:
            for call in (
                lambda: pool.run("true"), lambda: pool.map(["true"]), pool.sandbox,
                lambda: asyncio.run(later.run("true")),
                lambda: box.run("true"), lambda: box.read_file("a"), process.wait, lambda: python.run("1"),
            ):
                try: call()
                except jailer.SandboxClosedError as error: print("fork" in str(error))
            process.kill(), python.close(), box.close(), pool.close()
            print(jailer.Pool(size=1).run("true").ok, flush=True)
            sys.exit()
        os.wait()
        print(pool.run("true").ok and box.run("true").ok and python.run("1").ok and process.poll() is None)
    """
    with caller(code) as process:
        assert process.stdout.read().split() == ["True"] * 10
