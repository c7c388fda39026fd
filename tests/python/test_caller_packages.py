"""caller_packages=False: the caller's packages can be neither imported nor read."""

import json
import os

import pytest
from probes import out
from python.rig import PACKAGES, VERSIONED, as_caller, make_venv, put, wheel

import jailer

BARE = jailer.Policy(caller_packages=False)
PROBE = """
import importlib.util, os, sqlite3, ssl
print(importlib.util.find_spec("pytest"), os.path.exists({!r}))
""".format(pytest.__file__)  # noqa: UP032


def test_every_way_to_run_python_has_the_standard_library_only():
    assert out(jailer.run_python(PROBE)).endswith("True")
    results = [jailer.run_python(PROBE, policy=BARE)]
    results += [jailer.run([name, "-c", PROBE], policy=BARE) for name in ("python", "python3")]
    with jailer.Sandbox(policy=BARE) as box:
        results += [box.run_python(PROBE), box.python().run(PROBE)]
    for preload in ([], ["csv"]):
        with jailer.Pool(1, policy=BARE, preload=preload) as pool:
            results += pool.map([PROBE] * 2, python=True)
    assert {out(result) for result in results} == {"None False"}
    assert results[0].enforced == jailer.run(["true"]).enforced


def test_jails_with_and_without_them_do_not_share_a_plan_or_a_tree():
    for with_packages in [True, False] * 4:
        assert jailer.run(["test", "-e", pytest.__file__], caller_packages=with_packages).ok == with_packages


def test_preloading_a_package_names_the_field():
    with pytest.raises(jailer.PolicyError, match=r"(?s)caller_packages.*No module named 'pytest'"):
        jailer.Pool(1, policy=BARE, preload=["pytest"])


def test_pip_works_in_the_jails_venv(tmp_path):
    tiny = wheel(tmp_path, "tiny", "1", {"tiny.py": ""})
    with jailer.Sandbox(policy=BARE, venv=True) as box:
        out(box.run(f"pip install -q --no-index {tiny.name}", files={tiny.name: tiny}))
        assert out(box.run_python("import tiny" + PROBE)) == "None False"
        assert out(box.run("ls /venv/bin")).split() == [
            "activate",
            "pip",
            "pip3",
            "python",
            "python3",
            VERSIONED,
        ]


@pytest.mark.parametrize("in_venv", [False, True])
def test_nothing_of_an_installation_in_the_home_folder_is_found(installation, tmp_path, in_venv):
    home, prefix = installation
    record = "a.py,,\n../../../bin/a,,\n../../../share/a/data,,\n../../../include/a/a.h,,\n"
    planted = [f"{PACKAGES}/a.py", "bin/a", "share/a/data", "include/a/a.h", "lib/editable/b.py"]
    put(prefix, dict.fromkeys([*planted, "lib/by-pth/c.py", "pkgs/a-1/a.py"], "# CANARY"))
    origin = {"url": (prefix / "lib/editable").as_uri(), "dir_info": {"editable": True}}
    metadata = {"a-1.dist-info/RECORD": record, "b-1.dist-info/direct_url.json": json.dumps(origin)}
    put(prefix / PACKAGES, metadata | {"c.pth": "# a comment\n../../by-pth\n"})
    put(home, {f".local/{PACKAGES}/d.py": "# CANARY"})
    python = prefix / "bin/python3"
    if in_venv:
        python = make_venv(tmp_path / "venv", python) / "bin/python"
        put(tmp_path / "venv", {f"{PACKAGES}/e.py": "# CANARY"})
    search = (
        f"grep -rlw --exclude=*.pyc --exclude=*.so* CANARY {home} {tmp_path} | wc -l; python3 -c 'print(1)'"
    )
    code = f"""
        for options in ({{}}, {{"caller_packages": False}}, {{"caller_packages": False, "toolchains": ["python"]}}):
            tell(jailer.run({search!r}, env={{"LD_LIBRARY_PATH": "{prefix}/lib"}}, **options))
    """
    assert as_caller(python, code, HOME=home, PYENV_ROOT=home) == ["8\n1\n", "0\n1\n", "0\n1\n"]


@pytest.mark.skipif(not os.path.exists(f"/usr/bin/{VERSIONED}"), reason="needs the system's Python")
@pytest.mark.parametrize("in_venv", [False, True])
def test_the_systems_python_loses_its_packages_and_keeps_its_system(tmp_path, in_venv):
    python, folders = f"/usr/bin/{VERSIONED}", ["/usr/lib/python3/dist-packages"]
    if in_venv:
        python = make_venv(tmp_path / "venv", python) / "bin/python"
        folders.append("/usr/share/common-licenses")
        lines = [folders[-1], "/usr", "/usr/lib", "/usr/bin", f"/usr/lib/{VERSIONED}/json", "/missing"]
        put(tmp_path / "venv" / PACKAGES, {"a.pth": "\n".join(lines)})
    script = "import json, os; assert not os.system('ls >/dev/null')\n"
    script += f"print([bool(os.listdir(folder)) for folder in {folders}], end='')"
    code = f"tell(*(jailer.run_python({script!r}, caller_packages=value) for value in (True, False)))"
    assert as_caller(python, code) == [str([value] * len(folders)) for value in (True, False)]


def test_a_venv_in_a_shared_folder_is_kept_out_and_the_projects_source_is_not(tmp_path):
    project = tmp_path / "a [project]"
    venv = make_venv(project / "env [1]")
    put(venv, {f"{PACKAGES}/a.py": "# CANARY", f"{PACKAGES}/own.pth": f"{project}/src"})
    put(project, {"src/own.py": "# CANARY"})
    code = f"""
        project = {str(project)!r}
        search = ["sh", "-c", 'cd "$0" && python -c 1 && grep -rl CANARY . | sort', project]
        shares = [dict(workspace=project, workspace_mode=mode) for mode in ("auto", "copy", "rw", "ro")]
        for share in [*shares, dict(read_only=[project]), dict(writable=[project])]:
            tell(jailer.run(search, caller_packages=False, **share))
        tell(jailer.run(search, caller_packages=False, workspace=project, read_only=[sys.prefix]))
    """
    *kept_out, on_purpose = as_caller(venv / "bin/python", code)
    assert kept_out == ["./src/own.py\n"] * 6
    assert on_purpose == f"./env [1]/{PACKAGES}/a.py\n./src/own.py\n"
