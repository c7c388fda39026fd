"""Bad input gets a clear error before anything starts."""

import pathlib

import pytest

import jailer
from jailer import Mount


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ([], {}, "empty"),
        ([""], {}, "empty"),
        (None, {}, "list of arguments"),
        (["echo", 1], {}, "must be a string"),
        (["echo", "a\0"], {}, "NUL"),
        ("echo a\0", {}, "NUL"),
        ("true", {"memmory": "1G"}, "did you mean 'memory'"),
        ("true", {"memory": "lots"}, "memory"),
        ("true", {"input": 5}, "input must be str or bytes"),
        ("true", {"cwd": "missing"}, "cwd: enter /workspace/missing .* no such file"),
        ("true", {"read_only": "/usr"}, "must be a list"),
        ("true", {"read_only": ["/no/such"]}, "read_only: cannot share /no/such: no such file"),
        ("true", {"writable": [Mount("/dev/null", "/x")]}, "is a device"),
        ("true", {"read_only": [Mount("/usr/share", "/etc/mtab/x")]}, "is a link in the jail"),
        ("true", {"workspace": "/no/such"}, "/no/such"),
        ("true", {"workspace": __file__, "workspace_mode": "rw"}, "not a folder"),
        ("true", {"rootfs": "/no/such"}, "rootfs"),
        ("true", {"hide": [".env"]}, "no workspace"),
        ("true", {"files": ["a"]}, "files must map"),
        ("true", {"files": {"a": 5}}, "str or bytes"),
        ("true", {"files": {"a": pathlib.Path("/no/such")}}, "no file or folder on the host"),
        ("true", {"files": {"/usr/a": "x"}}, "/usr/a: Read-only"),
        ("true", {"files": {"a": bytes(2 << 20)}, "disk": "1M"}, "No space left"),
        ("true", {"collect": "*.png"}, "must be a list"),
        ("true", {"policy": "strikt"}, "did you mean 'strict'"),
        ("true", {"before_run": "yes"}, "must be a function"),
    ],
)
def test_run(command, options, words):
    with pytest.raises(jailer.PolicyError, match=words):
        jailer.run(command, **options)


def test_run_python():
    with pytest.raises(jailer.PolicyError, match="string of Python"):
        jailer.run_python(["print(1)"])


def test_a_sandboxs_command_cannot_widen_its_policy(box):
    with pytest.raises(jailer.PolicyError, match="set when the sandbox or pool is made"):
        box.run("true", writable=["/tmp"])
    for memory in ("3G", None):
        with pytest.raises(jailer.PolicyError, match="can only lower memory"):
            box.run("true", memory=memory)
    assert box.run("true").ok


@pytest.mark.parametrize("answer", [False, "no rm", ValueError("no rm")])
def test_before_run_sees_the_command_and_its_files_and_can_refuse(tmp_path, answer):
    seen = []

    def before_run(command, files):
        seen.append((command, files))
        if isinstance(answer, Exception):
            raise answer
        return answer

    (tmp_path / "host").write_text("h")
    files = {"a": "x", "b": tmp_path / "host"}
    with pytest.raises(ValueError, match="no rm" if answer else "refused"):
        jailer.run(
            ["rm", "host"], files=files, workspace=tmp_path, workspace_mode="rw", before_run=before_run
        )
    assert seen == [(["rm", "host"], {"a": b"x", "b": b"h"})]
    assert [path.name for path in tmp_path.iterdir()] == ["host"]


def test_before_run_stands_in_front_of_every_way_to_run():
    with jailer.Sandbox(before_run=lambda command, files: "bad" not in command) as box:
        for run in (box.run, box.run_python, box.spawn, box.shell().run, box.python().run):
            with pytest.raises(jailer.PolicyError, match="refused"):
                run("bad")
        assert box.run("true").ok
