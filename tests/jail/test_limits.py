"""Each limit holds, and `enforced` tells how."""

import os
import warnings

import pytest
from host import cgroups
from leftovers import marker, processes_with
from probes import CALL, FORK_UNTIL_REFUSED, out, spin, touch_memory

import jailer
from jailer import Status
from jailer._jail.setup import enforcement, plan

pytestmark = pytest.mark.guest


@pytest.fixture
def no_cgroup(monkeypatch, planned_anew):
    monkeypatch.setattr(plan, "find_parent", lambda: None)
    monkeypatch.setattr(enforcement, "_warned", [])


def test_the_guest_has_the_cgroups_that_its_scenario_promises():
    scenario = os.environ.get("JAILER_TEST_HOST")
    parent = cgroups()
    expected = {"no-cgroup": "rlimit", None: f"cgroup{parent.version}" if parent.version else "rlimit"}
    result = jailer.run(["true"])
    assert result.enforced["memory"] == result.enforced["pids"] == expected.get(scenario, "cgroup2")
    assert result.enforced["cpus"] == result.enforced["cpu_time"] == "none"
    if scenario:
        assert parent.through_systemd == (scenario == "login")


@pytest.mark.cgroup
def test_memory():
    result = jailer.run_python(touch_memory(900), memory="256M")
    assert (result.status, result.exit_code) == (Status.OOM, 137)
    assert 200 << 20 < result.usage.peak_memory <= 257 << 20 and "memory=256M" in result.explain()


@pytest.mark.cgroup
def test_running_out_of_memory_ends_the_whole_tree():
    result = jailer.run(f'python3 -c "{touch_memory(300)}"; sleep 50; echo survived', memory="64M")
    assert (result.status, result.stdout) == (Status.OOM, "") and result.seconds < 40


@pytest.mark.cgroup
def test_files_in_memory_count():
    result = jailer.run("head -c 200M /dev/zero >/tmp/x", memory="32M", tmp_size=None)
    assert result.status is Status.OOM


@pytest.mark.cgroup
def test_pids():
    result = jailer.run_python(FORK_UNTIL_REFUSED, pids=32)
    assert out(result) == "31 EAGAIN"
    assert [(denial.kind, denial.target) for denial in result.denials] == [("limit", "pids")]


@pytest.mark.cgroup("cpu")
def test_cpus():
    result = jailer.run_python(spin(0.5), cpus=0.25)
    assert result.ok and result.usage.cpu_seconds / result.seconds < 0.33


@pytest.mark.cgroup("cpuacct")
def test_cpu_time_counts_the_whole_tree():
    result = jailer.run(
        "for i in 1 2 3 4; do (while ((SECONDS < 30)); do :; done) & done; wait", cpu_time=0.5
    )
    assert (result.status, result.exit_code) == (Status.CPU_TIME, 137)
    assert 0.5 <= result.usage.cpu_seconds < 1.9
    assert jailer.run("sleep 0.7", cpu_time=0.5).ok


@pytest.mark.cgroup("memory", "pids", "cpu")
def test_programs_can_read_their_limits_but_not_change_them():
    script = """cd /sys/fs/cgroup; shopt -s nullglob; echo $OMP_NUM_THREADS
        cat memory.ma[x] */memory.limit_in_bytes pids.ma[x] pids/pids.ma[x] | uniq
        for file in $(find . -name pids.max -o -name cgroup.procs); do echo 99 >$file && echo changed; done
        cut -d: -f3 /proc/self/cgroup | sort -u"""
    result = jailer.run(script, memory="100M", pids=20, cpus=1)
    assert out(result).split() == ["1", str(100 << 20), "20", "/"]


def test_timeout_keeps_the_output_and_leaves_nothing_alive():
    seconds = marker()
    result = jailer.run(f"setsid sleep {seconds} & echo hi; sleep {seconds}", timeout=1)
    assert (result.status, result.exit_code, result.stdout) == (Status.TIMEOUT, 124, "hi\n")
    assert result.timed_out and 1 <= result.seconds < 30 and processes_with(seconds) == []


def test_a_one_off_run_does_not_wait_for_the_background():
    seconds = marker()
    result = jailer.run(f"sleep {seconds} &")
    assert result.ok and result.seconds < 30 and processes_with(seconds) == []


