"""Root and other users, on the host's system folders."""

import os
import pickle

import pytest
from host import has_subordinate_ids
from leftovers import marker, processes_with
from probes import CALL, out

import jailer
from jailer._host.accounts import find_account
from jailer._host.ids import IdMap
from jailer._host.subids import _first_of

pytestmark = pytest.mark.usefixtures("nothing_left")

MODE = "unused range" if os.geteuid() == 0 else "subordinate ids" if has_subordinate_ids() else "one id"
PASSWD = b"root:x:0:0::/root:/bin/sh\n#c\nbad:x:y:1::/:\napp:x:1000:50::/srv/../home//app/:/bin/sh\r\nbig:x:70000:1::/:\n"
GROUP = b"staff:x:50:\nwheel:x:10:other,app\nhuge:x:99999:app\n"


@pytest.mark.parametrize("given", ["sandbox", 10001, "10001", "10001:10001", "sandbox:010001"])
def test_the_default_user_implies_no_root(given):
    assert jailer.Policy(user=given) == jailer.Policy()


def test_another_user_implies_root():
    policy = jailer.Policy(user=0)
    assert (policy.user, policy.allow_root) == ("0", True)
    assert jailer.Policy.from_dict(policy.to_dict()) == pickle.loads(pickle.dumps(policy)) == policy
    assert not policy.replace(user="sandbox", allow_root=False).allow_root
    with pytest.raises(jailer.PolicyError, match="needs allow_root"):
        policy.replace(allow_root=False)


@pytest.mark.parametrize("given", ["", "a:", ":a", "a:b:c", "a b", "a\n", -1, True, 1.0, None, "é", "../x"])
def test_a_malformed_user_is_refused(given):
    with pytest.raises(jailer.PolicyError, match="user must be"):
        jailer.Policy(user=given)


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("app", ("app", 1000, 50, "/home/app", (10,))),
        ("1000", ("app", 1000, 50, "/home/app", (10,))),
        ("app:wheel", ("app", 1000, 10, "/home/app", ())),
        ("7", ("7", 7, 0, "/", ())),
        ("7:8", ("7", 7, 8, "/", ())),
        ("sandbox", ("sandbox", 10001, 10001, "/home/sandbox", ())),
    ],
)
def test_accounts_are_found_as_docker_finds_them(user, expected):
    assert find_account(user, PASSWD, GROUP) == expected


@pytest.mark.parametrize(
    ("user", "cause"), [("bad", "no user"), ("app:none", "no group"), ("big", "above"), ("1:65536", "above")]
)
def test_an_account_that_cannot_be_had_is_named(user, cause):
    with pytest.raises(jailer.PolicyError, match=cause):
        find_account(user, PASSWD, GROUP)


def test_an_id_map_goes_both_ways():
    ids = IdMap(((0, 500, 1), (1, 100_000, 65_535)), ((0, 200_000, 65_536),))
    assert [ids.outside(n, n) for n in (0, 1, 2**31)] == [
        (500, 200_000),
        (100_000, 200_001),
        (165_533, 265_534),
    ]
    assert [ids.inside(*pair) for pair in ((500, 200_007), (0, 0))] == [(0, 7), (65_534, 65_534)]


def test_only_a_whole_range_of_the_callers_counts(tmp_path):
    (tmp_path / "subuid").write_text("# c\nother:100000:65536\nme:1:10\nme:x:65536\n7:300000:65536\n")
    assert _first_of(str(tmp_path / "subuid"), {"me", "7"}) == 300_000
    assert _first_of(str(tmp_path / "subuid"), {"me"}) is None


def test_root_has_its_own_home_and_few_capabilities(either_start):
    result = jailer.run(
        "id -un; touch ~/a && stat -c '%n %a %U' ~; grep CapEff /proc/self/status", user="root"
    )
    assert out(result).split() == ["root", "/root", "711", "root", "CapEff:", "00000000800401fb"]
    assert (result.enforced["users"], result.enforced["rootfs"]) == (MODE, "read-only")


