import os
import shutil
import subprocess
from pathlib import Path

import pytest
from images.image_fixtures import need

import jailer
from jailer._base.errors import PolicyError, UnsupportedError
from jailer._host.toolchains import find_toolchains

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


SECRET = "hunter2"
CREDENTIALS = (
    *(".cargo/credentials.toml", ".cargo/config.toml", ".npmrc", ".m2/settings.xml", ".netrc"),
    *(".gradle/gradle.properties", ".config/go/env", "go/pkg/mod/private/code.go"),
)


@pytest.fixture
def fake_home(tmp_path, monkeypatch):
    """A home folder full of credentials, in which a test installs a copy of this machine's toolchain."""
    home = tmp_path / "home"
    put(home, *CREDENTIALS, text=SECRET)

    def run(name, script):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"HOME": str(home), "PATH": "/usr/bin"})
            box = jailer.Sandbox(toolchains=[name], timeout=300)
        with box:
            # Each file that holds the secret is small. Were one visible, grep would name it.
            search = f"find {home}/ -type f -size -2 -exec grep -l {SECRET} {{}} +"
            writable = f"find {home}/ -type f -writable"
            assert box.run(f"{search}; {writable}").stdout == ""
            return box.run(["sh", "-ec", script], check=True).stdout.split()

    yield home, run
    shutil.rmtree(home)


def install(source, destination):
    """Links are followed, since a distribution scatters a toolchain's parts."""

    def left_out(folder, names):
        return [
            n
            for n in names
            if n in ("share", "docs", "jmods", "testdata") or not os.path.exists(f"{folder}/{n}")
        ]

    shutil.copytree(source, destination, ignore=left_out)


def ask(*command):
    need(command[0])
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{command[0]} does not work for this user")
    return done.stdout.strip()


CARGO_BUILD = "cargo new -q --vcs none app; cd app; cargo build -q --offline; target/debug/app"


def test_this_machines_rust_builds():
    ask("cargo", "--version")
    assert jailer.run(CARGO_BUILD, toolchains=["rust"], check=True).stdout == "Hello, world!\n"


def test_rust_builds_from_a_rustup_folder(fake_home):
    home, run = fake_home
    need("rustup")
    sysroot = Path(ask("rustc", "--print", "sysroot"))
    install(sysroot, home / ".rustup/toolchains" / sysroot.name)
    put(home, ".rustup/settings.toml", text=f'version = "12"\ndefault_toolchain = "{sysroot.name}"\n')
    (home / ".cargo/bin").mkdir()
    shutil.copy(shutil.which("rustup"), home / ".cargo/bin/rustup")
    for name in ("cargo", "rustc"):
        (home / ".cargo/bin" / name).symlink_to("rustup")
    output = run("rust", f"command -v cargo; {CARGO_BUILD}")
    assert output == [f"{home}/.cargo/bin/cargo", "Hello,", "world!"]


def test_go_builds_from_an_sdk_folder(fake_home):
    home, run = fake_home
    install(ask("go", "env", "GOROOT"), root := home / "sdk/go1")
    script = """echo 'package main; import "fmt"; func main() { fmt.Println(42) }' >a.go; go run a.go"""
    output = run("go", f"{script}; command -v go; go env GOCACHE")
    assert output == ["42", f"{root}/bin/go", f"{JAIL_HOME}/.cache/go-build"]


def test_java_builds_from_an_sdkman_folder(fake_home):
    home, run = fake_home
    need("javac")
    root = home / ".sdkman/candidates/java/1"
    install(Path(shutil.which("javac")).resolve().parents[1], root)
    put(root, "conf/management/own.password", text=SECRET)
    source = """class A { public static void main(String[] arguments) {
    System.out.print(System.getProperty("java.home")); } }"""
    assert run("java", f"echo '{source}' >A.java; javac A.java; java A") == [str(root)]


def test_node_runs_from_an_nvm_folder(fake_home):
    home, run = fake_home
    need("node")
    assert "/usr/bin" not in find("node").path
    prefix = Path(shutil.which("node")).resolve().parents[1]
    if not (prefix / "lib/node_modules/npm").is_dir():
        pytest.skip("needs a node that came with npm")
    copy = home / ".nvm/versions/node/v1.0.0"
    shutil.copytree(prefix / "lib/node_modules/npm", copy / "lib/node_modules/npm", symlinks=True)
    put(copy, "etc/npmrc", "lib/node_modules/npm/npmrc", "bin/node", text=f"init-license={SECRET}\n")
    shutil.copy(prefix / "bin/node", copy / "bin/node")
    (copy / "bin/npm").symlink_to("../lib/node_modules/npm/bin/npm-cli.js")
    output = run("node", "node -p process.execPath; npm config get cache; npm config get init-license")
    assert output == [f"{copy}/bin/node", f"{JAIL_HOME}/.npm", "ISC"]
