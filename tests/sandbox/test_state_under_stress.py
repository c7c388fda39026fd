"""What python() and shell() make of junk, of late answers, of kills and of interrupts."""

import ctypes
import random
import struct
import threading
import time

import pytest
from interrupts import interrupted
from leftovers import eventually
from probes import out

from jailer import Status
from jailer._sandbox import replies
from jailer._sandbox.in_jail import kernel

SEND = """
import sys, time
frame = sys._getframe()
while 'replies' not in frame.f_locals: frame = frame.f_back
def send(data): frame.f_locals['replies'].write(data); frame.f_locals['replies'].flush()
"""


def header(number=1, value=0, count=0, images=0):
    return kernel.HEADER.pack(kernel.MAGIC, number, 0, True, 0, value, count, images)


@pytest.mark.parametrize(
    "junk",
    [
        b"[",
        header(number=7),
        header(value=2**32 - 1),
        header(count=10_001),
        header(count=1, images=(32 << 20) + 1),
        header(count=1, images=1) + struct.pack("<I", 2) + b"x",
        header() + b"more",
    ],
    ids=["text", "another cell", "value", "count", "images", "lengths", "more"],
)
def test_junk_ends_the_interpreter_without_waiting(box, junk):
    python = box.python()
    result = python.run(f"{SEND}send({junk!r}); time.sleep(50)", timeout=15)
    assert (result.status, result.state_lost) == (Status.KILLED, True) and "no answer" in result.explain()
    assert python.run("1").value == "1"


@pytest.mark.parametrize("then", ["time.sleep(50)", "for _ in range(10_000): send(b'x'); time.sleep(0.005)"])
def test_an_answer_that_never_ends_is_a_timeout(box, monkeypatch, then):
    monkeypatch.setattr("jailer._sandbox.interpreter._TIME_TO_FINISH", 0.1)
    result = box.python().run(f"{SEND}send({header(value=1 << 20)!r})\n{then}", timeout=0.3)
    assert (result.status, result.state_lost) == (Status.TIMEOUT, True) and result.seconds < 30


def test_the_largest_answer_passes_and_any_start_of_it_waits(monkeypatch):
    images = [b"a" * (kernel.MOST_IMAGE_BYTES - 1), b"b", *[b""] * (kernel.MOST_IMAGES - 2)]
    value = "😀" * kernel.LONGEST_VALUE
    monkeypatch.setattr(kernel, "images", images)
    data = bytearray().join(kernel.answer(3, 255, value, 0.5))
    assert replies.parse(data, 3) == (255, 0.5, value, images)
    for length in [*range(40), *random.Random(0).sample(range(len(data)), 5), len(data) - 1]:
        assert replies.parse(data[:length], 3) is None


def test_a_value_may_be_empty_or_no_unicode(box):
    python = box.python()
    python.run("def shown(text): return type('T', (), {'__repr__': lambda self: text})()")
    assert [python.run(f"shown({text!r})").value for text in ("", "a\udc80\n")] == ["", "a?\n"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("time.sleep(0.1); 'x' * 500_000", Status.EXITED),
        ("time.sleep(0.1); print('x' * 500_000)", Status.EXITED),
        ("time.sleep(1.05)", Status.TIMEOUT),
    ],
)
def test_the_verdict_does_not_depend_on_a_busy_caller(box, code, status):
    python = box.python()
    python.run("import time")

    def hold_the_interpreter_lock():
        time.sleep(0.05)
        ctypes.PyDLL(None).usleep(1_200_000)

    busy = threading.Thread(target=hold_the_interpreter_lock)
    busy.start()
    result = python.run(code, timeout=1)
    busy.join()
    assert (result.status, result.state_lost) == (status, False)


@pytest.mark.parametrize("starts", [False, True], ids=["running", "starting"])
def test_an_interrupt_leaves_the_interpreter_usable(box, monkeypatch, starts):
    monkeypatch.setattr("jailer._sandbox.interpreter._TIME_TO_STOP", 0.2)
    python = box.python()
    before = python.close if starts else lambda: python.run("kept = 1")
    for place in interrupted(lambda: python.run("print(1); 2"), before=before, sample=5 if starts else 20):
        result = python.run("'kept' in vars()")
        assert result.ok and (starts or result.value == "True" or result.state_lost), place
        python.close()
        assert eventually(lambda: not out(box.run("pgrep -f 'jailer/ru[n]' || :"))), place


def test_an_interrupt_leaves_the_shell_usable(box):
    shell = box.shell()
    for place in interrupted(lambda: shell.run("A=2"), before=lambda: shell.run("cd /tmp; A=1"), sample=10):
        assert out(shell.run("echo $PWD $A")) in ("/tmp 1", "/tmp 2"), place


def test_a_shell_that_is_killed_while_it_saves_keeps_its_state(box):
    shell = box.shell()
    for value in "123":
        shell.run(f"A={value}")
        assert shell.run("A=lost; umask() { kill -9 $$; }").signal == 9
        assert shell.run("unset -f umask; echo $A").stdout == f"{value}\n" == shell.run("echo $A").stdout
