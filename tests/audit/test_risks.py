"""Real system paths appear here only as text in a policy: no jail is started."""

import json
import os
import sys

import pytest

from jailer._base.errors import PolicyError
from jailer._policy import risks
from jailer._policy.network import Secret
from jailer._policy.policy import Policy
from jailer._policy.risks import RISKS, refuse_grave_risks
from jailer._policy.values import Mount


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A fake home folder, which is the working directory and does not count as temporary."""
    home = tmp_path / "home"
    for name in (".ssh/key", ".ssh/known_hosts", ".config/gh/hosts", "project/.git/config", "run/bus"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()
    (home / "project/link").symlink_to("../.ssh")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home / "run"))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "agent/socket"))
    monkeypatch.setattr(risks, "_TEMPORARY", ())
    monkeypatch.chdir(home)
    return home


def secret_for(host):
    return {"secrets": {"TOKEN": Secret("value", hosts=[host])}}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"writable": ["~"]}, "writable_home"),
        ({"writable": ["~/.."]}, "writable_home"),
        ({"writable": ["~/.bashrc"]}, "writable_home"),
        ({"workspace": "~", "workspace_mode": "rw"}, "writable_home"),
        ({"writable": ["/usr/local"]}, "host_system"),
        ({"read_only": [Mount("/proc", "/host")]}, "host_system"),
        ({"read_only": ["any/docker.sock"]}, "daemon_socket"),
        ({"read_only": ["run"]}, "daemon_socket"),
        ({"read_only": ["agent/socket"]}, "daemon_socket"),
        ({"read_only": ["~/.ssh/key"]}, "credentials"),
        ({"read_only": ["~/.config"]}, "credentials"),
        ({"read_only": ["project/link"]}, "credentials"),
        ({"writable": ["~/.ssh/known_hosts"]}, "credentials"),
        ({"workspace": "~"}, "credentials"),
        ({"workspace": "~", "hide": [".ssh"]}, "credentials"),
        ({"rootfs": "~"}, "credentials"),
        (secret_for("*.com"), "wildcard_secret"),
        (secret_for("*.co.uk:443"), "wildcard_secret"),
        (secret_for("*.github.io"), "wildcard_secret"),
    ],
)
def test_a_grave_risk_is_refused_unless_it_is_named(home, options, name):
    others = [risk for risk in RISKS if risk != name]
    with pytest.raises(PolicyError, match=f'add "{name}" to allow_risks'):
        refuse_grave_risks(Policy(**options, allow_risks=others))
    refuse_grave_risks(Policy(**options, allow_risks=RISKS))


@pytest.mark.parametrize(
    "options",
    [
        *({"workspace": "project", "workspace_mode": mode} for mode in ("auto", "copy", "rw", "ro")),
        {"workspace": "/usr/src/app", "workspace_mode": "rw"},
        {"workspace": "~", "hide": [".ssh/", ".config"]},
        {"read_only": ["~/.ssh/known_hosts", "~/.gitconfig", "/usr/lib"]},
        {"writable": ["~/.cache/pip", "~/.sshfs", "~/binaries"]},
        secret_for("*.example.com"),
    ],
)
def test_ordinary_policies_pass(home, options):
    assert refuse_grave_risks(Policy(**options)) is None


def test_anything_below_a_temporary_folder_passes():
    assert refuse_grave_risks(Policy(writable=["/tmp/fake-home/.ssh", "/var/tmp/x/docker.sock"])) is None


def test_nothing_is_opened(home):
    opened, watching = [], True
    sys.addaudithook(
        lambda event, args: opened.append(str(args[0])) if watching and event == "open" else None
    )
    found = risks.find_risks(Policy(writable=["~"]))
    watching = False
    assert {risk.name for risk in found} == {"writable_home", "daemon_socket", "credentials"}
    assert not [path for path in opened if path.startswith(str(home))]


@pytest.mark.parametrize(
    ("text", "code", "findings"),
    [
        ('memory = "1G"', 0, []),
        ('memroy = "1G"', 1, ["error invalid"]),
        ('read_only = ["missing"]\nseccomp = "missing.json"', 1, ["error read_only", "error seccomp"]),
        ('workspace = "project"\nhide = [".env"]\naudit = "project/logs"', 1, ["error audit"]),
        ("writable_root = true", 1, ["error writable_root"]),
        ('writable_root = true\nimage = "images.test/a"\nstorage = "disk"', 0, []),
        ('storage = "disk"\ndisk = "9G"', 1, ["error disk"]),
        ('storage = "disk"\ndisk = "9G"\nallow_weaker = ["disk"]', 0, []),
        ('storage = "disk"\ndisk = "none"', 0, []),
        ('hide = [".env"]', 1, ["error hide"]),
        ('read_only = [".ssh"]', 1, ["grave credentials"]),
        ('read_only = [".ssh"]\nallow_risks = ["credentials"]', 0, ["accepted credentials"]),
        ('writable = ["project"]', 0, ["warning env_file", "warning writable_code"]),
        ('read_only = ["socket"]\npids = "none"', 0, ["warning no_limit", "warning socket"]),
        ('allow_hosts = ["*.com"]', 0, ["warning open_wildcard"]),
        ('secrets.A = { env = "A", hosts = ["*.example.com"] }', 0, ["warning wildcard_secret"]),
        ('env = { DB_PASSWORD = "not shown at all" }', 0, ["warning credential_in_env"]),
    ],
)
def test_check(home, cli, text, code, findings):
    (home / "project/.env").touch()
    os.mknod(home / "socket", 0o140600)
    (home / "policy.toml").write_text(text)
    exit_code, said = cli("check", "policy.toml", "--json")
    assert [f"{each['level']} {each['name']}" for each in json.loads(said)["findings"]] == findings
    assert exit_code == code and "not shown" not in said
    strict_code, said = cli("check", "policy.toml", "--strict")
    assert strict_code == (code or any(each.startswith("warning") for each in findings))
    assert said.count("\n") == len(findings) + 1
    assert not (home / "project/logs").exists()
