"""However a jail ends, and whatever fails on the way, nothing is left."""

import concurrent.futures
import errno
import gc
import os
import random
import resource
import signal
import threading
import time

import pytest
from leftovers import cgroups_of, eventually, jails, marker, processes_with
from probes import caller, out

import jailer
from jailer._jail.setup import plan
from jailer._jail.setup.command_steps import CommandSteps
from jailer._jail.wire.steps import CWD, Steps

pytestmark = pytest.mark.guest
IN_GUEST = "JAILER_TEST_HOST" in os.environ


def failing(step):
    """In its place, and with its words: a step that always fails, with an error that has no remedy."""
    return Steps().about(step.says).do("MKDIR", CWD, "x" * 5000, 0)[0]


def test_each_step_of_the_set_up_fails_in_turn(tmp_path, monkeypatch, planned_anew):
    (tmp_path / "out").mkdir()
    (tmp_path / "work").mkdir()
    options = {"writable": [tmp_path / "out"], "workspace": tmp_path / "work", "workspace_mode": "ro"}
    planned, broken = plan.Plan.steps, {"at": None}

    def steps(self, tree):
        broken["steps"] = all_steps = planned(self, tree)
        if broken["at"] is not None:
            all_steps[broken["at"]] = failing(all_steps[broken["at"]])
        return all_steps

    monkeypatch.setattr(plan.Plan, "steps", steps)
    assert jailer.run(["true"], **options).ok
    for at in range(0, len(broken["steps"]), 9 if IN_GUEST else 1):
        broken["at"] = at
        with pytest.raises(jailer.SetupError) as caught:
            jailer.run(["touch", tmp_path / "out/ran"], **options)
        assert str(caught.value) == f"{broken['steps'][broken['at']].says}: file name too long"
        assert not (tmp_path / "out/ran").exists() and not jails()
        assert eventually(lambda: not cgroups_of(os.getpid()))


def test_no_step_fails_unnoticed(monkeypatch, either_start):
    planned, broken, plans = plan.Plan.steps, {"at": None}, []

    def steps(self, tree):
        plans.append(all_steps := planned(self, tree))
        if broken["at"] is not None:
            all_steps[broken["at"]] = failing(all_steps[broken["at"]])
        return all_steps

    monkeypatch.setattr(plan.Plan, "steps", steps)
    assert jailer.run(["true"]).ok
    for at in range(0, len(plans[0]), 41 if IN_GUEST else 1):
        broken["at"] = at
        with pytest.raises(jailer.SetupError, match="file name too long"):
            jailer.run(["true"])
        assert not jails() and eventually(lambda: not cgroups_of(os.getpid()))


@pytest.mark.parametrize("part", ["_worker", "execute"])
@pytest.mark.parametrize("options", [{}, {"max_denials": 9}], ids=["the filter is init's", "its own filter"])
def test_each_step_of_a_command_fails_in_turn(tmp_path, monkeypatch, planned_anew, part, options):
    original, broken = getattr(CommandSteps, part), {"at": None}

    def steps(*arguments):
        broken["steps"] = all_steps = original(*arguments)
        if broken["at"] is not None:
            all_steps[broken["at"]] = failing(all_steps[broken["at"]])
        return all_steps

    monkeypatch.setattr(CommandSteps, part, steps)
    assert jailer.run(["true"], **options).ok
    for at in range(len(broken["steps"])):
        broken["at"] = at
        with pytest.raises(jailer.SetupError, match=broken["steps"][broken["at"]].says):
            jailer.run(["touch", tmp_path / "ran"], writable=[tmp_path], **options)
        assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("paused", [False, True])
def test_a_killed_caller_takes_its_jail_along_and_the_next_run_sweeps(paused):
    seconds = marker()
    code = f"""
        box = jailer.Sandbox()
        box.run("setsid sleep {seconds} & until grep -qx sleep /proc/$!/comm; do :; done")
        if {paused}: box.pause()
        if os.fork() == 0:  # a fork that outlives it holds every socket open
            os.close(1); sys.stdin.read(); os._exit(0)
        print("ready", flush=True)
        time.sleep(60)
    """
    with caller(code, stdin=-1) as process, jailer.Sandbox() as bystander:
        process.stdout.readline()
        assert processes_with(seconds)
        process.kill()
        assert eventually(lambda: not processes_with(seconds))
        assert eventually(lambda: jailer.run(["true"]).ok and not cgroups_of(process.pid))
        assert bystander.run(["true"]).ok


def test_a_caller_killed_at_any_moment_leaves_nothing():
    seconds, dice, pids = marker(), random.Random(1), []
    code = f"""
        jailer.run(["true"])
        for _ in sys.stdin:
            if (pid := os.fork()) == 0:
                print(os.getpid(), flush=True)
                jailer.run(["sleep", "{seconds}"])
            os.waitpid(pid, 0)
    """
    with caller(code, stdin=-1) as process:
        for _ in range(8 if IN_GUEST else 60):
            print(file=process.stdin, flush=True)
            pids.append(int(process.stdout.readline()))
            time.sleep(dice.uniform(0, 0.3 if IN_GUEST else 0.012))
            os.kill(pids[-1], signal.SIGKILL)
    assert eventually(lambda: not processes_with(seconds))
    assert eventually(lambda: jailer.run(["true"]).ok and not any(map(cgroups_of, pids)))


