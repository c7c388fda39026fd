"""Under a real systemd, jails' cgroups lie in a delegated subtree, and a reload does them no harm."""

import json
import os
import pwd
import re
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.guest,
    pytest.mark.skipif(
        os.environ.get("JAILER_TEST_HOST") != "system", reason="needs the guest's system scenario"
    ),
]

# For each line that it reads, this opens a jail and says where that is. The pool starts a lasting launcher.
CALLER = """
import glob, json, sys, jailer
for line in sys.stdin:
    if line == "pool\\n":
        with jailer.Pool(size=1, cpus=0.5) as pool:
            assert pool.run("cat /sys/fs/cgroup/cpu.max").stdout == "50000 100000\\n"
    with jailer.Sandbox(cpus=0.5, memory="64M") as box:
        limits = box.run("cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/memory.max").stdout.split()
        (folder,) = glob.glob(f"/sys/fs/cgroup/**/jailer-*-{box.id}*/", recursive=True)
    print(json.dumps([folder.removeprefix("/sys/fs/cgroup"), limits]), flush=True)
"""
JAIL = r"jailer-[-0-9a-f]+"
IN_A_SCOPE = rf"(jailer-launcher-\w+\.scope/{JAIL}|{JAIL}\.scope)/"
SERVICE = [
    "systemd-run",
    "--quiet",
    "--pipe",
    "--wait",
    "--collect",
    "--same-dir",
    "--property=RuntimeMaxSec=600",
]


def places(before, reload=("systemctl", "daemon-reload")):
    """Where a caller's jails are, before and after each of two reloads."""
    found = []
    with subprocess.Popen([*before, sys.executable, "-c", CALLER], stdin=-1, stdout=-1, text=True) as caller:
        for line in ("first", "pool", "last"):
            if found:
                subprocess.run(reload, check=True)
            print(line, file=caller.stdin, flush=True)
            folder, limits = json.loads(caller.stdout.readline())
            assert limits == ["50000", "100000", str(64 << 20)]
            found.append(folder)
    assert caller.returncode == 0
    return found


def assert_all_match(pattern, folders):
    assert [folder for folder in folders if not re.fullmatch(pattern, folder)] == []


def test_a_service_with_a_user_and_delegation():
    """Its main command can start although the command before it has used jails."""
    before = f"""--property=ExecStartPre={sys.executable} -c "import jailer; jailer.run('true', cpus=1)" """
    unit = [*SERVICE, "--unit=users", f"--uid={os.environ['USER']}", "--property=Delegate=yes", before]
    assert_all_match(rf"/system\.slice/users\.service/{JAIL}/", places(unit))


def test_a_service_of_root_with_delegation():
    unit = [*SERVICE, "--unit=roots", "--property=Delegate=yes"]
    assert_all_match(rf"/system\.slice/roots\.service/{JAIL}/", places(unit))


def test_root_without_delegation_gets_scopes_in_its_own_slice():
    assert_all_match(rf"/work\.slice/{IN_A_SCOPE}", places([*SERVICE, "--slice=work.slice"]))


def test_a_desktop_program_gets_scopes():
    user = pwd.getpwnam(os.environ["USER"])
    subprocess.run(["systemctl", "start", f"user@{user.pw_uid}.service"], check=True)
    as_user = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    as_user += ["env", f"XDG_RUNTIME_DIR=/run/user/{user.pw_uid}"]
    scope = [*as_user, "systemd-run", "--user", "--scope", "--quiet"]
    found = places(scope, [*as_user, "systemctl", "--user", "daemon-reload"])
    assert_all_match(rf"/user\.slice/.*\.service/app\.slice/{IN_A_SCOPE}", found)


def test_a_caller_that_cannot_ask_systemd_still_has_limits():
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", CALLER]
    folder, _ = json.loads(subprocess.check_output(unshare, input=b"first\n"))
    assert_all_match(rf"/system\.slice/{JAIL}/", [folder])


def test_a_slice_that_the_user_names_gets_its_controllers_back():
    assert_all_match(
        rf"/system\.slice/{JAIL}/", places(["env", "JAILER_CGROUP=system.slice", "JAILER_LAUNCHER=0"])
    )
