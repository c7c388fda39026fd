"""Commands in a sandbox that lasts: each has its own deadline, usage and verdict."""

import concurrent.futures
import threading
import time

import pytest
from leftovers import eventually, marker, processes_with
from probes import CALL, FORK_UNTIL_REFUSED, out, spin, touch_memory

import jailer
from jailer import Status

pytestmark = pytest.mark.guest


def test_files_and_servers_last(box):
    seconds = marker()
    assert box.run(f"echo kept >a; sleep {seconds} &").seconds < 30
    assert out(box.run("cat a")) == "kept" and eventually(lambda: processes_with(seconds))
    box.close()
    box.close()
    assert processes_with(seconds) == [] and box.closed
    with pytest.raises(jailer.SandboxClosedError):
        box.run("true")


def test_the_background_may_go_on_writing_and_is_still_refused(box):
    code = CALL + "import time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    code += (
        "print('x' * 1_000_000, flush=True); open('t', 'w').write(call('unshare', 0)); os.rename('t', 'done')"
    )
    box.run("python3 late.py &", files={"late.py": code})
    assert out(box.run("touch go; until [ -e done ]; do sleep 0.02; done; cat done")) == "EPERM"


def test_a_timeout_ends_that_commands_tree_and_nothing_else(box):
    server, escapee = marker(), marker()
    box.run(f"sleep {server} &")
    result = box.run(f"(setsid sleep {escapee} &); echo hi; sleep 50", timeout=2)
    assert (result.status, result.stdout) == (Status.TIMEOUT, "hi\n")
    assert processes_with(escapee) == [] and processes_with(server)


def test_a_timeout_outruns_a_chain_of_forks(box):
    name = marker()
    code = "import os, time\nend = time.time() + 40\nif os.fork(): time.sleep(40)\n"
    code += "while time.time() < end:\n    if os.fork(): os._exit(0)\n    os.setsid(); time.sleep(0.002)"
    assert box.run(["python3", "-c", code, name], timeout=2).timed_out
    assert processes_with(name) == [] and box.run("true").ok


@pytest.mark.cgroup
@pytest.mark.parametrize("lower", [{}, {"memory": "48M"}])
def test_running_out_of_memory_spares_the_servers(lower):
    with jailer.Sandbox(memory="128M") as box:
        server, sibling = box.spawn(["sleep", "99"]), marker()
        result = box.run(
            f'sleep {sibling} & python3 -c "{touch_memory(100 if lower else 400)}"; wait', **lower
        )
        assert result.status is Status.OOM and processes_with(sibling) == []
        assert server.poll() is None and box.run("true").ok


@pytest.mark.cgroup("cpuacct", "memory")
def test_usage_and_cpu_time_are_each_commands_own(box):
    busy, idle = box.run_python(f"{touch_memory(60)}\n{spin(0.8)}"), box.run(["true"], cpu_time=0.5)
    assert busy.usage.cpu_seconds >= 0.8 and busy.usage.peak_memory > 60 << 20
    assert idle.ok and idle.usage.cpu_seconds < 0.5 and idle.usage.peak_memory < 10 << 20
    assert box.run_python(spin(30), cpu_time=0.3).status is Status.CPU_TIME


@pytest.mark.cgroup
def test_pids_is_not_spent_on_jailers_own_processes():
    with jailer.Sandbox(pids=16) as box:
        box.run("true")
        result = box.run_python(FORK_UNTIL_REFUSED + "os.kill(-1, 9)")
        assert out(result) == "15 EAGAIN" and result.denials[0].target == "pids"
        assert box.run("true").denials == []


def test_a_command_that_kills_everything_does_not_harm_the_next(box):
    for _ in range(3):
        box.run("sleep 9 & kill -9 -1")
        assert box.run("true").ok


def test_commands_overlap(box):
    box.run("mkfifo meeting")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        slow = threads.submit(box.run, "sleep 50", timeout=0.5)
        reader = threads.submit(box.run, "cat meeting")
        assert box.run("echo met >meeting").ok
    assert out(reader.result()) == "met" and slow.result().timed_out


def test_overrides_last_for_one_command():
    with jailer.Sandbox(env={"A": "1", "B": "1"}, timeout=0.3) as box:
        assert (
            out(box.run("sleep 0.5; echo $A$B; pwd", env={"B": "2"}, cwd="/tmp", timeout=None)) == "12\n/tmp"
        )
        assert out(box.run("echo $A$B; pwd", timeout=30)) == "11\n/workspace"
        assert box.run("sleep 9").timed_out


def test_closing_ends_a_command_of_another_thread(box):
    seconds = marker()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(box.run, ["sleep", seconds])
        assert eventually(lambda: processes_with(seconds))
        box.close()
    assert running.result().status is Status.KILLED and "closed" in running.result().explain()


def test_pause_stops_the_processes_and_the_deadlines(box):
    process = box.spawn("for ((i = 0; i < 2000; i++)); do echo; read -t 0.005; done", timeout=2)
    assert eventually(process.output)
    box.pause()
    time.sleep(0.2)
    printed = process.output()
    with pytest.raises(jailer.PolicyError, match="paused"):
        box.run("true")
    time.sleep(2.1)
    assert process.output() == printed and process.poll() is None
    box.resume()
    result = process.wait()
    assert result.timed_out and len(result.stdout) > len(printed)
    box.spawn("sleep 50")
    box.pause()  # and the fixture closes it as it is


def test_an_idle_sandbox_has_no_thread(box):
    before = set(threading.enumerate())
    box.run("true")
    box.spawn("true").wait()
    assert eventually(lambda: set(threading.enumerate()) <= before)


def test_killing_its_parent_does_not_free_a_command_from_its_timeout(box):
    seconds = marker()
    assert not box.run(f"kill -9 $PPID; exec sleep {seconds}", timeout=1).ok
    assert eventually(lambda: not processes_with(seconds))
