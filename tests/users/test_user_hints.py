"""What explain() says where root or a writable system is lacking, and where a jail has them."""

import dataclasses
import pickle
import re

import pytest
from users.users_rig import id_mode

import jailer

MACHINE, ROOT = {"policy": "machine"}, {"user": "root"}
AS_DEV = {"policy": "machine", "user": "dev"}
NO_LOCK = "E: Could not open lock file /var/lib/dpkg/lock-frontend - open (13: Permission denied)"
NO_PRIVILEGES = 'sudo: The "no new privileges" flag is set, which prevents sudo from running as root.'
EXDEV = "OSError: [Errno 18] Invalid cross-device link: '/testbed' -> '/old'"
UNTRUE_OF_A_MACHINE = (
    r"No one in this jail|no root user|read-only|/home/sandbox|one user|policy=|user=|writable_"
)


def saying(text):
    return {"command": "cat >&2; exit 1", "input": text}


@pytest.mark.parametrize(
    ("call", "options", "way"),
    [
        (saying(NO_LOCK), {}, 'use policy="machine".'),
        (saying(NO_LOCK), ROOT, "set writable_root=True."),
        (saying(NO_LOCK), {"writable_root": True}, 'set user="root".'),
        (saying(NO_LOCK), AS_DEV, 'run it with user="root".'),
        (saying(NO_PRIVILEGES), {}, 'use policy="machine".'),
        (saying(NO_PRIVILEGES), AS_DEV, 'run it with user="root".'),
        (saying("touch: /etc/x: Permission denied"), AS_DEV, 'run it with user="root".'),
        ({"command": "touch /testbed/b"}, {}, 'use policy="machine".'),
        ({"command": "cd /testbed; touch b"}, ROOT, "set writable_root=True."),
        ({"command": "touch a; chown 1000 a"}, {}, 'use policy="machine".'),
        ({"command": "gcc"}, {}, 'use policy="machine".'),
    ],
)
def test_the_hint_names_what_is_lacking_unless_the_policy_is_fixed(image, call, options, way):
    result = jailer.run(**call, image=image, **options)
    assert result.explain().lower().endswith(way.lower()), result.stderr
    assert not re.search("machine|user=|writable_root", result.explain(fixed_policy=True))
    assert pickle.loads(pickle.dumps(result)).explain() == result.explain()


@pytest.mark.parametrize("command", ["touch /usr/x", "sudo true", "dpkg -i a.deb"])
def test_on_the_hosts_system_a_machine_needs_an_image(command):
    assert jailer.run(command).explain().endswith('use policy="machine" with an image.')


def test_a_machine_is_not_offered_for_what_its_root_cannot_do_either():
    explanation = jailer.run("hostname other").explain()
    assert "needs root on the host" in explanation and "machine" not in explanation


@pytest.mark.parametrize("options", [{}, MACHINE])
def test_a_machine_is_not_offered_for_a_path_that_is_shared_read_only(image, tmp_path, options):
    shared = [jailer.Mount(tmp_path, "/data")]
    explanation = jailer.run("touch /data/x", image=image, read_only=shared, **options).explain()
    assert "written" in explanation and "machine" not in explanation


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"command": "sudo true"}, "runs as root already"),
        (saying(NO_PRIVILEGES), "no_new_privs"),
        ({"command": "gcc"}, "Install it with the image's package manager"),
        ({"command": "pip install a"}, "Install it with the image's package manager"),
        (saying("error: externally-managed-environment"), "--break-system-packages"),
        (saying(EXDEV), "A folder that came with the image"),
        ({"command": "mknod n c 1 3"}, "needs root on the host"),
        ({"command": "cat /home/someone/a"}, "its own home is /root"),
        (saying("No space left on device"), "the host's disk"),
        *(
            (call, "The command exited with code 1.$")
            for call in (
                saying("E: Could not get lock /var/lib/dpkg/lock. It is held by process 7"),
                saying("listen tcp :80: bind: permission denied"),
                {"command": "cat /root/missing"},
                {"command": "su no-such-user"} if id_mode() != "one id" else {"command": "exit 1"},
            )
        ),
    ],
)
def test_the_hints_of_a_machine_are_true(image, call, words):
    result = jailer.run(**call, image=image, **MACHINE)
    assert re.search(words, result.explain()), result.stderr
    assert not re.search(UNTRUE_OF_A_MACHINE, result.explain())


def test_su_is_blamed_only_in_a_jail_with_one_id(image):
    result = jailer.run("su dev -c 'exit 1'", image=image, **MACHINE)
    for mode in ("one id", "unused range"):
        explanation = dataclasses.replace(result, enforced={"users": mode}).explain()
        assert ("do not change the user" in explanation) == (mode == "one id")
    assert ("do not change the user" in result.explain()) == (id_mode() == "one id")


def test_a_command_that_was_killed_for_disk(image):
    command = "dd if=/dev/zero of=/big bs=1M count=3; sleep 30"
    result = jailer.run(command, image=image, disk="2M", allow_weaker=["disk"], **MACHINE)
    assert result.explain().startswith("The command was killed when the jail's files passed disk=2M.")
    assert result.explain().endswith(", or raise disk.") and "was reached" not in result.explain()


@pytest.mark.parametrize(
    ("options", "counted"),
    [
        (MACHINE, "files in /dev/shm count"),
        ({"writable_root": True}, "the files that the jail has written count"),
    ],
)
def test_only_files_in_memory_are_blamed_for_a_lack_of_it(image, options, counted):
    result = jailer.run("exit 1", image=image, **options)
    assert counted in dataclasses.replace(result, status=jailer.Status.OOM).explain()