def test_ctrl_c_ends_the_run():
    seconds = marker()
    code = f"""
        try:
            jailer.run(["sleep", "{seconds}"])
        except KeyboardInterrupt:
            print(open(f"/proc/self/task/{{os.getpid()}}/children").read() or "none left")
    """
    with caller(code, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        assert eventually(lambda: processes_with(seconds), 120)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "none left\n" and processes_with(seconds) == []


def test_an_interruption_at_any_moment_leaves_no_process():
    code = """
        import gc, random, signal
        def interrupt(*_): raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        started = time.monotonic(); jailer.run(["true"]); started = time.monotonic(); jailer.run(["true"])
        usual, dice = time.monotonic() - started, random.Random(2)
        for _ in range(ROUNDS):
            try:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, usual))
                jailer.run(["sleep", "50"])
            except KeyboardInterrupt:
                pass
        sys.path.insert(0, TESTS); import leftovers
        print(leftovers.children() | leftovers.jails() or "none left")
    """
    code = code.replace("TESTS", repr(os.path.dirname(os.path.dirname(__file__))))
    with caller(code.replace("ROUNDS", "15" if IN_GUEST else "300")) as process:
        assert process.stdout.read() == "none left\n"
        assert eventually(lambda: not cgroups_of(process.pid))


def test_a_jail_is_not_spared_by_the_oom_killer_because_its_caller_later_is():
    code = """
        def adjust(value):
            with open("/proc/self/oom_score_adj", "w") as file: file.write(value)
        seen = lambda: jailer.run(["cat", "/proc/self/oom_score_adj"]).stdout.strip()
        adjust("900"); seen(); seen()
        try: adjust("-500"); expected = "0"
        except PermissionError: adjust(expected := "800")  # without CAP_SYS_RESOURCE, it cannot be spared
        print({seen() for _ in range(3)} == {expected})
    """
    with caller(code) as process:
        assert process.stdout.read() == "True\n"


def test_a_sandbox_outlives_the_thread_that_opened_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(jailer.Sandbox()))
    thread.start()
    thread.join()
    with made[0] as box:
        assert out(box.run("sleep 0.1; echo alive")) == "alive"


def test_a_forgotten_sandbox_is_closed():
    jailer.Sandbox().run("sleep 50 &")
    gc.collect()
    assert eventually(lambda: not jails())
    with caller("box = jailer.Sandbox(); box.spawn('sleep 50')") as process:
        assert process.wait() == 0 and eventually(lambda: not cgroups_of(process.pid))


def test_a_fork_of_the_caller_leaves_its_parents_sandbox_alone():
    code = """
        box = jailer.Sandbox()
        box.run("echo kept >a")
        process = box.spawn("sleep 50")
        if os.fork() == 0:
            with process, box:
                try:
                    box.pause()
                except jailer.SandboxClosedError:
                    print(jailer.run("echo own").stdout, end="")
                sys.exit()
        os.wait()
        time.sleep(0.1)
        assert process.poll() is None
        print(box.read_file("a"), end="")
    """
    assert caller(code).communicate()[0] == "own\nkept\n"


def test_a_killed_init_gives_killed_results_and_a_closed_sandbox():
    with jailer.Sandbox() as box:
        process = box.spawn(["sleep", "50"])
        (init,) = jails()
        os.kill(init, signal.SIGKILL)
        assert (process.wait().status, process.wait().exit_code) == ("killed", 137)
        assert eventually(lambda: box.closed)
        with pytest.raises(jailer.SandboxClosedError):
            box.run("true")


def test_a_caller_with_no_standard_streams_that_ignores_its_jails():
    code = """
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        report = os.dup(1)
        os.closerange(0, 3)
        with jailer.Sandbox() as box:
            os.write(report, (jailer.run("cat", input="a").stdout + box.run("printf b").stdout).encode())
    """
    assert caller(code).communicate()[0] == "ab"


def test_many_threads():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        numbers = range(16 if IN_GUEST else 200)
        assert list(threads.map(lambda n: int(out(jailer.run(["echo", str(n)]))), numbers)) == list(numbers)


def test_running_out_of_descriptors_gives_a_clear_error():
    jailer.run("cat", input="")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken, failures = set(map(int, os.listdir("/proc/self/fd"))), []
    free = [fd for fd in range(1000) if fd not in taken]
    try:
        for spare in range(24):
            resource.setrlimit(resource.RLIMIT_NOFILE, (free[spare], hard))
            try:
                assert out(jailer.run("cat", input="a")) == "a"
            except jailer.SetupError as error:
                failures.append(str(error))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert 0 < len(failures) < 24
    assert all(os.strerror(errno.EMFILE).lower() in text and "ulimit -n" in text for text in failures), (
        failures
    )
