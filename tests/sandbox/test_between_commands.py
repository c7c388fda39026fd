"""Commands of one sandbox share a filter and may follow each other in a cgroup. Each keeps its own verdict."""

import os

import pytest
from leftovers import cgroups_of, eventually
from probes import CALL, out, spin, touch_memory

import jailer

REFUSED = ["unshare", "-U", "true"]


def targets(result):
    return [denial.target for denial in result.denials]


@pytest.mark.cgroup("pids")
@pytest.mark.guest
def test_init_loads_the_filter_once(box):
    def filters(pid):
        return int(out(box.run(["grep", "Seccomp_filters", f"/proc/{pid}/status"])).split()[1])

    outside = open("/proc/self/status").read().partition("Seccomp_filters:")[2].split()[0]  # noqa: SIM115
    assert [filters(1) for _ in range(3)] == [int(outside) + 1] * 3
    assert filters("self") - filters(1) == (box.enforced["pids"] == "cgroup2")


@pytest.mark.parametrize("profile", ["default", "strict"])
@pytest.mark.guest
def test_clone3_stays_refused(profile):
    code = f"{CALL}\nprint(call('syscall', 435, 0, 0))"
    with jailer.Sandbox(seccomp=profile) as box:
        assert out(box.run_python(code)) == out(jailer.run_python(code, seccomp=profile)) == "ENOSYS"


@pytest.mark.guest
def test_a_denial_goes_to_the_command_that_caused_it(box):
    with box.spawn("read _; unshare -U true; echo; read _") as other, box.spawn(["cat"]) as bystander:
        box.run("(while :; do chroot / true; sleep 0.01; done) >/dev/null 2>&1 &")
        assert targets(box.run(REFUSED)) == targets(box.run(REFUSED)) == ["unshare"]
        assert targets(box.run(["sleep", "0.2"])) == []
        other.stdin.close()
        bystander.stdin.close()
        assert (targets(other.wait()), targets(bystander.wait())) == (["unshare"], [])


def test_each_cell_hears_of_the_same_refused_call(box):
    python = box.python()
    python.run(CALL)
    kernel = python._kernel.execution
    with kernel.lock:  # as if each cell's reply were noticed before init's report
        kernel._events.unwatch(kernel._worker.socket.number)
    assert [targets(python.run("call('unshare', 0)")) for _ in range(5)] == [["unshare"]] * 5
    assert targets(python.run("pass")) == []
    with kernel.lock:
        kernel._send()


@pytest.mark.cgroup("pids")
def test_a_flood_that_no_one_reads_does_not_cost_the_exit(box, monkeypatch):
    from jailer._jail.commands.events import Events

    drive = Events.drive

    def late(self, *arguments):
        eventually(lambda: "done" in box_files(), 120)
        drive(self, *arguments)

    def box_files():
        return os.listdir(f"/proc/self/fd/{folder}")

    monkeypatch.setattr(Events, "drive", late)
    code = f"{CALL}\nfor _ in range(450): call('unshare', 0), call('setns', -1, 0)\nopen('/tmp/done', 'w'); os._exit(3)"
    with box._session.jail.instance.open_folder("/tmp") as folder:
        result = box.run(["python3", "-c", code])
    assert (result.status, result.exit_code, targets(result)) == ("exited", 3, ["unshare", "setns"])


def test_the_workload_cannot_stop_or_trace_init(box):
    code = f"{CALL}\nos.kill(1, 19); print(call('ptrace', 16, 1, 0, 0), attempt(open, '/proc/1/mem'))"
    assert out(box.run_python(code)) == "EPERM EACCES"
    assert out(box.run("echo next")) == "next"


@pytest.mark.cgroup("memory", "pids", "cpuacct")
@pytest.mark.guest
def test_usage_and_limits_are_each_commands_own():
    with jailer.Sandbox(memory="256M") as box:
        earlier = [
            lambda: box.run_python(spin(0.5)),
            lambda: box.run_python(touch_memory(100)),
            lambda: box.run("head -c 40M /dev/zero >/tmp/left"),
            lambda: box.run(["true"], memory="8M"),
            lambda: box.run_python(touch_memory(100), memory="32M"),
            lambda: box.run(["sleep", "30"], timeout=0.1),
        ]
        for command in earlier:
            command()
            usage = box.run(["true"]).usage
            assert usage.cpu_seconds < 0.4 and (usage.peak_memory or 0) < 8 << 20
            command()
            result = box.run(["sh", "-c", f'python3 -c "{touch_memory(50)}"; :'])
            assert (result.status, result.denials) == ("exited", [])


@pytest.mark.cgroup("pids")
@pytest.mark.guest
def test_a_cgroup_with_a_server_in_it_serves_no_other_command(box):
    pid = out(box.run("sleep 50 >/dev/null 2>&1 & echo $!"))
    for _ in range(3):
        assert box.run(["sleep", "30"], timeout=0.1).timed_out
    assert box.run(["kill", "-0", pid] if os.path.exists("/bin/kill") else f"kill -0 {pid}").ok


@pytest.mark.cgroup("pids")
def test_spent_cgroups_do_not_pile_up(box):
    for _ in range(30):
        box.run(["true"], memory="64M")

    def most():
        return max(sum(name.startswith("cmd-") for name in names) for _, names, _ in folders())

    def folders():
        return [row for top in cgroups_of(os.getpid()) for row in os.walk(top)]

    assert eventually(lambda: most() <= 6)


@pytest.mark.parametrize("profile", ["default", "strict"])
def test_the_filter_allows_all_that_init_does(tmp_path, profile):
    """Init answers the refused calls, so it would wait for ever on one of its own."""
    work, shared = tmp_path / "work", tmp_path / "shared"
    (work / "folder").mkdir(parents=True)
    shared.mkdir()
    (work / "folder/file").write_text("text")
    (work / "folder/file").chmod(0o6755)
    (work / "link").symlink_to("folder/file")
    os.link(work / "folder/file", work / "twin")
    options = {
        "workspace": work,
        "workspace_mode": "copy",
        "writable": [shared],
        "allow_hosts": ["good.test"],
    }
    with jailer.Sandbox(seccomp=profile, **options) as box:
        assert out(box.run("cat link twin")) == "texttext"
        assert box.spawn("tty", tty=True).wait().ok and box.run_python("pass").ok and box.forward(8000)
        box.pause()
        box.resume()
        assert box.run("sleep 30", timeout=0.1).timed_out


@pytest.mark.guest
def test_the_next_worker_is_no_process_while_the_workload_runs(box):
    count = "sleep 0.3; cat /proc/[0-9]*/comm | grep -c ^jail-"
    own = 1 if box.enforced["pids"].startswith("cgroup") else 2  # init, and the command's subreaper
    assert [int(out(box.run(count))) for _ in range(3)] == [own] * 3
    for _ in range(3):
        box.run("kill -STOP -1" if own == 1 else "true")
        assert out(box.run("echo next", timeout=30)) == "next"
