import os
import shutil
import subprocess
from pathlib import Path

import pytest
from images.image_fixtures import need

from jailer._host.toolchains import find_toolchains
from jailer._policy.errors import PolicyError, UnsupportedError

JAIL_HOME = "/home/sandbox"
FILES = {
    "node": ["bin/node", "lib/node_modules/npm/index.js"],
    "go": ["bin/go", "pkg/tool/compile", "src/fmt/print.go"],
    "java": ["bin/java", "lib/modules", "release"],
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": str(tmp_path / "nothing")})
    return tmp_path


def put(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


def find(*names):
    return find_toolchains(names, home_in_jail=JAIL_HOME)


def visible(found) -> set[Path]:
    paths = {path for top in map(Path, found.shared) for path in [top, *top.rglob("*")]}
    return {path for path in paths if path.is_file()} - set(map(Path, found.masked))


@pytest.mark.parametrize(
    ("name", "place", "default"),
    [
        ("node", ".nvm/versions/node/v{}", {".nvm/alias/default": "lts/x\n", ".nvm/alias/lts/x": "v9.1.0\n"}),
        ("node", ".config/nvm/versions/node/v{}", {".config/nvm/alias/default": "9"}),
        ("node", ".local/share/fnm/node-versions/v{}/installation", ".local/share/fnm/aliases/default"),
        (
            "node",
            ".volta/tools/image/node/{}",
            {".volta/tools/user/platform.json": '{"node":{"runtime":"9.1.0"}}'},
        ),
        ("node", ".asdf/installs/nodejs/{}", {".tool-versions": "ruby 3\r\nnodejs 9.1.0 # old\r\n"}),
        ("node", ".local/share/mise/installs/node/{}", {".config/mise/config.toml": '[tools]\nnode = ["9"]'}),
        ("go", ".asdf/installs/golang/{}/go", {".tool-versions": "golang 9.1.0"}),
        ("go", ".goenv/versions/{}", {".goenv/version": "9.1.0"}),
        ("java", ".sdkman/candidates/java/{}-tem", ".sdkman/candidates/java/current"),
    ],
)
def test_a_managers_default_or_else_its_newest(home, name, place, default):
    old, new = home / place.format("9.1.0"), home / place.format("10.0.0")
    put(old, *FILES[name])
    put(new, *FILES[name])
    assert find(name).path == [f"{new}/bin"]
    if isinstance(default, str):
        (home / default).parent.mkdir(exist_ok=True)
        (home / default).symlink_to(old)
    else:
        for path, text in default.items():
            put(home, path, text=text)
    assert find(name).path == [f"{old}/bin"]
    assert visible(find(name)) == {old / path for path in FILES[name]}


@pytest.mark.parametrize(
    ("name", "variable", "value", "place"),
    [
        ("node", "NVM_DIR", "x", "x/versions/node/v1"),
        ("node", "NVM_BIN", "x/bin", "x"),
        ("node", "VOLTA_HOME", "x", "x/tools/image/node/1"),
        ("node", "PATH", "x/bin", "x"),
        ("go", "MISE_DATA_DIR", "x", "x/installs/go/1"),
        ("go", "GOROOT", "x", "x"),
        ("java", "JAVA_HOME", "x", "x"),
        ("java", "SDKMAN_DIR", "x", "x/candidates/java/1"),
    ],
)
def test_variables_are_honoured(home, name, variable, value, place):
    put(home / place, *FILES[name])
    with pytest.raises(UnsupportedError, match=f"no {name} toolchain"):
        find(name)
    os.environ[variable] = str(home / value)
    assert find(name).path == [f"{home / place}/bin"]


def test_a_shim_leads_to_its_own_manager(home):
    put(home, ".nvm/versions/node/v2/bin/node", ".asdf/installs/nodejs/1/bin/node", ".asdf/shims/node")
    os.environ["PATH"] = str(home / ".asdf/shims")
    assert find("node").path == [f"{home}/.asdf/installs/nodejs/1/bin"]
    os.environ["ASDF_NODEJS_VERSION"] = "3"
    shutil.rmtree(home / ".nvm")
    with pytest.raises(UnsupportedError):
        find("node")


def test_no_credentials_are_shared_or_opened(home, monkeypatch):
    node, java, maven = (
        ".nvm/versions/node/v1",
        ".sdkman/candidates/java/1",
        ".sdkman/candidates/maven/current",
    )
    needed = [
        ".cargo/bin/cargo",
        ".rustup/toolchains/stable/bin/rustc",
        ".rustup/settings.toml",
        f"{maven}/bin/mvn",
    ]
    for name, root in (("node", node), ("java", java), ("go", "go")):
        needed += [f"{root}/{path}" for path in FILES[name]]
    secrets = [
        *(".cargo/credentials.toml", ".cargo/credentials", ".cargo/config.toml", ".npmrc", ".nvm/.npmrc"),
        *(f"{node}/etc/npmrc", f"{node}/lib/node_modules/npm/npmrc", f"{node}/lib/node_modules/@a/b/.npmrc"),
        *(f"{java}/conf/management/jmxremote.password", f"{maven}/conf/settings.xml", ".m2/settings.xml"),
        *(".netrc", ".config/go/env", "go/pkg/mod/private/code.go"),
    ]
    put(home, *needed, *secrets)
    os.environ["GOROOT"] = str(home / "go")
    opened, real_open = [], open
    with monkeypatch.context() as patch:
        patch.setattr(
            "builtins.open", lambda path, *a, **k: opened.append(Path(path)) or real_open(path, *a, **k)
        )
        found = find("rust", "node", "go", "java")
    assert visible(found) == {home / path for path in needed}
    assert not {home / path for path in secrets} & set(opened)
    for cache in ("CARGO_HOME", "npm_config_cache", "GOPATH", "GOCACHE", "GRADLE_USER_HOME"):
        assert found.env[cache].startswith(f"{JAIL_HOME}/")


def test_general_folders_are_never_shared(home):
    put(home, ".local/bin/node", ".local/bin/deploy-with-token", ".local/bin/java", ".local/lib/other")
    os.environ["PATH"] = str(home / ".local/bin")
    assert visible(find("node")) == {home / ".local/bin/node"}
    with pytest.raises(UnsupportedError, match="more than a toolchain"):
        find("java")


def test_a_link_cannot_widen_what_is_shared(home):
    put(home, ".nvm/versions/node/v1/bin/node")
    (home / ".nvm/versions/node/v1/lib").symlink_to(home)
    with pytest.raises(UnsupportedError, match="more than a toolchain"):
        find("node")


def test_bad_names(home):
    with pytest.raises(PolicyError, match="did you mean 'node'"):
        find("nodejs")
    with pytest.raises(UnsupportedError, match="no rust toolchain"):
        find("rust")


def in_bwrap(found, script):
    need("bwrap")
    command = [
        "bwrap",
        "--unshare-all",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
        "--tmpfs",
        "/tmp",
        "--tmpfs",
        JAIL_HOME,
    ]
    for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"):
        command += ["--ro-bind-try", path, path]
    for path in found.shared:
        command += ["--ro-bind", path, path]
    for path in found.masked:
        command += ["--dev-bind", "/dev/null", path]
    env = found.env | {"HOME": JAIL_HOME, "PATH": ":".join([*found.path, "/usr/bin", "/bin"])}
    return subprocess.check_output([*command, "--chdir", JAIL_HOME, "sh", "-ec", script], env=env, text=True)


def installed(name):
    try:
        return find(name)
    except UnsupportedError as error:
        pytest.skip(str(error))


def test_this_machines_rust_builds():
    script = "cargo new -q --vcs none app; cd app; cargo run -q --offline"
    assert in_bwrap(installed("rust"), script) == "Hello, world!\n"


def test_this_machines_go_builds():
    script = """echo 'package main; func main() { println(42) }' >a.go; go run a.go 2>&1"""
    assert in_bwrap(installed("go"), script) == "42\n"


def test_this_machines_node_runs_from_an_nvm_folder(tmp_path, monkeypatch):
    need("node")
    assert "/usr/bin" not in find("node").path
    prefix = Path(shutil.which("node")).resolve().parents[1]
    if not (prefix / "lib/node_modules/npm").is_dir():
        pytest.skip("needs a node that came with npm")
    copy = tmp_path / ".nvm/versions/node/v1.0.0"
    shutil.copytree(prefix / "lib/node_modules/npm", copy / "lib/node_modules/npm", symlinks=True)
    put(copy, "etc/npmrc", "lib/node_modules/npm/npmrc", "bin/node", text="init-license=hunter2\n")
    shutil.copy(prefix / "bin/node", copy / "bin/node")
    (copy / "bin/npm").symlink_to("../lib/node_modules/npm/bin/npm-cli.js")
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": "/usr/bin"})
        found = find("node")
    output = in_bwrap(found, "node -p process.execPath; npm config get cache; npm config get init-license")
    assert output.split() == [f"{copy}/bin/node", f"{JAIL_HOME}/.npm", "ISC"]
