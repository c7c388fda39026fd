"""A verdict never depends on how busy the caller was."""

import asyncio
import contextlib
import ctypes
import threading
import time

import pytest
from leftovers import eventually, marker, processes_with

import jailer

TIMEOUT, STALL = 1.0, 1.6


@contextlib.contextmanager
def stalled_at(sign):
    """Holds the GIL, as a large json.loads does, from when a process with this argument exists."""

    def stall():
        eventually(lambda: processes_with(sign))
        ctypes.PyDLL(None).usleep(int(STALL * 1e6))

    thread = threading.Thread(target=stall)
    thread.start()
    yield
    thread.join()


def command(script, sign):
    return ["sh", "-c", script, sign]


# Each is a script, its options, and the status and output that an idle caller gets.
CASES = {
    "ends in time": ("sleep 0.3; echo done", {}, "exited", "done\n"),
    "ends too late": ("sleep 1.3; exit 0", {}, "timeout", ""),
    "fills its pipe": ("sleep 0.3; head -c 300000 /dev/zero >&2; echo done", {}, "exited", "done\n"),
    "waits for input": ("sleep 0.3; wc -c", {"input": "x" * 300_000}, "exited", "300000\n"),
    "never ends": ("sleep 0.3; yes >&2", {}, "timeout", ""),
}


def all_at_once(run):
    """Threads run every case through one stall."""
    sign, results = marker(), {}

    def one(name, script, options):
        results[name] = run(command(script, sign), timeout=TIMEOUT, **options)

    threads = [threading.Thread(target=one, args=(name, *case[:2])) for name, case in CASES.items()]
    with stalled_at(sign):
        for thread in threads:
            thread.start()
    for thread in threads:
        thread.join()
    return results


@pytest.mark.parametrize("how", ["run", "arun", "box.run", "pool.run"])
def test_commands_get_the_verdicts_of_an_idle_caller(how):
    with jailer.Sandbox() as box, jailer.Pool(size=len(CASES)) as pool:
        calls = {"run": jailer.run, "box.run": box.run, "pool.run": pool.run}
        results = all_at_once(calls.get(how, lambda *a, **k: asyncio.run(jailer.arun(*a, **k))))
    assert {name: (got.status, got.stdout) for name, got in results.items()} == {
        name: case[2:] for name, case in CASES.items()
    }
    assert 0.3 <= results["ends in time"].seconds < TIMEOUT


@pytest.mark.cgroup("cpuacct")
@pytest.mark.parametrize("script", ["timeout 1 sh -c 'while :; do :; done'", "while :; do :; done"])
def test_cpu_time_that_ran_out_meanwhile_is_the_verdict(script):
    with stalled_at(sign := marker()):
        result = jailer.run(command(script, sign), timeout=1.5, cpu_time=0.1)
    assert result.status == "cpu_time"


def test_a_flood_is_not_given_time_for_ever(box, monkeypatch):
    from jailer._sandbox.call import Call

    monkeypatch.setattr(Call, "output", lambda *_: time.sleep(0.25))
    monkeypatch.setattr("jailer._jail.commands.deadlines._MOST_CREDITS", 2)
    monkeypatch.setattr("jailer._jail.commands.streams._FINAL_READS", 1)
    assert box.run("timeout 15 yes", timeout=0.3).status == "timeout"
