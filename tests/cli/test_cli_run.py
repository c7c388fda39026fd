import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cli.cli_rig import JAILER, PATIENCE, cli, started
from leftovers import cgroups_of, eventually, marker, processes_with

from jailer._cli import main
from jailer._jail.wire.init_process import InitProcess


def sh(script, *flags, **options):
    return cli("run", *flags, "--", "sh", "-c", script, **options)


def test_streams_and_exit_code_are_the_commands():
    done = sh("echo out; echo err >&2; exit 3")
    assert (done.returncode, done.stdout, done.stderr) == (3, "out\n", "err\n")


def test_what_follows_the_program_is_its_own():
    assert cli("run", "echo", "--json", "--", "-m").stdout == "--json -- -m\n"
    assert cli("run", "--read-only", "--", "echo", "--", "x").stdout == "-- x\n"


def test_binary_data_passes_whole_beyond_the_default_output_limit():
    data = random.Random(1).randbytes(20 << 20)
    done = cli("run", "--", "cat", input=data, text=False)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout == data


@pytest.mark.parametrize("flags", [(), ("--max-output", "none")])
def test_memory_stays_flat(flags):
    command = [*JAILER, "run", *flags, "--", "sh", "-c", "head -c 300000000 /dev/zero; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(300):
            assert len(process.stdout.read(10**6)) == 10**6
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert int(peak[1]) < 150_000


def test_nothing_is_lost_before_the_copying_begins():
    code = """import time; from jailer._cli import main, relay
start = relay._in_background; relay._in_background = lambda work: (time.sleep(0.2), start(work))
main("run head -c 20000000 /dev/zero".split())"""
    assert len(subprocess.check_output([sys.executable, "-c", code], stdin=subprocess.DEVNULL)) == 20_000_000


def test_output_and_input_flow_while_it_runs():
    with started("run", "--", "cat", stdin=subprocess.PIPE, bufsize=0) as process:
        for word in (b"one", b"two"):
            process.stdin.write(word)
            assert process.stdout.read(3) == word
        process.stdin.close()
        assert process.wait(PATIENCE) == 0


def test_an_input_that_stays_open_does_not_hold_it_up():
    with started("run", "--", "true", stdin=subprocess.PIPE) as process:
        assert process.wait(PATIENCE) == 0


def test_a_limit_keeps_the_head_and_the_tail():
    done = sh("printf start; seq 100000; printf final", "--max-output", "10")
    assert (done.returncode, done.stdout) == (0, "startfinal")
    assert "max_output=10B" in done.stderr
    assert sh("printf 12345678", "--max-output", "10").stdout == "12345678"
    done = sh("yes", "--max-output", "1k", "--kill-on-max-output")
    assert (done.returncode, len(done.stdout)) == (137, 1024)


@pytest.mark.parametrize(("flags", "code"), [((), 141), (("-t",), 129)])
def test_a_closed_stdout_ends_the_writer(flags, code):
    with started("run", *flags, "--", "yes") as process:
        process.stdout.read(2)
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (code, b"")


def test_a_closed_stdout_is_a_broken_pipe_to_the_writer_alone():
    with started("run", "--timeout", "20", "--", "sh", "-c", "trap '' PIPE; yes; exit 7") as process:
        process.stdout.read(2)
        process.stdout.close()
        assert process.wait(PATIENCE) == 7


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT])
def test_a_stuck_reader_does_not_stall_the_deadline(stderr):
    with started("run", "--timeout", "0.5", "--", "yes", stderr=stderr) as process:
        assert process.wait(PATIENCE) == 124


def test_a_late_reader_loses_nothing():
    seconds = marker()
    with started("run", "--", "sh", "-c", f"sleep {seconds} & read x; seq 200000", stdin=-1) as process:
        assert eventually(lambda: processes_with(seconds))
        process.stdin.close()
        assert eventually(lambda: not processes_with(seconds))
        assert process.stdout.read().split()[-1] == b"200000"
        assert process.wait(PATIENCE) == 0


