"""A process that stops all the others defeats no deadline, and does not end its sandbox."""

import time

import pytest
from probes import out

import jailer

STOPPER = """
import os, time
print(flush=True)
end = time.monotonic() + 120
while time.monotonic() < end:
    try: os.kill(-1, 19)
    except OSError: pass
"""


@pytest.fixture
def stopper(box):
    box.write_file("a", "text")
    with box.spawn(["python3", "-c", STOPPER], stream=True) as process:
        process.stdout.readline()
        yield process


def test_deadlines_hold_and_the_sandbox_lives(box, stopper):
    results = [box.run("sleep 5", timeout=0.05) for _ in range(12)]
    assert {result.status for result in results} == {"timeout"} and not box.closed
    stopper.kill()
    stopper.wait()
    assert out(box.run("cat a")) == "text"


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.read_file("a"),
        lambda box: box.write_file("b", "x" * 1_000_000),
        lambda box: box.spawn("true", cwd="/tmp").kill(),
        lambda box: box.python().run("1", timeout=1),
    ],
    ids=["read_file", "write_file", "spawn", "python"],
)
def test_a_call_with_no_deadline_fails_and_says_why(box, stopper, call):
    deadline = time.monotonic() + 30
    with pytest.raises(jailer.SetupError, match="kill -STOP -1"):
        while time.monotonic() < deadline:  # it may win the race
            call(box)
    assert not box.closed


def test_a_command_may_stop_itself(box):
    with box.spawn("kill -STOP $$; echo woken") as process:
        while process.poll() is None:
            box.run(f"sleep 0.05; kill -CONT {process.pid}")
    assert out(process.wait()) == "woken"
