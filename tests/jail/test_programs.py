"""Ordinary programs work under the default policy."""

import os
import socket
import ssl
import subprocess
import sys

import pytest
from probes import needs, out

import jailer


def test_a_list_is_argv_and_a_string_goes_to_bash():
    assert out(jailer.run(["echo", "$HOME", "a b"])) == "$HOME a b"
    assert out(jailer.run("[[ -n $BASH_VERSION ]] && echo $HOME")) == "/home/sandbox"


def test_python_is_the_calling_interpreter_with_its_packages():
    code = "import sys, pytest; print(sys.version, sys.prefix, pytest.__version__)"
    expected = f"{sys.version} {sys.prefix} {pytest.__version__}"
    assert out(jailer.run_python(code)) == out(jailer.run(["python3", "-c", code])) == expected


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(method):
    code = f"""
import multiprocessing
def double(n): return 2 * n
if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), pool.map(double, [4]))
"""
    assert out(jailer.run_python(code)) == "[1, 2] [8]"


@needs("node")
def test_node_reads_a_folder():
    script = "require('fs').promises.readdir('.').then(names => console.log(names.join()))"
    result = jailer.run(["node", "-e", script], files={"a": "", "b": ""})
    assert (out(result), result.denials) == ("a,b", [])


@needs("java")
def test_java_starts_in_little_memory():
    result = jailer.run(["java", "-version"], memory="256M", allow_weaker=["memory"])
    assert result.ok and "version" in result.stderr and result.denials == []


@needs("java")
@pytest.mark.cgroup("memory", "cpu", "cpuacct")
def test_java_learns_its_limits():
    source = """class A { public static void main(String[] a) { Runtime r = Runtime.getRuntime();
        System.out.println(r.availableProcessors() + " " + (r.maxMemory() <= 256 << 20)); } }"""
    with jailer.Sandbox(memory="512M", cpus=1) as box:
        assert out(box.run("javac A.java && java A", files={"A.java": source})) == "1 true"


def test_users_and_names_resolve_and_localhost_answers():
    code = """
import os, pwd, socket
print(os.getuid(), os.getgid(), pwd.getpwuid(os.getuid()).pw_name, pwd.getpwuid(0).pw_name)
print(socket.gethostbyname("localhost"), socket.gethostbyname(socket.gethostname()))
server = socket.create_server(("localhost", 0))
client = socket.create_connection(("localhost", server.getsockname()[1]))
server.accept()[0].sendall(b"hi")
print(client.recv(2), socket.getservbyname("https"), socket.getprotobyname("tcp"))
"""
    assert out(jailer.run_python(code)).splitlines() == [
        "10001 10001 sandbox root",
        "127.0.0.1 127.0.0.1",
        f"b'hi' {socket.getservbyname('https')} 6",
    ]


def test_the_standard_streams_can_be_opened_by_name():
    result = jailer.run("echo a >/dev/stdout; echo b >/dev/stderr; cat <(echo c) /dev/stdin")
    assert (out(result), result.stderr) == ("a\nc", "b\n")
    assert out(jailer.run("cat /dev/stdin", input="d")) == "d"


def test_the_private_folders_are_writable_and_terminals_open():
    script = """mkdir -p ~/.cache/x && mktemp && touch /var/tmp/a /dev/shm/b c && mv c ~/.cache/x
        python3 -c 'import pty, os; print(os.ttyname(pty.openpty()[1]))' && pwd"""
    assert out(jailer.run(script)).splitlines()[1:] == ["/dev/pts/0", "/workspace"]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=needs(command.split()[0]), id=command.split()[0])
        for command in (
            "awk 'BEGIN { print 1 + 1 }'",
            "cc -x c - -o /tmp/jailer-test-$$ <<<'int main(){return 3;}'; /tmp/jailer-test-$$; echo $?; rm /tmp/jailer-test-$$",
            "javac -version",
            "mvn --version | head -n 1",
            "cmake --version",
            "fc-match serif",
            "cat /etc/os-release /etc/mime.types",
        )
    ],
)
def test_tools_answer_as_on_the_host(command):
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    host = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment)
    assert out(jailer.run(command)) == host.stdout.strip() != ""


