import contextlib
import fcntl
import os
import select
import signal
import termios

import pytest
from cli.cli_rig import PATIENCE, started


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (30, 100))
        self.seen = b""

    def run(self, *arguments):
        return started(
            "run",
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def type(self, keys):
        os.write(self.master, keys)

    def expect(self, text):
        """All that was shown up to the text."""
        while text not in self.seen:
            assert select.select([self.master], [], [], PATIENCE)[0], self.seen
            self.seen += os.read(self.master, 4096)
        before, _, self.seen = self.seen.partition(text)
        return before


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        terminal = Terminal()
        stack.callback(os.close, terminal.master)
        stack.callback(os.close, terminal.slave)
        yield terminal


def test_a_shell_is_usable(terminal):
    before = termios.tcgetattr(terminal.slave)
    with terminal.run("-it", "-e", "PS1=ready> ", "--", "bash", "--norc") as process:
        terminal.expect(b"ready> ")
        assert not termios.tcgetattr(terminal.slave)[3] & (termios.ICANON | termios.ECHO | termios.ISIG)
        terminal.type(b"stty size\r")
        terminal.expect(b"30 100")
        termios.tcsetwinsize(terminal.master, (41, 91))
        terminal.type(b"until stty size | grep ^41; do sleep 0.02; done\r")
        terminal.expect(b"41 91")
        for _ in range(2):  # each is for the job in the jail, and neither for jailer
            terminal.type(b"sh -c 'echo $((6 * 7))x; exec sleep 50'\r")
            terminal.expect(b"42x")
            terminal.type(b"\x03")
            terminal.expect(b"ready> ")
        terminal.type(b"exit 5\r")
        assert process.wait(PATIENCE) == 5
    assert termios.tcgetattr(terminal.slave) == before


@pytest.mark.parametrize("ending", ["timeout", "signal", "failure"])
def test_the_terminal_is_restored_however_it_ends(terminal, ending):
    before = termios.tcgetattr(terminal.slave)
    flags = {"timeout": ["--timeout", "0.3"], "signal": [], "failure": ["-w", "/nowhere"]}[ending]
    with terminal.run("-it", *flags, "--", "sh", "-c", "echo up; exec sleep 50") as process:
        if ending == "signal":
            terminal.expect(b"up")
            process.terminate()
        assert process.wait(PATIENCE) == {"timeout": 124, "signal": 143, "failure": 125}[ending]
    assert termios.tcgetattr(terminal.slave) == before


def test_without_t_the_jail_has_no_terminal_and_ctrl_c_ends_it(terminal):
    script = "test -t 0 || test -t 1 || (: </dev/tty) 2>/dev/null || echo none; exec sleep 50"
    with terminal.run("--", "sh", "-c", script) as process:
        terminal.expect(b"none")
        terminal.type(b"\x03")
        assert process.wait(PATIENCE) == 128 + signal.SIGINT


@pytest.mark.parametrize(("flags", "got"), [((), b"[]"), (("-i",), b"[typed]")])
def test_typing_reaches_the_jail_only_with_i(terminal, flags, got):
    terminal.type(b"typed\n")
    with terminal.run(*flags, "--", "sh", "-c", 'read line; echo "[$line]."') as process:
        assert terminal.expect(b".").endswith(got)
        assert process.wait(PATIENCE) == 0


def test_a_diff_puts_no_escape_on_a_terminal(terminal, tmp_path):
    script = r"printf '\033]0;title\007\302\233\r\n' > file"
    with terminal.run("--workspace", tmp_path, "--diff", "--", "sh", "-c", script) as process:
        shown = terminal.expect(b"discarded")
        assert process.wait(PATIENCE) == 0
    assert rb"+\x1b]0;title\x07\x9b\r" in shown and b"\x1b" not in shown
