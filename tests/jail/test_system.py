"""What a jail is shown of the host's system, and what it is told about its own machine."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from host import HAS_IPV6
from probes import caller, in_own_mounts, needs, out

import jailer
from jailer import Mount

CPUS = "/sys/devices/system/cpu"


def test_the_variables_of_a_login_are_set():
    script = "set -eu; echo $USER $LOGNAME $(printenv SHELL); tput cols; { clear; tput bold; } >/dev/null"
    assert out(jailer.run(script)).split() == ["sandbox", "sandbox", "/bin/sh", "80"]
    assert out(jailer.run("echo $USER $TERM", env={"USER": "me", "TERM": "dumb"})) == "me dumb"


def test_the_topology_of_the_cpus_is_the_hosts(either_start):
    script = f"lscpu -p=cpu,core,socket,cache; cat {CPUS}/{{possible,online,cpu0/topology/thread_siblings}}"
    assert out(jailer.run(script)) == subprocess.check_output(["bash", "-c", script], text=True).strip()


def test_nothing_else_of_sys_is_there(either_start):
    script = (
        f"shopt -s nullglob; echo /sys/!(fs) /sys/devices/* /sys/devices/system/* {CPUS}/vulnerabilities/*"
    )
    result = jailer.run(["bash", "-O", "extglob", "-c", script])
    assert out(result).split() == ["/sys/devices", "/sys/devices/system", CPUS]


def test_each_jail_has_a_machine_id_of_its_own():
    ids = [jailer.run(["cat", "/etc/machine-id"]).stdout for _ in range(5)]
    with jailer.Pool(1, preload=["json"]) as pool:
        ids += [pool.run_python("print(end=open('/etc/machine-id').read())").stdout for _ in range(2)]
    with jailer.Sandbox() as box:
        ids.append(box.run(["cat", "/etc/machine-id"]).stdout)
        assert box.run(["cat", "/etc/machine-id"]).stdout == ids[-1]
    assert all(re.fullmatch("[0-9a-f]{32}\n", found) for found in ids) and len(set(ids)) == len(ids)
    assert not os.path.exists("/etc/machine-id") or Path("/etc/machine-id").read_text() not in ids


@needs("dbus-uuidgen")
def test_dbus_takes_the_machine_id():
    first, second = out(jailer.run("dbus-uuidgen --get && cat /etc/machine-id")).split()
    assert first == second


def test_the_machine_id_takes_none_of_tmp_size():
    script = "head -c 4096 /dev/zero >/tmp/a && echo fits; echo >/tmp/b || echo full"
    assert jailer.run(script, tmp_size="4K").stdout.split() == ["fits", "full"]


def test_a_root_folder_gets_the_jails_machine_and_none_of_the_hosts_programs(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/machine-id").write_text("built in\n")
    (tmp_path / "etc/timezone").write_text("own\n")
    (tmp_path / "busybox").write_bytes(Path("/bin/busybox").read_bytes())
    (tmp_path / "busybox").chmod(0o755)
    script = f"cat /etc/machine-id /etc/timezone {CPUS}/possible; ls /var"
    found, *rest = out(jailer.run(["/busybox", "sh", "-c", script], rootfs=tmp_path)).split()
    assert len(found) == 32 and rest == ["own", Path(f"{CPUS}/possible").read_text().strip(), "tmp"]


@pytest.mark.parametrize(
    ("name", "family", "address"),
    [
        ("127.0.0.1", "AF_INET", "127.0.0.1"),
        ("localhost", "AF_INET", "127.0.0.1"),
        ("localhost", "AF_UNSPEC", "127.0.0.1"),
        ("::1", "AF_INET6", "::1"),
        ("::1", "AF_UNSPEC", "::1"),
    ],
)
def test_loopback_resolves_with_addrconfig(name, family, address):
    if address == "::1" and not HAS_IPV6:
        pytest.skip("this kernel has no IPv6")
    code = f"from socket import *; print(getaddrinfo({name!r}, 80, {family}, flags=AI_ADDRCONFIG)[0][4][0])"
    assert out(jailer.run_python(code)) == address


def test_the_second_addresses_give_no_route():
    code = """