def test_per_process_limits():
    script = "ulimit -n; ulimit -Hn; ulimit -s; ulimit -f; ulimit -n 51 || echo refused"
    result = jailer.run(script, open_files=50, stack="2M", file_size="3K")
    assert out(result).split() == ["50", "50", "2048", "3", "refused"]


def test_file_size():
    result = jailer.run(["dd", "if=/dev/zero", "of=x", "bs=1M", "count=2"], file_size="1M")
    assert result.status is Status.SIGNALED and [denial.target for denial in result.denials] == ["file_size"]


@pytest.mark.parametrize(
    ("limit", "first", "second"),
    [("tmp_size", "/tmp", "/dev/shm"), ("tmp_size", "/var/tmp", "/tmp"), ("disk", ".", "~")],
)
def test_room_is_shared_and_bounded(limit, first, second):
    script = f"head -c 600K /dev/zero >{first}/a && echo one; head -c 600K /dev/zero >{second}/b && echo two"
    result = jailer.run(script, **{limit: "1M"})
    assert result.stdout == "one\n" and "No space left" in result.stderr


@pytest.mark.parametrize(("limit", "folder"), [("tmp_size", "/tmp"), ("disk", ".")])
def test_inodes_are_bounded(limit, folder):
    result = jailer.run(f"for ((i = 0; i < 2000; i++)); do : >{folder}/$i || exit; done", **{limit: "64K"})
    assert "No space left" in result.stderr


def test_tmp_exec():
    script = "for d in /tmp /var/tmp /dev/shm .; do cp /bin/true $d/t; $d/t 2>/dev/null; echo $?; done"
    assert out(jailer.run(script, tmp_exec=False)).split() == ["126", "126", "126", "0"]
    assert out(jailer.run(script)).split() == ["0"] * 4


@pytest.mark.cgroup("memory", "pids", "cpu")
def test_the_strict_policy():
    code = (
        CALL
        + "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE), call('ptrace', -1, 0, 0, 0))"
    )
    result = jailer.run_python(code, policy="strict")
    assert out(result) == "(64, 64) EPERM" and result.enforced["cpus"].startswith("cgroup")


@pytest.mark.parametrize("option", [{"memory": "1G"}, {"pids": 9}, {"cpus": 1}, {"cpu_time": 1}])
def test_a_limit_that_was_set_and_cannot_be_enforced_raises(no_cgroup, option):
    with pytest.raises(jailer.UnsupportedError, match=f"^{next(iter(option))} .*systemd-run.*allow_weaker"):
        jailer.run(["true"], **option)


def test_default_limits_fall_back_with_one_warning(no_cgroup):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [jailer.run("ulimit -d; ulimit -v") for _ in range(2)]
    assert [(warning.category, warning.filename) for warning in caught] == [
        (jailer.WeakerIsolationWarning, __file__)
    ]
    assert out(results[0]).split() == [str(2 << 20), "unlimited"]
    assert (results[0].enforced["memory"], results[0].usage) == ("rlimit", jailer.Usage(None, None))


def test_the_fallbacks_hold(no_cgroup):
    weaker = {"allow_weaker": ["memory", "pids", "cpus", "cpu_time"]}
    assert "MemoryError" in jailer.run_python(touch_memory(300), memory="64M", **weaker).stderr
    assert out(jailer.run_python(FORK_UNTIL_REFUSED, pids=8, **weaker)) == "7 EAGAIN"
    result = jailer.run_python(spin(20), cpu_time=1, cpus=1, **weaker)
    assert result.status is Status.CPU_TIME
    assert (result.enforced["cpu_time"], result.enforced["cpus"]) == ("rlimit", "none")


def test_a_named_cgroup_that_cannot_serve_raises(monkeypatch):
    monkeypatch.setenv("JAILER_CGROUP", "no/such/cgroup")
    with pytest.raises(jailer.UnsupportedError, match="JAILER_CGROUP=no/such/cgroup"):
        jailer.run(["true"])


def test_a_named_cgroup_is_the_parent(monkeypatch):
    parent = cgroups()
    if parent.version != 2 or parent.through_systemd or "JAILER_TEST_HOST" not in os.environ:
        pytest.skip("needs a cgroup v2 subtree of its own, as in the guest")
    folder = f"{parent.folders['memory']}/named-{os.getpid()}"
    os.mkdir(folder)
    try:
        monkeypatch.setenv("JAILER_CGROUP", folder)
        with jailer.Sandbox() as box:
            assert any(name.endswith(box.id) for name in os.listdir(folder))
    finally:
        os.rmdir(folder)
