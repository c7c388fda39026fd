"""Hints name the system paths that a jail lacks, and tell it nothing of any other path."""

import ast
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import jailer
from jailer._sandbox.explanation import system_paths


@pytest.fixture
def host(monkeypatch):
    """Stands for the host's root, with `opt` and `etc` as its trees. Pytest's own folders are closed."""
    umask = os.umask(0o022)
    top = Path(tempfile.mkdtemp(dir="/tmp"))
    top.chmod(0o755)
    monkeypatch.setattr(system_paths, "PROGRAM_TREES", (f"{top}/opt",))
    monkeypatch.setattr(system_paths, "DATA_TREES", (f"{top}/etc",))
    monkeypatch.setattr(system_paths, "_FIRST_PERSON", os.getuid() + 1)
    (top / "work").mkdir()
    yield top
    os.umask(umask)
    shutil.rmtree(top)


def make(path, text="#!/bin/sh\n", mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def advised(result):
    found = re.search(r"read_only=(\[.*?\])", result.explain())
    return [Path(path) for path in ast.literal_eval(found[1])] if found else []


def test_a_file_of_the_real_etc_is_named_and_sharing_it_helps():
    result = jailer.run("cat /etc/issue")
    assert advised(result) == [Path("/etc/issue")]
    assert 'Ask the user to share it with read_only=["/etc/issue"]' in result.explain(fixed_policy=True)
    assert jailer.run("cat /etc/issue", read_only=advised(result)).ok


@pytest.mark.parametrize("name", ["shadow", "ssh/ssh_config", "ssl/private", "pip.conf", "environment"])
def test_the_real_secrets_of_etc_are_not_advised(name):
    explanation = jailer.run(["cat", f"/etc/{name}"]).explain()
    assert explanation.endswith("that may hold secrets.") and name not in explanation


@pytest.mark.parametrize("way", ["link", "wrapper", "interpreter"])
@pytest.mark.parametrize("command", ["tool", ["tool"], "sh -c tool"])
def test_a_tool_that_leads_into_opt(host, way, command):
    real, tool = host / "opt/tool-1/bin/tool", host / "opt/bin/tool"
    shutil.copy("/bin/true", make(real))
    link(host / "opt/tool", "tool-1")
    named = host / "opt/tool/bin/tool"
    if way == "link":
        link(tool, "../tool/bin/tool")
    else:
        make(tool, f"#!/bin/sh\nexec {named}\n" if way == "wrapper" else f"#!{named}\n")
    options = {"env": {"PATH": f"{tool.parent}:/usr/bin"}}
    result = jailer.run(command, read_only=[tool.parent], **options)
    assert str(named) in result.explain() and advised(result) == [host / "opt/tool"]
    assert jailer.run(command, read_only=[tool.parent, *advised(result)], **options).ok


def test_a_system_link_into_a_closed_folder_is_named_by_its_text(host):
    make(host / "opt/tool/run").parent.chmod(0o700)
    tool = link(host / "opt/bin/tool", host / "opt/tool/run")
    assert advised(jailer.run([tool], read_only=[tool.parent])) == [host / "opt/tool"]


def test_a_tool_on_the_callers_path(host, monkeypatch):
    folder = make(host / "opt/tool/bin/tool").parent
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin")
    result = jailer.run("tool")
    assert advised(result) == [folder.parent] and "PATH in env" in result.explain()
    assert "not on the jail's PATH" in jailer.run("tool", read_only=[folder.parent]).explain()


def test_a_library_on_the_callers_path(host, monkeypatch):
    folder = make(host / "opt/f/lib/f.c", "int f() { return 0; }").parent
    make(host / "work/m.c", "int f(); int main() { return f(); }")
    build = f"gcc -shared {folder}/f.c -o {folder}/libf.so && gcc m.c -L{folder} -lf"
    subprocess.run(build, shell=True, cwd=host / "work", check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    result = jailer.run("./a.out", workspace=host / "work")
    assert advised(result) == [folder.parent] and f"{folder} on LD_LIBRARY_PATH" in result.explain()
    mended = {"read_only": advised(result), "env": {"LD_LIBRARY_PATH": str(folder)}}
    assert jailer.run("./a.out", workspace=host / "work", **mended).ok


@pytest.mark.parametrize(
    "command",
    [
        ".venv/bin/python -V",
        [".venv/bin/python3"],
        ".venv/bin/pytest",
        "sh -c .venv/bin/pytest",
        "cd .venv && bin/python",
        "pytest-of-the-project",
        ". .venv/bin/activate; python -c 'import of_the_project'",
        "PATH=.venv/bin:$PATH python3 -c 'import of_the_project'",
    ],
)
def test_a_venv_on_a_python_in_the_home_folder(host, command):
    scripts = host / "work/.venv/bin"
    link(scripts / "python", "/home/someone/.local/share/uv/python/cpython-3.13/bin/python3.13")
    link(scripts / "python3", "python")
    make(scripts.parent / "pyvenv.cfg", "home = /home/someone/.local/share/uv/python/cpython-3.13/bin\n")
    make(scripts / "activate", f'export VIRTUAL_ENV={scripts.parent} PATH="{scripts}:$PATH"\n')
    for name in ("pytest", "pytest-of-the-project"):
        make(scripts / name, f"#!{scripts}/python\n")
    explanation = jailer.run(command, workspace=host / "work").explain()
    assert 'toolchains=["python"]' in explanation and "someone" not in explanation


def test_a_venv_on_a_python_that_the_jail_sees_gets_no_hint(host):
    link(host / "work/.venv/bin/python", os.path.realpath(sys.executable))
    result = jailer.run(".venv/bin/python -c 'import nothing'", workspace=host / "work")
    assert result.explain() == "The command exited with code 1."


def test_line_endings_are_blamed_for_a_script_that_has_the_wrong_ones(host):
    make(host / "work/s", "#!/bin/sh\r\n")
    assert "Unix line endings" in jailer.run(["./s"], workspace=host / "work").explain()


@pytest.mark.parametrize("secret", ["closed", "socket", "name", "many"])
def test_a_folder_that_may_hold_a_secret_is_not_advised(host, secret):
    wanted = make(host / "etc/app/main.conf")
    assert advised(jailer.run(["cat", wanted])) == [wanted.parent]
    if secret == "socket":
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(f"{wanted.parent}/control")
    names = {"closed": ["d/login"], "name": ["api-token"], "many": range(300)}.get(secret, ())
    for name in names:
        make(wanted.parent / str(name), mode=0o640 if secret == "closed" else 0o644)
    assert advised(jailer.run(["cat", wanted])) == [wanted]
    explanation = jailer.run(["ls", wanted.parent]).explain()
    assert "may hold secrets" in explanation and "read_only" not in explanation


def test_no_hint_depends_on_a_private_path(host, monkeypatch):
    monkeypatch.setenv("HOME", f"{host}/opt/home/me")
    monkeypatch.setattr(system_paths, "_homes", lambda: [f"{host}/etc/service"])
    work = host / "opt/project/work"
    work.mkdir(parents=True)
    (host / "opt/closed").mkdir(0o700)
    link(host / "opt/open/way", host / "elsewhere")
    link(host / "opt/open/home", host / "opt/home/me")
    private = ["elsewhere/a", "opt/home/me/b", "opt/home/you/c", "etc/service/d", "opt/closed/e"]
    private += ["opt/project/f", "opt/project/work/hidden", "opt/open/.ssh/g", "etc/app/token"]
    named = [*private, "opt/open/way/a", "opt/open/home/b", "opt/open/../../elsewhere/a", "opt/open/closed"]
    commands = []
    for number, path in enumerate(named):
        link(work / f"link{number}", host / path)
        make(work / f"script{number}", f"#!{host / path}\n")
        commands += [["cat", host / path], [host / path], [f"./link{number}"], [f"./script{number}"]]
    monkeypatch.setenv("PATH", ":".join(str((host / path).parent) for path in named))
    with jailer.Sandbox(workspace=work, hide=["hidden"]) as box:
        results = [box.run(command) for command in (*commands, *"abcdefg")]
    before = [result.explain() for result in results]
    for path in private:
        make(host / path, "#!/bin/sh\r\n")
    make(host / "opt/open/closed", mode=0o700)
    assert [result.explain() for result in results] == before


def test_a_persons_files_among_the_data_are_private(host, monkeypatch):
    result = jailer.run(["cat", make(host / "etc/site/index.html")])
    assert advised(result)
    monkeypatch.setattr(system_paths, "_FIRST_PERSON", os.getuid())
    assert result.explain() == "The command exited with code 1."


@pytest.mark.parametrize("target", ["/etc/shadow", "/home/someone/.ssh/id_rsa"])
def test_a_link_that_the_jail_makes_wins_it_no_advice(host, target):
    system_paths.DATA_TREES += ("/etc",)
    result = jailer.run(f"ln -s {target} tool; ./tool", workspace=host / "work", workspace_mode="rw")
    assert "does not see" in result.explain() and "read_only" not in result.explain()


def test_the_looks_at_the_host_are_few(host, monkeypatch):
    deep = "/".join("abcdefghijklmnopqr")
    for number in range(24):
        (host / f"opt/{number}/{deep}").mkdir(parents=True)
    monkeypatch.setenv("PATH", ":".join(f"{host}/opt/{number}/{deep}" for number in range(24)))
    result = jailer.run("for n in $(seq 99); do tool$n; done")
    result.explain()  # for its imports
    looked, lstat = [], os.lstat
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lambda path, **options: looked.append(path) or lstat(path, **options))
        result.explain()
    assert 100 < len(looked) < 150