def test_a_full_disk_is_a_failure():
    with open("/dev/full", "w") as full:
        done = sh("echo x", stdout=full)
    assert (done.returncode, done.stderr) == (
        125,
        "jailer: the command's stdout was lost: No space left on device\n",
    )


def test_missing_streams_are_not_taken_by_jailers_own_descriptors():
    assert (
        sh(
            "cat; seq 9999; seq 9999 >&2; exit 4", before=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
        ).returncode
        == 4
    )


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_signals_are_forwarded(name):
    script = f"trap 'echo caught; exit 9' {name}; echo ready; while :; do sleep 0.05; done"
    with started("run", "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(getattr(signal, f"SIG{name}"))
        assert (process.stdout.read(), process.wait(PATIENCE)) == (b"caught\n", 9)


def test_a_second_ctrl_c_kills():
    script = "trap 'echo no' INT; echo ready; while :; do sleep 0.05; done"
    with started("run", "--", "sh", "-c", script) as process:
        for line in (b"ready\n", b"no\n"):
            assert process.stdout.readline() == line
            process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 137
        assert not cgroups_of(process.pid)


def test_ctrl_z_stops_the_jail_too():
    with started("run", "--", "cat", stdin=subprocess.PIPE, bufsize=0, process_group=0) as process:

        def state():
            boxes = json.loads(cli("ps", "--json").stdout)["sandboxes"]
            return [box["paused"] for box in boxes if box["caller"] == process.pid and box["command"]]

        assert eventually(state) == [False]
        process.send_signal(signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        assert state() == [True]
        process.send_signal(signal.SIGCONT)
        assert process.communicate(b"on", PATIENCE) == (b"on", b"")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--timeout", "0.2", "--", "sleep", "50"], 124, "timeout of 0.2 s"),
        (["no-such-program"], 127, "was not found"),
        (["touch", "/file"], 1, "Only the workspace"),
        (["unshare", "--user", "true"], 1, "unshare was refused"),
        pytest.param(
            ["-m", "32m", "python3", "-c", "b'x' * (100 << 20)"], 137, "of memory", marks=pytest.mark.cgroup
        ),
    ],
)
def test_it_explains_when_the_jail_was_the_cause(arguments, code, words):
    done = cli("run", *arguments)
    assert done.returncode == code
    assert re.search(f"^jailer: .*{words}", done.stderr, re.MULTILINE)


def test_json():
    done = sh("cat; echo err >&2; exit 2", "--json", input="in")
    result = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (2, "")
    assert [result[key] for key in ("version", "status", "stdout", "stderr")] == [1, "exited", "in", "err\n"]


@pytest.mark.cgroup("memory", "pids", "cpu")
def test_a_hardened_docker_line(tmp_path):
    (tmp_path / "file").write_text("shared\n")
    flags = f"""--rm --network none --read-only --tmpfs /tmp:size=64m -m 512m --memory-swap 512m --cpus 1
        --pids-limit 128 --ulimit nofile=1024 --cap-drop ALL --security-opt no-new-privileges
        --user 10001:10001 -v {tmp_path}:/src:ro -w /src -e MODE=test"""
    done = sh("cat file; echo $MODE $(id -u) $(ulimit -n); test -w file", *flags.split())
    assert (done.returncode, done.stdout) == (1, "shared\ntest 10001 1024\n")