def test_the_certificate_authorities_are_the_hosts(monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    code = "import ssl; print(ssl.create_default_context().cert_store_stats())"
    assert out(jailer.run_python(code)) == str(ssl.create_default_context().cert_store_stats())


@needs("git")
@pytest.mark.parametrize("mode", ["rw", "auto", "copy"])
def test_git_commits_in_a_workspace(tmp_path, mode):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    script = "git status && git commit --allow-empty -m x && stat -c %U .git"
    assert out(jailer.run(script, workspace=tmp_path, workspace_mode=mode)).endswith("sandbox")


def test_numpy_and_matplotlib_fit_in_few_threads():
    code = """
import numpy, matplotlib.pyplot as plt
plt.plot(numpy.ones((300, 300)) @ numpy.ones(300)); plt.savefig("plot.png")
"""
    result = jailer.run_python(code, cpus=1, pids=32, allow_weaker=["cpus", "pids"], collect=["*.png"])
    assert (result.ok, result.stderr, result.denials) == (True, "", [])
    assert result.files["plot.png"].startswith(b"\x89PNG")


@needs("cc")
@pytest.mark.cgroup("memory")  # RLIMIT_DATA counts the shadow memory that it reserves
def test_address_sanitizer():
    source = "#include <stdlib.h>\nint main(void) { free(malloc(4)); return 0; }"
    result = jailer.run("cc -fsanitize=address a.c && ./a.out", files={"a.c": source})
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize("mode", ["rw", "ro", "auto"])
def test_a_venv_inside_the_workspace_runs_the_workspaces_code(tmp_path, mode):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (packages,) = tmp_path.glob(".venv/lib/python*/site-packages")
    (packages / "editable.pth").write_text(f"{tmp_path}/src\n{os.path.dirname(pytest.__path__[0])}\n")
    (tmp_path / "src").mkdir()
    (tmp_path / "src/own.py").write_text("VALUE = 7\n")
    (tmp_path / "test_own.py").write_text("import own\ndef test(): assert own.VALUE == 7\n")
    command = ".venv/bin/python -m pytest -q -p no:cacheprovider"
    options = {"workspace": tmp_path, "workspace_mode": mode, "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    assert "1 passed" in out(jailer.run(command, **options))


def test_an_interpreter_behind_links_in_a_closed_folder(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", real], check=True, umask=0o077)
    link.symlink_to(real)
    (real / "pip.conf").write_text("a password")
    (tmp_path / "sibling").write_text("canary")
    inside = f"import os, sys; print(sys.prefix, os.path.getsize('{real}/pip.conf'), sorted(os.listdir('{tmp_path}')))"
    source = f"import jailer; r = jailer.run_python({inside!r}); print(r.stdout, r.stderr, end='')"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.path.dirname(jailer.__path__[0]), *sys.path])
    }
    done = subprocess.run(
        [link / "bin/python", "-c", source], env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == f"{link} 0 ['link', 'real']", done.stderr


def test_the_environment_is_the_jails_own(monkeypatch):
    monkeypatch.setenv("CANARY", "1")
    variables = dict(line.split("=", 1) for line in out(jailer.run(["env"], env={"A": "b c"})).splitlines())
    assert {"PATH", "HOME", "LANG", "TMPDIR", "A"} <= variables.keys() and "CANARY" not in variables
    assert variables["PATH"].startswith(os.path.dirname(sys.executable) + ":")


def test_signals_and_umask_are_as_after_a_login():
    previous = os.umask(0o077)
    try:
        result = jailer.run(["sh", "-c", "umask; exec grep -E '^Sig(Ign|Blk)' /proc/self/status"])
    finally:
        os.umask(previous)
    assert out(result).split() == ["0022", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16]
