"""A KeyboardInterrupt at any line of a public call leaves nothing, and a sandbox or pool lives on."""

import gc
import random
import signal
import subprocess
import sys
import time

import pytest
from interrupts import interrupted
from leftovers import Leftovers, eventually, marker, processes_with
from probes import out

import jailer

NETWORK = {"allow_hosts": ["a.test"], "resolve": {"a.test": "127.0.0.1"}}
SECONDS, SPAWNED = marker(), []
LEAVES_A_CHILD = f"sleep {SECONDS} & cat; kill $!; wait"


def assert_as(before, place):
    assert eventually(lambda: not before.added(), 10), f"{place} left {before.added()}"


def records_verify(folder):
    command = [sys.executable, "-m", "jailer", "audit", "verify", folder]
    return subprocess.run(command, check=False, capture_output=True, text=True)


@pytest.mark.parametrize("launcher", ["0", "1"])
@pytest.mark.parametrize("options", ["plain", "network", "workspace", "audit"])
def test_run(options, launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("JAILER_LAUNCHER", launcher)
    options = {
        "plain": {"input": "a", "files": {"a": "b"}, "collect": ["*"]},
        "network": NETWORK,
        "workspace": {"workspace": tmp_path},
        "audit": {"audit": tmp_path / "audit", "on_event": lambda event: None},
    }[options]
    before = Leftovers.now()
    for place in interrupted(lambda: jailer.run("echo a >b; cat", **options), sample=25, seed=launcher):
        assert_as(before, place)
    if "audit" in options:
        assert (checked := records_verify(options["audit"])).returncode == 0, checked.stdout


def test_opening_and_closing_a_sandbox():
    def call():
        with jailer.Sandbox() as box:
            box.spawn(["sleep", SECONDS])

    before = Leftovers.now()
    for place in interrupted(call):
        assert_as(before, place)
    assert processes_with(SECONDS) == []


def spawn_and_talk(box, **options):
    process = box.spawn(["sh", "-c", "cat", SECONDS], **options)
    SPAWNED.append(process)
    process.stdin.write("a\n")
    process.stdout.readline()
    process.stdin.close()
    process.wait()


def tidy(box):
    """What a caller can still reach is the caller's to end."""
    box.resume()
    while SPAWNED:
        with SPAWNED.pop():
            pass


def move_files(box):
    box.write_file("folder/a", "text")
    assert (box.read_file("folder/a"), box.list_files("folder")) == ("text", ["a"])


def use_the_network(box):
    box.allow("a.test")
    box.forward(8000)
    box.disconnect()


def pause(box):
    box.pause()
    box.resume()


CALLS = {
    "run": lambda box: box.run(LEAVES_A_CHILD, input="a"),
    "timeout": lambda box: box.run(f"sleep {SECONDS} & wait", timeout=0.03),
    "run_python": lambda box: box.run_python("print(1)", cwd="/tmp"),
    "spawn": spawn_and_talk,
    "terminal": lambda box: spawn_and_talk(box, tty=True),
    "files": move_files,
    "network": use_the_network,
    "pause": pause,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sandbox_lives_on(name):
    before = Leftovers.now()
    with jailer.Sandbox() as box:
        server = box.spawn(["sleep", "1000"])
        for place in interrupted(lambda: CALLS[name](box), after=lambda: tidy(box), sample=25):
            if name in ("spawn", "terminal"):  # the reactor sees to the end of these
                eventually(lambda: not processes_with(SECONDS), 10)
            assert processes_with(SECONDS) == [], place
            assert out(box.run("echo alive", timeout=20)) == "alive", place
            assert server.poll() is None, place
            assert len(before.added()["descriptors"]) < 50, place


@pytest.mark.parametrize("preload", [(), ("json",)])
def test_a_pool_lives_on(preload):
    def call():
        pool.run("cat", input="a")
        pool.run_python("print(1)")
        pool.sandbox().close()

    before = Leftovers.now()
    with jailer.Pool(size=2, preload=preload) as pool:
        for place in interrupted(call, sample=15):
            assert out(pool.run_python("print('alive')", timeout=20)) == "alive", place
        assert eventually(lambda: len(before.added()["children"]) <= 2 + 2 * len(preload))


@pytest.mark.parametrize("preload", [(), ("json",)])
def test_opening_mapping_and_closing_a_pool(preload):
    def call():
        with jailer.Pool(size=1, preload=preload) as pool:
            list(pool.map(["true", "true"]))

    before = Leftovers.now()
    for place in interrupted(call, sample=10):
        assert_as(before, place)


@pytest.mark.parametrize("options", [{}, NETWORK])
def test_real_signals_which_also_land_in_the_standard_library(options):
    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    armed, dice, hits, before = [], random.Random(3), 0, Leftovers.now()
    for _ in range(3):
        started = time.process_time()
        jailer.run(["true"], **options)
    usual, handler = time.process_time() - started, signal.signal(signal.SIGUSR1, interrupt)
    sender = ["sh", "-c", "while read delay; do sleep $delay; kill -USR1 $PPID; echo; done"]
    with subprocess.Popen(sender, stdin=-1, stdout=-1, bufsize=0) as process:
        for _ in range(100):
            try:
                process.stdin.write(b"%f\n" % dice.uniform(0, 3 * usual))
                armed.append(True)
                jailer.run(["true"], **options)
                armed.clear()
            except KeyboardInterrupt:
                hits += 1
            process.stdout.readline()
    signal.signal(signal.SIGUSR1, handler)
    gc.collect()
    assert_as(before, f"{hits} signals")
    assert hits > 10