def test_network_flags_and_a_secret():
    pytest.importorskip("cryptography")
    code = """import os, sys, urllib.request as u
u.urlopen(u.Request(sys.argv[1], headers={"X-Key": os.environ["KEY"]})); print(os.environ["KEY"])"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        host = f"api.test:{server.getsockname()[1]}"
        flags = ["--allow-host", host, "--add-host", "api.test:127.0.0.1", "--secret", "KEY@api.test"]
        env = os.environ | {"KEY": "the-real-value"}
        with started("run", *flags, "python3", "-c", code, f"http://{host}/", env=env) as process:
            with server.accept()[0] as client:
                assert b"the-real-value" in client.recv(4096)
                client.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
            assert process.wait(PATIENCE) == 0
            assert b"the-real-value" not in process.stdout.read()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "old").write_text("old\n")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_workspace_ends_with_a_summary_and_stays_as_it_was(project):
    done = sh("rm old; touch \"$(printf 'a\\033[2Jb')\"", "--workspace", project)
    assert contents(project) == {"old": b"old\n"}
    assert "1 deleted: old" in done.stderr and "1 added" in done.stderr and "discarded" in done.stderr
    assert "\x1b" not in done.stderr


def test_the_diff_is_exact_when_piped(project):
    patch = sh("printf '\\033[2J\\377\\r\\n' > old", "--workspace", project, "--diff", text=False).stdout
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=project, check=True)
    assert contents(project) == {"old": b"\x1b[2J\xff\r\n"}


@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_apply_keeps_the_changes(project, mode):
    flags = ["--workspace", project, "--workspace-mode", mode, "--apply", "--diff", "--json"]
    done = sh("mv old new; exit 1", *flags)
    result = json.loads(done.stdout)
    assert (done.returncode, contents(project)) == (1, {"new": b"old\n"})
    assert result["applied"] and result["changes"]["added"] == ["new"] and "+old" in result["diff"]


def test_apply_keeps_nothing_of_a_command_that_was_cut_short(project):
    done = sh("echo half > old; kill -9 $$", "--workspace", project, "--apply")
    assert (done.returncode, contents(project)) == (137, {"old": b"old\n"})
    assert "cut short" in done.stderr


def test_a_jail_that_was_killed_still_tells_its_changes(project):
    done = sh(
        "rm old; unshare --user true; sleep 50", "--workspace", project, "--max-denials", "1", "--apply"
    )
    assert (done.returncode, contents(project)) == (137, {"old": b"old\n"})
    assert "max_denials=1" in done.stderr and "1 deleted: old" in done.stderr


def test_a_conflict_applies_nothing_and_saves_the_patch(project, tmp_path):
    command = ["sh", "-c", "echo jail > old; echo ready; cat"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with started("run", "--workspace", project, "--apply", *command, stdin=-1, env=env) as process:
        assert process.stdout.readline() == b"ready\n"
        (project / "old").write_text("host\n")
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, contents(project)) == (125, {"old": b"host\n"})
    (patch,) = tmp_path.glob("*.patch")
    assert patch.name.encode() in errors and "+jail" in patch.read_text()


def test_a_dry_run_starts_pulls_and_writes_nothing(project, tmp_path, monkeypatch, capsys, nothing_left):
    from jailer._images import pull

    monkeypatch.setattr(InitProcess, "launch", lambda *_: pytest.fail("a jail was started"))
    monkeypatch.setattr(pull, "pull_image", lambda *_: pytest.fail("an image was pulled"))
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    flags = f"--workspace {project} --audit {tmp_path}/audit --image registry.test/a --timeout 5 -e K=hush"
    assert main(["run", "--dry-run", *flags.split(), "--allow-host", "a.test", "--", "rm", "a b"]) == 0
    plan = capsys.readouterr().out
    for words in (
        "the image registry.test/a as the root",
        "seccomp filter default",
        "run rm 'a b'",
        "a.test",
    ):
        assert words in plan
    assert "timeout: 5 s" in plan and "hush" not in plan
    assert list(tmp_path.iterdir()) == [project]


@pytest.mark.parametrize(
    ("flags", "timeout"), [((), "60 s"), (("-t",), "none"), (("-t", "--timeout", "9"), "9 s")]
)
def test_a_terminal_has_no_timeout_unless_one_is_set(flags, timeout):
    assert f"  timeout: {timeout}\n" in cli("run", "--dry-run", *flags, sys.executable).stdout
