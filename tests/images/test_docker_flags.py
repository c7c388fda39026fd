import argparse
import re
import shlex
from pathlib import Path

import pytest

from jailer._base.errors import PolicyError
from jailer._policy.formats.docker_flags import add_arguments, parse_run_args, to_options
from jailer._policy.values import Mount

MIB = 1024 * 1024


def options(line, **more):
    return parse_run_args(shlex.split(line), folder="/base", **more)


def test_the_hardened_line_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/docker.md").read_text().replace("\\\n", "")
    assert options(re.search(r"^docker run (.*?) example\.com/", page, re.MULTILINE)[1]) == {
        "allow_hosts": [],
        "memory": "512m",
        "cpus": "1",
        "pids": 128,
        "open_files": 1024,
        "tmp_size": 64 * MIB,
        "tmp_exec": False,
        "read_only": [Mount("/base/src", "/src")],
        "env": {"MODE": "test"},
        "writable_root": False,
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--rm --init -it --read-only=false --privileged=false --cap-drop=NET_RAW --ipc private", {}),
        ("--read-only=true", {"writable_root": False}),
        ("-u 10001 --security-opt no-new-privileges:true --ulimit core=0", {}),
        ("-m 1g --memory-swap 1024M", {"memory": "1g"}),
        ("--tmpfs /tmp", {"tmp_exec": False}),
        ("--tmpfs /tmp/:exec,size=1m --shm-size 2m", {"tmp_exec": True, "tmp_size": 3 * MIB}),
        ("--tmpfs /tmp --tmpfs /var/tmp:exec", {"tmp_exec": False}),
        ("--mount type=tmpfs,dst=/tmp,tmpfs-size=1m", {"tmp_exec": False, "tmp_size": MIB}),
        (
            "--ulimit nofile=64:128 --ulimit cpu=5 --ulimit fsize=0",
            {"open_files": 64, "cpu_time": 5, "file_size": 0},
        ),
        ("--ulimit nproc=100 --pids-limit 10", {"pids": 10}),
        ("--security-opt seccomp=a.json", {"seccomp": "/base/a.json"}),
        ("-v ./a:/a -v /b:/b:ro,z", {"writable": [Mount("/base/a", "/a")], "read_only": [Mount("/b")]}),
        ("""--mount 'type=bind,"src=/a,b",dst=/c,ro'""", {"read_only": [Mount("/a,b", "/c")]}),
        ("--mount type=bind,source=/a,target=/a,readonly=false", {"writable": [Mount("/a")]}),
        ("-e A=1=2 --env=B=", {"env": {"A": "1=2", "B": ""}}),
    ],
)
def test_accepted(line, expected):
    assert options(line) == expected


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--privileged", "switch off"),
        ("--privileged=true", "switch off"),
        ("--network host", "allow_hosts"),
        ("--net=bridge --net=none", "allow_hosts"),
        ("--cap-add SYS_ADMIN", "no capabilities"),
        ("--security-opt seccomp=unconfined", "switched off"),
        ("--security-opt apparmor:unconfined", "switched off"),
        ("--security-opt no-new-privileges=false", "gain privileges"),
        ("--security-opt apparmor=mine", "can be honoured"),
        ("--user 10001:0", "only the caller's own policy"),
        ("--user 1000", "only the caller's own policy"),
        ("--user root --cap-drop ALL", "keeps its capabilities"),
        ("--pid host", "no namespace"),
        ("--device /dev/fuse", "driver"),
        ("-p 80:80", "forward"),
        ("-m 1g --memory-swap 2g", "swap"),
        ("-m 1g --memory-swap -1", "swap"),
        ("--memory-swap 1g", "swap"),
        ("--pids-limit -1", "lift the limit"),
        ("--pids-limit none", "whole number"),
        ("--ulimit nofile=-1", "lift the limit"),
        ("--ulimit nofile=9:8", "above the hard"),
        ("--ulimit memlock=1", "unknown limit"),
        ("--tmpfs /run", "no others"),
        ("--tmpfs /tmp:suid", "setuid"),
        ("--tmpfs /tmp:size=0", "at least"),
        ("-v cache:/cache", "no volumes"),
        ("-v /a:/a:rshared", "private"),
        ("-v /a:/proc/x", "of its own"),
        ("-v ./docker.sock:/s:ro", "control of the host"),
        ("--mount type=bind,src=/a,dst=/a,readonly=yes", "true or false"),
        ("--mount type=bind,src=/a,dst=/a,read-only", "cannot be honoured"),
        ("--mount src=a,dst=/a", "no volumes"),
        ("-e TOKEN", "variable of the caller's"),
        ("--env-file .env", "no `docker run` flag"),
        ("--mem 1g", "no `docker run` flag"),
        ("--cpus", "expected one argument"),
    ],
)
def test_refused_with_the_reason(line, reason):
    with pytest.raises(PolicyError, match=reason):
        options(line)


def test_beside_the_flags_of_jailer_run():
    parser = argparse.ArgumentParser()
    parser.add_argument("--memory", "-m")
    parser.add_argument("--pids")
    parser.add_argument("--allow-hosts", action="append")
    add_arguments(parser.add_argument_group("docker"))
    assert to_options(parser.parse_args([])) == {}
    assert to_options(parser.parse_args(shlex.split("--pids 3 -m 1g --memory-swap 1g --pids-limit 9"))) == {
        "pids": 9
    }
    with pytest.raises(PolicyError, match="contradicts"):
        to_options(parser.parse_args(["--network=none", "--allow-hosts=a.test"]))
    assert "--tmpfs" in parser.format_help()
    assert "--privileged" not in parser.format_help()
