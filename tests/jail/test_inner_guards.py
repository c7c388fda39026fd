"""Guards that stand behind others, so that only a direct look shows whether they are there."""

import os
import signal
import time
from pathlib import Path

import pytest
from host import cgroups
from leftovers import eventually
from probes import caller, in_own_mounts, out

import jailer
from jailer import Mount
from jailer._host.cgroups import command
from jailer._jail.setup import plan
from jailer._jail.wire.init_process import InitProcess
from jailer._jail.wire.steps import CWD, Steps


def mount_flags(**options):
    rows = out(jailer.run(["cat", "/proc/self/mountinfo"], **options)).splitlines()
    return {row.split()[4]: set(row.split()[5].split(",")) for row in rows}


def test_devices_work_only_in_dev():
    flags = mount_flags()
    assert [p for p in flags if "nodev" not in flags[p] and not p.startswith(("/dev/", "/proc/"))] == []


def test_the_kernels_knobs_are_read_only():
    flags = mount_flags()
    for point in ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"):
        assert not os.path.exists(point) or "ro" in flags.get(point, ())


def test_a_writable_folder_is_nosuid_and_nodev(tmp_path):
    said = in_own_mounts(f"""
        subprocess.run(["mount", "-t", "tmpfs", "-o", "suid,dev", "x", "{tmp_path}"], check=True)
        print(jailer.run("grep ' /d ' /proc/self/mounts", writable=[jailer.Mount("{tmp_path}", "/d")]).stdout)
    """)
    assert {"nosuid", "nodev"} <= set(said.split()[3].split(","))


@pytest.mark.parametrize("place", ["system", "shared"])
def test_a_later_mount_of_the_host_does_not_reach_the_jail(tmp_path, place):
    (tmp_path / "inner").mkdir()
    point = "/usr/share" if place == "system" else tmp_path / "inner"
    said = in_own_mounts(f"""
        subprocess.run(["mount", "--make-rshared", "/"], check=True)
        with jailer.Sandbox(writable=["{tmp_path}"]) as box:
            subprocess.run(["mount", "-t", "tmpfs", "latecomer", "{point}"], check=True)
            print("latecomer" in open("/proc/self/mounts").read(), "latecomer" in box.read_file("/proc/1/mounts"))
    """)
    assert said == "True False"


def test_a_link_on_the_way_to_a_mount_point_is_refused_as_a_link(tmp_path):
    work, other = tmp_path / "work", tmp_path / "other"
    (work / "real/point").mkdir(parents=True)
    other.mkdir()
    (work / "link").symlink_to("real")
    with pytest.raises(jailer.PolicyError, match="a link is in the way"):
        jailer.run(
            ["true"], workspace=work, workspace_mode="rw", read_only=[Mount(other, work / "link/point")]
        )


def test_a_link_that_appears_in_a_shared_path_after_planning_is_refused(tmp_path, monkeypatch, either_start):
    for name in ("meant", "other"):
        (tmp_path / name / "data").mkdir(parents=True)
    planned = plan.Plan.steps

    def steps(self, tree):
        (tmp_path / "meant").rename(tmp_path / "moved")
        (tmp_path / "meant").symlink_to("other")
        return planned(self, tree)

    monkeypatch.setattr(plan.Plan, "steps", steps)
    with pytest.raises(jailer.PolicyError, match="a link is in the way"):
        jailer.run(["true"], writable=[Mount(tmp_path / "meant/data", "/d")])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can drop its groups")
def test_the_groups_of_root_are_dropped():
    code = """
        ask = "import os; print(os.getgroups())"
        with jailer.Pool(1, preload=["json"]) as pool:
            print(os.getgroups(), jailer.run_python(ask).stdout, pool.run_python(ask).stdout)
    """
    assert caller(code, extra_groups=[4242]).communicate()[0].split() == ["[4242]", "[]", "[]"]


@pytest.mark.cgroup("pids")
def test_forks_are_stopped_before_a_tree_is_killed_one_by_one(box, monkeypatch):
    if cgroups().version != 1:
        pytest.skip("cgroup v2 kills a whole tree at once")
    kill, limits = command.kill_listed, []

    def watched(listing):
        limits.append(Path(listing).with_name("pids.max").read_text().strip())
        return kill(listing)

    monkeypatch.setattr(command, "kill_listed", watched)
    assert box.run(["sleep", "30"], timeout=0.1).timed_out
    assert set(limits) == {"0"}


@pytest.mark.cgroup("pids")
def test_a_killed_shell_does_not_outlive_its_children(box, monkeypatch):
    send = signal.pidfd_send_signal
    monkeypatch.setattr(signal, "pidfd_send_signal", lambda *given: (send(*given), time.sleep(0.02)))
    result = box.run("for n in $(seq 9); do sleep 30 & done; wait -n; echo went on", timeout=0.5)
    assert (result.timed_out, result.stdout) == (True, "")


def test_init_exits_by_itself_when_its_plan_fails(monkeypatch, either_start):
    planned, wait, exited = plan.Plan.steps, InitProcess.wait_until_ready, []

    def steps(self, tree):
        all_steps = planned(self, tree)
        all_steps[-1:-1] = Steps().about("fail").do("MKDIR", CWD, "x" * 5000, 0)
        return all_steps

    def watched(self):
        exited.append(eventually(lambda: not self.is_alive()))
        wait(self)

    monkeypatch.setattr(plan.Plan, "steps", steps)
    monkeypatch.setattr(InitProcess, "wait_until_ready", watched)
    with pytest.raises(jailer.SetupError, match="fail: file name too long"):
        jailer.run(["true"])
    assert exited == [True]