def test_root_is_unprivileged_outside_and_each_jail_of_root_has_its_own_ids():
    owners = []
    for _ in range(4):  # the later ones start from the first one's plan
        with jailer.Sandbox(user="root") as box:
            box.spawn(["sleep", mark := marker()])
            assert out(box.run("touch a && stat -c %u a .")).split() == ["0", "0"]
            owners += [os.stat(f"/proc/{pid}").st_uid for pid in processes_with(mark)]
    assert len(owners) == 4 and 0 not in owners
    assert len(set(owners)) == (4 if os.geteuid() == 0 else 1)


def test_a_command_cannot_grant_itself_root(box):
    with pytest.raises(jailer.PolicyError, match="allow_root"):
        box.run("id", user="root")
    assert out(box.run("id -u", user=10001)) == out(box.run("id -u", user=None)) == "10001"
    assert box.enforced["users"] == "no root"


def test_a_command_runs_as_the_user_that_it_names():
    script = 'id -u; id -G; echo "$USER $HOME" >/dev/stdout; grep CapPrm /proc/self/status; touch ~/a'
    with jailer.Sandbox(allow_root=True) as box:
        assert out(box.run(script)).split()[:4] == ["10001", "10001", "sandbox", "/home/sandbox"]
        assert out(box.run(script)).endswith("0" * 16)
        with pytest.raises(jailer.PolicyError, match="no user 'absent'"):
            box.run("id", user="absent")
        if MODE == "one id":
            with pytest.raises(jailer.UnsupportedError, match="uidmap"):
                box.run("id", user="root")
            return
        assert out(box.run(script, user="root")).split()[:4] == ["0", "0", "root", "/root"]
        other = box.run(script, user="5:6")
        assert other.stdout.split() == ["5", "6", "5", "/", "CapPrm:", "0" * 16] and not other.ok
        assert out(box.run("chmod 700 .")) == "" and out(box.run("pwd", user="5")) == "/workspace"
        assert box.spawn("stat -Lc %u /dev/stdin", tty=True, user="5").wait().stdout.strip() == "5"


def test_files_move_as_the_policys_user():
    with jailer.Sandbox(allow_root=True) as box:
        box.write_file("a", "text")
        assert out(box.run("stat -c %u a")) == "10001"
        with pytest.raises(PermissionError):
            box.write_file("/proc/sys/kernel/hostname" if MODE == "one id" else "/root/a", "")


def test_changes_of_owner_are_real_or_are_answered_as_done():
    code = "import os; open('a', 'w'); os.chown('a', 7, 8); os.setgroups([9]); os.setuid(7); print(os.stat('a').st_uid, os.getuid())"
    assert out(jailer.run_python(code, user="root")) == ("0 0" if MODE == "one id" else "7 7")


def test_root_can_do_what_servers_do():
    code = """
import socket
socket.create_server(("0.0.0.0", 80))
print(attempt(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, 9), attempt(os.chroot, "/tmp"))
"""
    result = jailer.run_python(CALL + code, user="root")
    assert (out(result), result.denials) == ("EPROTONOSUPPORT ok", [])


def test_pids_counts_the_processes_of_every_user():
    code = """
import os, time
for count in range(40):
    try:
        if os.fork() == 0:
            os.setuid(100 + count)
            time.sleep(20)
            os._exit(0)
    except OSError:
        break
    time.sleep(0.005)
print(count)
"""
    assert out(jailer.run_python(code, user="root", pids=8, allow_weaker=["pids"])) == "7"


def test_a_timeout_ends_the_processes_of_every_user():
    script = "import os, subprocess, sys; os.setuid(7); subprocess.run(['setsid', 'sleep', sys.argv[1]])"
    with jailer.Sandbox(user="root") as box:
        assert box.run(["/usr/bin/python3", "-c", script, mark := marker()], timeout=0.5).timed_out
        assert processes_with(mark) == []


def test_a_pool_serves_root_but_cannot_preload_for_it():
    with jailer.Pool(size=1, user="root") as pool:
        assert [out(pool.run_python("import os; print(os.getuid())")) for _ in range(3)] == ["0"] * 3
        if MODE != "one id":
            assert out(pool.run_python("import os; print(os.getuid())", user="nobody")) == "65534"
    with pytest.raises(jailer.PolicyError, match="preload"):
        jailer.Pool(size=1, user="root", preload=["json"])
