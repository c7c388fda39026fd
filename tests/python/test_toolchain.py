"""toolchains=["python"], and what becomes of a project's venv without it."""

import os
import sys

import pytest
from probes import out
from python.rig import PACKAGES, make_venv, put

import jailer
from jailer._host.toolchains import find_toolchains

WHOSE = "python -c 'import sys; print(sys.base_prefix)'"
SECRETS = (
    "pip.conf",
    ".condarc",
    "condarc.d/a.yml",
    "conda-meta/state",
    "etc/conda/activate.d/a.sh",
    "pkgs/urls",
)
HOMES = {
    "uv": ".local/share/uv/python/cpython-3.12.1-linux-x86_64-gnu",
    "pyenv": ".pyenv/versions/3.12.1",
    "pyenv-virtualenv": ".pyenv/versions/3.12.1/envs/a",
    "conda": "miniforge3",
    "conda env": "miniforge3/envs/a",
    "user's conda env": ".conda/envs/a",
    "micromamba": "micromamba/envs/a",
    "mise": ".local/share/mise/installs/python/3.12.1",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("UV_", "PYENV_", "CONDA_", "MAMBA_", "XDG_DATA", "XDG_BIN", "ASDF_", "MISE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def pretend(prefix):
    put(prefix, {"bin/python3": f"#!/bin/sh\necho {prefix}\n"} | dict.fromkeys(SECRETS, "CANARY"))
    return prefix / "bin/python3"


@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_projects_venv_runs_on_its_own_python(installation, home, tmp_path, through_a_link):
    real_home, prefix = installation
    home.symlink_to(real_home)
    prefix = home / prefix.relative_to(real_home) if through_a_link else prefix
    venv = make_venv(tmp_path / "project/.venv", prefix / "bin/python3")
    put(venv / PACKAGES, {"dependency.py": "print('found')"})
    options = {
        "workspace": venv.parent,
        "toolchains": ["python"],
        "env": {"LD_LIBRARY_PATH": f"{prefix}/lib"},
    }
    result = jailer.run(f"{WHOSE}; . .venv/bin/activate; {WHOSE}; python -c 'import dependency'", **options)
    assert out(result).split() == [sys.base_prefix, str(prefix), "found"]


def test_each_manager_is_found_and_no_credential_shows(home):
    programs = [pretend(home / place) for place in HOMES.values()]
    others = (".pyenv/plugins/a", "micromamba/pkgs/urls", ".conda/tokens", ".local/share/uv/credentials/a")
    put(home, dict.fromkeys([*others, ".local/share/uv/python/.cache/a", ".local/bin/other"], "CANARY"))
    put(
        home,
        {".local/bin/uv": "#!/bin/sh\necho uv\n", ".pyenv/versions/3.12.1/bin/python3.99": "#!/bin/sh\n"},
    )
    command = f"{'; '.join(map(str, programs))}; python3.99 && uv; grep -rl CANARY {home}; true"
    assert out(jailer.run(command, toolchains=["python"])).split() == [
        *(str(home / place) for place in HOMES.values()),
        "uv",
    ]


@pytest.mark.parametrize(
    ("variable", "value", "place"),
    [
        ("UV_PYTHON_INSTALL_DIR", "x", "x/a"),
        ("PYENV_ROOT", "x", "x/versions/a"),
        ("CONDA_EXE", "x/bin/conda", "x"),
        ("MAMBA_ROOT_PREFIX", "x", "x/envs/a"),
        ("CONDA_ENVS_PATH", "x", "x/a"),
    ],
)
def test_variables_are_honoured(home, monkeypatch, variable, value, place):
    monkeypatch.setattr(os.path, "lexists", lambda path: path.startswith(str(home)) and os.path.exists(path))
    pretend(home / place)
    with pytest.raises(jailer.UnsupportedError, match="no Python of uv"):
        find_toolchains(["python"], home_in_jail="/")
    monkeypatch.setenv(variable, str(home / value))
    (shared,) = find_toolchains(["python"], home_in_jail="/").shared
    assert (home / place).is_relative_to(shared)


def test_a_variable_cannot_share_the_home_folder(home, monkeypatch):
    pretend(home / "a")
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", str(home))
    with pytest.raises(jailer.UnsupportedError, match="holds more than a toolchain"):
        jailer.run("true", toolchains=["python"])


def test_nothing_in_the_workspace_widens_what_is_shared(home, tmp_path, monkeypatch):
    pretend(home / HOMES["uv"])
    elsewhere = pretend(tmp_path / "private/python")
    project = make_venv(tmp_path / "project/.venv", elsewhere).parent
    (project / ".pythons").symlink_to(tmp_path / "private")
    monkeypatch.setenv("CONDA_ENVS_PATH", str(project / ".pythons"))
    assert not jailer.run(["test", "-e", str(elsewhere)], workspace=project, toolchains=["python"]).ok


@pytest.mark.parametrize("options", [{}, {"venv": True}, {"toolchains": ["python"]}], ids=str)
def test_a_venv_whose_python_is_out_of_sight_never_runs_the_callers(home, tmp_path, options):
    pretend(home / HOMES["uv"])
    python = pretend(tmp_path / "elsewhere")
    venv = make_venv(tmp_path / "project" / ("a/b" if "toolchains" in options else ".venv"), python)
    with jailer.Sandbox(workspace=tmp_path / "project", **options) as box:
        result = box.run(f". {venv}/bin/activate; {WHOSE}")
        assert (result.exit_code, result.stdout) == (127, "")
        assert str(python) in result.stderr and 'toolchains=["python"]' in result.stderr
        assert out(box.run(WHOSE)) == sys.base_prefix
        assert out(box.run_python("import pytest; print(input())", input="a b")) == "a b"


def test_a_venv_on_the_callers_python_adds_nothing_to_path(tmp_path):
    make_venv(tmp_path / ".venv")
    assert out(jailer.run("echo $PATH", workspace=tmp_path)) == out(jailer.run("echo $PATH"))