import os
print(open("/proc/net/route").readlines()[1:])
routes = [line.split() for line in open("/proc/net/ipv6_route")] if os.path.exists("/proc/net/ipv6_route") else []
print([route for route in routes if route[1] != "80" and not int(route[8], 16) & 0x200])  # neither a host nor refused
"""
    assert out(jailer.run_python(code)).splitlines() == ["[]", "[]"]


def test_the_folders_in_run_are_the_jails_own(either_start):
    script = (
        "ls -A /run/postgresql/ && touch /var/run/postgresql/a /run/mysqld/b && flock /var/lock/c echo held"
    )
    assert [out(jailer.run(script)) for _ in range(2)] == ["held"] * 2


@pytest.mark.parametrize(
    "dst",
    [
        "/run",
        "/run/postgresql",
        "/run/postgresql/x",
        "/var/run",
        "/var/run/x",
        "/var/lib",
        "/var/cache/man/x",
        "/etc/xml/x",
    ],
)
def test_a_shared_path_takes_the_place_of_a_programs_folder(tmp_path, dst):
    (tmp_path / "a").write_text("shared")
    assert out(jailer.run(f"ls -A {dst}/; cat {dst}/a", read_only=[Mount(tmp_path, dst)])) == "a\nshared"


def with_etc(tmp_path, files, code):
    """Runs `code` in a caller whose /etc has only these files."""
    etc = tmp_path / "etc"
    for path, (text, mode) in files.items():
        (etc / path).parent.mkdir(parents=True, exist_ok=True)
        (etc / path).write_text(text)
        (etc / path).chmod(mode)
    return in_own_mounts(f"subprocess.run(['mount', '--bind', '{etc}', '/etc'], check=True)\n{code}")


def test_no_file_that_may_hold_a_password_is_shown(tmp_path):
    whole = """chromium.d/apikeys chromium.d/default-flags chromium/policies/managed/a.json gemrc npmrc pip.conf
        luarocks/config-5.4.lua maven/settings.xml mysql/debian.cnf mysql/my.cnf perl/CPAN/Config.pm profile
        php/8.2/fpm/pool.d/www.conf postgresql/15/main/postgresql.conf postgresql-common/pg_service.conf
        mono/4.5/web.config mono/certstore/key zsh/zshenv fish/config.fish environment wgetrc machine-id"""
    files = dict.fromkeys(whole.split(), ("canary", 0o644)) | {
        "php/8.2/cli/php.ini": ("mysqli.default_pw = canary\n;extension=canary\n", 0o644),
        "php/8.2/cli/conf.d/20-a.ini": ("extension = sparrow.so ; canary\nextension.key=canary\n", 0o644),
        "mono/4.5/machine.config": (
            "<configSections>sparrow</configSections><connectionStrings>canary</connectionStrings>",
            0o644,
        ),
        "papersize": ("sparrow", 0o644),
        "manpath.config": ("canary", 0o600),
    }
    script = "grep -rlw canary /etc; grep -rlw sparrow /etc | sort"
    assert with_etc(tmp_path, files, f"print(jailer.run({script!r}).stdout)").split() == [
        "/etc/mono/4.5/machine.config",
        "/etc/papersize",
        "/etc/php/8.2/cli/conf.d/00-extensions.ini",
    ]


def test_no_stand_in_appears_in_a_workspace(tmp_path):
    code = "print(jailer.run('ls -A', workspace='/etc/chromium.d', workspace_mode='copy').stdout)"
    assert with_etc(tmp_path, {"chromium.d/own": ("", 0o644)}, code) == "own"


def test_a_caller_that_may_open_only_unix_sockets_still_gets_a_jail():
    """As under systemd's RestrictAddressFamilies=AF_UNIX."""
    code = """
        import errno, socket, pyseccomp as seccomp
        rules = seccomp.SyscallFilter(seccomp.ALLOW)
        rules.add_rule(seccomp.ERRNO(errno.EAFNOSUPPORT), "socket", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
        rules.load()
        print(jailer.run("echo ran").stdout, end="")
    """
    with caller(code) as process:
        assert process.stdout.read() == "ran\n"
