"""The profile that doctor writes. In the guest it is loaded for real.

Only Ubuntu's kernels have the sysctl that restricts user namespaces. It puts a program that has no profile
under one that denies every capability, and here the tests put the user under such a profile themselves.
"""

import contextlib
import os
import pwd
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from cli.cli_rig import cli

from jailer._host import apparmor
from jailer._policy.profiles import profile_path

COMMAND = f"{sysconfig.get_path('scripts')}/jailer"
PARSER = "/usr/sbin/apparmor_parser"
STAND_IN = """abi <abi/4.0>,
profile restricted flags=(attach_disconnected, mediate_deleted) {
  deny capability,
  userns, mount, umount, pivot_root, network, unix, signal, ptrace,
  file rwlkm /{,**},
  /{,**} pix,
}
"""
# The kernel refuses a fresh /proc while part of it is covered, so this serves only for a start that fails.
SHOW_SYSCTL = (
    "mount -t tmpfs none /proc/sys/kernel && "
    'echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns && exec "$@"'
)
THREE_JAILS = """
import jailer
from jailer._jail import launcher
with jailer.Pool(size=1) as pool:
    labels = [run("cat /proc/self/attr/current").stdout for run in (pool.run, jailer.run, jailer.run)]
assert launcher._current.scope
print(*labels, sep="", end="")
"""
ATTACHED, NOT_ATTACHED = "jailer (unconfined)\n", "restricted (enforce)\n"


def in_guest(test):
    elsewhere = os.environ.get("JAILER_TEST_HOST") != "system"
    return pytest.mark.guest(pytest.mark.skipif(elsewhere, reason="needs the guest's system scenario")(test))


def program(path, text="#!/bin/sh\nexec cat /proc/self/attr/current\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def named_in(profile):
    attachment = re.search(r'^profile jailer "/\{(.*)\}" flags', profile, re.M)[1]
    assert re.fullmatch(r"([\w/.,-]|\\x[0-9a-f]{2})*", attachment, re.ASCII)
    return [
        f"/{os.fsdecode(part.encode().decode('unicode_escape').encode('latin-1'))}"
        for part in attachment.split(",")
    ]


def test_the_profile_names_real_paths_and_no_pattern(tmp_path):
    odd = program(tmp_path / 'a "b",{c}*\n@{HOME}é\udcff')
    (tmp_path / "link").symlink_to(odd)
    done = cli("doctor", "--apparmor-profile", tmp_path / "link", errors="replace")
    assert named_in(done.stdout) == [os.path.realpath(path) for path in (sys.executable, COMMAND, odd)]


def test_a_path_that_a_user_can_replace_gets_a_warning(tmp_path):
    tmp_path.chmod(0o777)
    done = cli("doctor", "--apparmor-profile", program(tmp_path / "bin/agent"), "cat")
    assert f"can replace {tmp_path}/bin/agent" in done.stderr
    assert "/bin/cat" in done.stdout and "/bin/cat" not in done.stderr


@pytest.mark.parametrize("name", ["/no/such/program", "/usr/bin", "/etc/passwd", ""])
def test_what_is_no_program_is_refused(name):
    done = cli("doctor", "--apparmor-profile", name)
    assert (done.returncode, done.stdout) == (1, "") and "no program" in done.stderr


def test_the_remedy_names_the_script_that_is_running(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys.modules["__main__"], "__file__", str(program(tmp_path / "my agent")), raising=False
    )
    assert f"--apparmor-profile '{tmp_path}/my agent' | sudo tee" in apparmor.remedy()


def load(profile):
    subprocess.run([PARSER, "--replace"], input=profile, text=True, check=True)


def restricted(*command, before=()):
    user = os.environ["USER"]
    become = [
        "setpriv",
        f"--reuid={user}",
        f"--regid={user}",
        "--clear-groups",
        "--apparmor-profile=restricted",
    ]
    return subprocess.run([*before, *become, "env", *command], capture_output=True, text=True)


@pytest.fixture
def folder():
    """One that the user can enter, on a host with the restriction and no profile of jailer's."""
    load(STAND_IN)
    path = Path(os.environ["TMPDIR"], "apparmor")
    path.mkdir()
    yield path
    shutil.rmtree(path)
    for name in ("jailer", "restricted"):
        with contextlib.suppress(FileNotFoundError):
            Path("/sys/kernel/security/apparmor/.remove").write_text(name)


@in_guest
def test_the_remedy_in_the_error_makes_jails_work(folder):
    # With a manager, as on a desktop, the launcher is started by way of systemd-run.
    subprocess.run(
        ["systemctl", "start", f"user@{pwd.getpwnam(os.environ['USER']).pw_uid}.service"], check=True
    )
    agent = program(folder / "my agent", f"#!{sys.executable}\n{THREE_JAILS}")
    refused = restricted(agent, before=["unshare", "--mount", "sh", "-c", SHOW_SYSCTL, "sh"])
    assert "UnsupportedError" in refused.stderr, refused.stderr
    remedy = re.search(r"AppArmor lets.*`(.*)`", refused.stderr)[1]
    subprocess.run(["bash", "-c", f'PATH=$PATH:/usr/sbin; sudo() {{ "$@"; }}; {remedy}'], check=True)

    done = restricted(agent)
    assert done.stdout == ATTACHED * 3, done.stderr
    for start in ([COMMAND], [sys.executable, "-m", "jailer"]):
        done = restricted(*start, "run", "cat", "/proc/self/attr/current")
        assert done.stdout == ATTACHED, done.stderr
    for other in ("bin/python", "bin/python3.12", "bin/jailer"):
        assert restricted(program(folder / other)).stdout == NOT_ATTACHED


@in_guest
def test_odd_paths_attach_and_what_they_would_match_as_patterns_does_not(folder):
    named = [
        "a b",
        'q"q',
        "s*",
        "w?",
        "[k]",
        "{m,n}",
        "c,d",
        "@{HOME}",
        "b\\x41",
        "e\\",
        "#h^",
        "l\nl",
        "é\udcff",
        "(p|+$",
    ]
    load(apparmor.profile([str(program(folder / name)) for name in named]))
    others = ["a", "ss", "ww", "k", "m", "c", "bA", "e", "p"]
    labels = {name: subprocess.check_output([program(folder / name)], text=True) for name in named + others}
    assert labels == dict.fromkeys(named, ATTACHED) | dict.fromkeys(others, "unconfined\n")


@in_guest
def test_the_shipped_profile_covers_only_the_system(folder):
    load(Path(profile_path("apparmor", "jailer")).read_text())
    for path in ("/usr/local/bin/python3.99", "/usr/local/bin/jailer"):  # the guest's root is thrown away
        assert restricted(program(Path(path))).stdout == ATTACHED
    assert restricted(program(folder / "bin/python3.99")).stdout == NOT_ATTACHED
