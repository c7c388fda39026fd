"""Policy files, the built-in ones and those that people write."""

import os
from pathlib import Path

import pytest

from jailer._base.errors import PolicyError
from jailer._policy.policy import Mount, Policy
from jailer._policy.profiles import profile_path

CLEAN = 'memory = "512M"\ntimeout = 120\n\n[env]\nNAME = "é # [[["\n'


@pytest.fixture
def load(tmp_path):
    def load_content(content):
        (tmp_path / "policy.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Policy.load(tmp_path / "policy.toml")

    return load_content


def test_the_built_in_policies():
    assert Policy.load("default") == Policy()
    limits = {"memory": "256M", "cpus": 1, "pids": 32, "open_files": 64, "timeout": 30, "tmp_size": "64M"}
    assert Policy.load("strict") == Policy(**limits, tmp_exec=False, seccomp="strict")
    with pytest.raises(PolicyError, match="did you mean 'strict'"):
        Policy.load("strcit")


def test_a_copy_of_the_default_file_takes_a_line_at_its_end(load):
    assert load(Path(profile_path("default.toml")).read_text() + "venv = true\n").venv


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("512M", "0.5 gb").replace("120", '"2m"'),
        "version = 1 # it's " + "[." * 50 + "\n" + CLEAN.rstrip(),
    ],
)
def test_untidy_files_read_like_the_clean_one(load, content):
    assert load(content) == Policy(memory="512M", timeout=120, env={"NAME": "é # [[["})


def test_paths_start_from_the_file(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    policy = load('workspace = "."\nseccomp = "s.json"\nread_only = ["~/a", { src = "b", dst = "/c" }]')
    assert (policy.workspace, policy.seccomp) == (str(tmp_path), str(tmp_path / "s.json"))
    assert policy.read_only == (Mount("/home/someone/a"), Mount(tmp_path / "b", "/c"))


def test_a_variable_may_have_the_name_of_a_field(load):
    assert load('env = { timeout = "5" }').env == {"timeout": "5"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('memroy = "1G"', "did you mean 'memory'"),
        ("memory = 256M", "line 1.*go in quotes"),
        ("pids = 5\npids = 6", "not valid TOML"),
        (CLEAN + 'disk = "1G"', r"disk comes after \[env\]"),
        ("\n", "is empty"),
        ("pids =\xa05", r"holds '\\xa0' outside quotes"),
        ("version = 2", "upgrade jailer"),
        ("version = true", "version must be"),
        (CLEAN.encode("latin-1"), "not UTF-8 text at line 5"),
        ("pids = 5".encode("utf-16-le"), "NUL bytes"),
        pytest.param("#" * (2**20 + 1), "larger than the limit of 1M", id="large"),
        pytest.param("hide = " + "[" * 100_000, "nested more than", id="brackets"),
        pytest.param("a." * 100_000 + "a = 1", "nested more than", id="dots"),
        pytest.param("pids =" + " " * 1_000_000, "not valid TOML", id="spaces"),
        pytest.param("pids = " + "9" * 100_000, "not valid TOML", id="digits"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(load, content, message):
    with pytest.raises(PolicyError, match=rf"policy\.toml: .*{message}"):
        load(content)


def test_only_regular_files_are_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "is a pipe"), (".", "is a folder"), ("absent", "No such file")):
        with pytest.raises(PolicyError, match=message):
            Policy.load(tmp_path / name)
