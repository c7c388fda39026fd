"""shell() and python() keep their state."""

import shutil

import pytest
from probes import needs, out, touch_memory

import jailer
from jailer import Status


def test_a_shell_keeps_its_folder_variables_and_functions(box):
    shell = box.shell()
    first = "mkdir 'a b'; cd 'a b'; export A=$'1\\n2'; B=(x y); f() { echo f; }; alias g='echo g'; unset LANG; exit 3"
    assert shell.run(first).exit_code == 3
    result = shell.run('pwd; printenv A; echo "${B[1]}$LANG"; f; g; cd - >/dev/null; pwd')
    assert (out(result), result.stderr) == ("/workspace/a b\n1\n2\ny\nf\ng\n/workspace", "")
    assert out(box.shell().run("echo [$A]")) == out(box.run("echo [$A]")) == "[]"


def test_a_shell_survives_a_timeout_and_bad_commands(box):
    shell = box.shell()
    shell.run("cd /tmp; export A=1")
    assert shell.run("A=2; sleep 50", timeout=0.2).timed_out
    assert shell.run("if then").exit_code == 2
    assert shell.run("set -euC; IFS=:; false").exit_code == 1
    assert out(shell.run("cat; echo $A $PWD", input="in ")) == "in 1 /tmp"


def test_a_shell_saves_even_if_the_command_takes_the_exit_trap(box):
    shell = box.shell()
    assert out(shell.run("trap 'echo bye' EXIT; cd /tmp")) == "bye"
    assert out(shell.run("pwd")) == "/tmp"


def test_a_shell_says_when_its_state_is_lost():
    with jailer.Sandbox(tmp_size="64K") as box:
        shell = box.shell()
        shell.run("export A=1; head -c 1M /dev/zero >/tmp/full")
        assert "state of this shell was lost" in shell.run("rm /tmp/full").stderr
        assert shell.run("true").stderr == ""


@needs("busybox")
def test_a_shell_without_bash(tmp_path):
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), tmp_path / "bin/sh")
    with jailer.Sandbox(rootfs=tmp_path) as box:
        shell = box.shell()
        shell.run("cd /tmp; export A='x y'")
        assert out(shell.run("echo $A $PWD")) == "x y /tmp"


def test_python_keeps_variables_and_gives_the_last_value(box):
    python = box.python()
    assert python.run("x = 41; print('a')").value is None
    result = python.run("import sys; print('b'); print('c', file=sys.stderr)\nx + 1")
    assert (result.value, result.stdout, result.stderr, result.state_lost) == ("42", "b\n", "c\n", False)
    box.write_file("helper.py", "NAME = __name__")
    assert python.run("import helper; helper.NAME, __name__").value == "('helper', '__main__')"


@pytest.mark.parametrize(
    ("code", "exit_code", "words"),
    [("x = 2\n1 / 0", 1, "1 / 0"), ("x = 2; raise SystemExit(3)", 3, ""), ("x = 2; input()", 1, "EOFError")],
)
def test_python_survives_errors(box, code, exit_code, words):
    python = box.python()
    result = python.run(code)
    assert result.exit_code == exit_code and words in result.stderr and "kernel" not in result.stderr
    assert "SyntaxError" in python.run("def").stderr and python.run("x").value == "2"


def test_python_survives_a_timeout(box):
    python = box.python()
    python.run("x = 1")
    result = python.run("while True: pass", timeout=0.2)
    assert (result.status, result.state_lost) == (Status.TIMEOUT, False)
    assert python.run("x").value == "1"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(50)", "timeout"),
        ("import os; os._exit(5)", "exited"),
        ("import os; [os.write(fd, b'\\x80\\x04junk\\n') for fd in (4,)]", "killed"),
        pytest.param(touch_memory(400), "oom", marks=pytest.mark.cgroup),
    ],
)
def test_python_says_when_its_state_is_lost(code, status):
    with jailer.Sandbox(memory="128M", allow_weaker=["memory"]) as box:
        python = box.python()
        python.run("x = 1")
        result = python.run(code, timeout=3)
        assert (result.status, result.state_lost) == (
            status,
            True,
        ) and "variables are lost" in result.explain()
        assert "NameError" in python.run("x").stderr


def test_python_returns_figures(box):
    python = box.python()
    result = python.run("import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show(); plt.bar([1], [2]);")
    assert [image[:4] for image in result.images] == [b"\x89PNG"] * 2 and result.stderr == ""
    assert python.run("1").images == []
