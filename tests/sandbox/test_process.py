"""spawn, and the ways to reach a server."""

import concurrent.futures
import hashlib
import signal
import socket
import sys

import pytest
from host import HAS_IPV6
from leftovers import eventually, marker, processes_with
from probes import out

import jailer


def test_a_conversation(box):
    process = box.spawn(["cat"])
    for line in ("é\n", b"two\n"):
        process.stdin.write(line)
        assert process.stdout.readline() == (line if isinstance(line, str) else line.decode())
    assert process.poll() is None and process.output() == "é\ntwo\n"
    process.stdin.close()
    assert process.stdout.read() == "" and process.wait().stdout == "é\ntwo\n"
    with pytest.raises(BrokenPipeError):
        process.stdin.write("late")


def test_lines_of_both_streams(box):
    process = box.spawn("echo a; echo b >&2; printf c")
    assert (list(process.stdout), list(process.stderr)) == (["a\n", "c"], ["b\n"])


def test_a_character_split_between_reads_stays_whole(box):
    reader = box.spawn("printf aé").stdout
    assert [reader.read(1) for _ in range(3)] == ["a", "é", ""]


def test_a_stream_loses_nothing_however_small_max_output_is():
    with jailer.Sandbox(max_output="1K") as box:
        process = box.spawn("echo; read; seq 5000000", text=False)
        process.stdout.readline()
        process.stdin.write("\n")
        digest = hashlib.md5()
        while chunk := process.stdout.read(1 << 16):
            digest.update(chunk)
        assert process.wait().truncated
        assert out(box.run("seq 5000000 | md5sum")).startswith(digest.hexdigest())


def test_output_that_no_one_reads_is_bounded_and_blocks_nothing():
    with jailer.Sandbox(max_output="4K") as box:
        process = box.spawn("head -c 100M /dev/zero; echo end")
        assert process.wait(60).ok and len(process.output()) <= 4096 and process.output().endswith("end\n")


def test_a_write_to_a_process_that_ends_without_reading(box):
    with pytest.raises(BrokenPipeError):
        box.spawn("sleep 0.1").stdin.write(bytes(1 << 20))


def test_wait_signals_and_kill():
    with jailer.Sandbox(timeout=0.1) as box:
        process = box.spawn("trap 'echo caught; exit 3' USR1; echo; sleep 50 & wait")
        process.stdout.readline()
        with pytest.raises(TimeoutError):
            process.wait(0.3)
        process.send_signal(signal.SIGUSR1)
        assert (process.wait().exit_code, process.output()) == (3, "\ncaught\n")
        seconds = marker()
        with box.spawn(f"setsid sleep {seconds} & wait") as process:
            assert eventually(lambda: processes_with(seconds))
        assert process.wait().status == "killed" and processes_with(seconds) == []
        assert box.spawn(["no-such-program"]).wait().exit_code == 127


def test_a_terminal(box):
    process = box.spawn(["bash", "--norc"], tty=True, size=(30, 100))
    process.stdin.write("stty size; tty; echo $TERM\n")
    assert eventually(lambda: "30 100\r\n/dev/pts/0\r\nxterm-256color" in process.output())
    process.resize(40, 120)
    process.stdin.write("stty size; sh -c 'echo go$((1+1)); exec sleep 50'\n")
    assert eventually(lambda: "40 120\r\ngo2" in process.output())
    process.stdin.write("\x03")
    assert eventually(lambda: "^C" in process.output())
    process.stdin.write("exit 4\n")
    assert process.wait(30).exit_code == 4 and "job control" not in process.output()


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1"])
def test_forward_reaches_a_server_in_the_jail(box, address):
    code = f"""
import socket
server = socket.create_server(({address!r}, 8123), family=socket.AF_INET6 if ":" in {address!r} else socket.AF_INET)
client = server.accept()[0]
client.sendall(client.makefile("rb").read().upper())
"""
    if address == "::1" and not HAS_IPV6:
        pytest.skip("this kernel has no IPv6")
    box.spawn(["python3", "-c", code])
    box.wait_for_port(8123)
    host, port = box.forward(8123)
    assert host == "127.0.0.1" and box.forward(8123) == (host, port)
    with socket.create_connection((host, port)) as client, client.makefile("rb") as reply:
        client.sendall(b"a" * 1_000_000)
        client.shutdown(socket.SHUT_WR)
        assert reply.read() == b"A" * 1_000_000
    box.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, port))


def test_a_port_where_nothing_listens(box):
    with pytest.raises(TimeoutError, match="port 8123"):
        box.wait_for_port(8123, timeout=0.1)
    with socket.create_connection(box.forward(8123)) as client:
        assert client.recv(1) == b""


def test_with_stream_a_late_reader_loses_nothing():
    with jailer.Sandbox(max_output="1K") as box:
        process = box.spawn("head -c 1M /dev/zero", text=False, stream=True)
        process.wait()
        assert len(process.stdout.read()) == 1 << 20


def test_closing_a_reader_breaks_the_pipe(box):
    process = box.spawn(["yes"], timeout=30)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait().signal == signal.SIGPIPE


def test_a_missing_folder_raises_at_once(box):
    with pytest.raises(jailer.PolicyError, match="cwd"):
        box.spawn(["true"], cwd="missing")
    assert box.spawn(["pwd"], cwd="/tmp").stdout.read() == "/tmp\n"


def test_a_write_to_a_live_process_that_closed_its_input(box):
    with box.spawn("exec <&-; sleep 50") as process:
        with pytest.raises(BrokenPipeError):
            process.stdin.write(bytes(1 << 20))
        assert process.poll() is None


def test_overlapping_commands_get_all_of_their_input(box):
    """A descriptor's number is reused at once, and an event of its last owner must not reach the next."""

    def count(_):
        return box.spawn(["wc", "-c"], input=bytes(200_000), timeout=30).wait().stdout

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert set(threads.map(count, range(800))) == {"200000\n"}
    finally:
        sys.setswitchinterval(usual)


def test_closing_a_terminals_reader_hangs_up(box):
    process = box.spawn(["yes"], tty=True, timeout=30)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait().signal == signal.SIGHUP
