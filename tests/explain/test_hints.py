"""What explain() says of ordinary commands that fail in a jail."""

import dataclasses
import io
import pickle
import re
import subprocess
import sys
import time
import zipfile

import pytest
from host import has_32_bit_abi

import jailer

NO_PATH = "PATH=/none; "  # for a program that this host may have
C_PROGRAM = "echo 'int f(); int main() { return f(); }' >m.c; echo 'int f() { return 0; }' >f.c; "
WHEEL = "tiny-1-py3-none-any.whl"
POLICY_WORDS = re.compile(
    r"\b(?:raise (?!its)\w|set \w+=|read_only|to writable|in allow_hosts\.|to allow_hosts|use workspace_mode|"
    r"an image|profile of your own|allow\(|resolve=)",
    re.IGNORECASE,
)


def files():
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    return {WHEEL: wheel.getvalue(), "p/package.json": '{"name": "p", "version": "1.0.0"}', "a": ""}


def python(code):
    return ["python3", "-S", "-c", code]


def assert_a_model_can_follow(result):
    """Each change of policy comes after the words that hand it to the user."""
    for sentence in re.split(r"(?<=\.) ", result.explain(fixed_policy=True)):
        assert not POLICY_WORDS.search(re.split("[Aa]sk the user to", sentence)[0]), sentence


FAILURES = [
    # Toolchains, as each kind of caller reports a missing program.
    (NO_PATH + "cargo build", {}, 'toolchains=["rust"]'),
    (NO_PATH + "/bin/sh -c npx", {}, 'toolchains=["node"]'),
    ("env PATH=/none gofmt", {}, 'toolchains=["go"]'),
    (NO_PATH + "/usr/bin/timeout 9 gradle", {}, 'toolchains=["java"]'),
    ("echo 'all: ; python3.99 x' | make -f -", {}, 'toolchains=["python"]'),
    (python("import subprocess; subprocess.run(['rustup'], env={'PATH': '/none'})"), {}, '["rust"]'),
    ("""node -e 'child_process.execFileSync("rustc", {env: {PATH: "/none"}})'""", {}, '["rust"]'),
    (["cargo"], {"env": {"PATH": "/none"}}, 'toolchains=["rust"]'),
    ("/home/someone/.cargo/bin/cargo", {}, 'toolchains=["rust"]'),
    ("no-such-tool", {}, "read_only and add its folder to PATH"),
    (["ls -l"], {}, "a string goes to a shell"),
    # Interpreters and libraries.
    ("echo '#!/no/such' >s; chmod +x s; ./s", {}, "lacks the interpreter"),
    (C_PROGRAM + "gcc -shared f.c -o libf.so && gcc m.c -L. -lf && ./a.out", {}, "LD_LIBRARY_PATH"),
    (python("import nothing"), {"caller_packages": False}, "caller_packages=False"),
    # Installing.
    (f"python3 -m pip install --no-index --disable-pip-version-check {WHEEL}", {}, "venv=True"),
    (NO_PATH + "pip install tiny", {}, "venv=True"),
    ("npm install -g --offline ./p", {}, "--prefix ~/.local"),
    ("apt-get install --no-download tiny", {}, "install the package on the host"),
    ("dpkg -i tiny.deb", {}, "System packages cannot be installed"),
    # Root.
    ("sudo true", {}, "without sudo or su"),
    ("su -c true", {}, "without sudo or su"),
    ("chown root a", {}, "one user and one group"),
    ("tar cf t --owner=5 a; tar xf t --same-owner", {}, "--no-same-owner"),
    ("mount -t tmpfs none p", {}, "needs root"),
    ("mknod n c 1 3", {}, "needs root on the host"),
    ("busybox ping -c1 127.0.0.1", {}, "no ping leaves it"),
    (python("import socket; socket.socket().bind(('127.0.0.1', 80))"), {}, "below 1024"),
    ("""node -e 'net.createServer().listen(80, "127.0.0.1")'""", {}, "below 1024"),
    (NO_PATH + "docker version", {}, "cannot start containers"),
    (NO_PATH + "systemctl --version", {}, "no service manager"),
    # Devices and mounts.
    ("cat /dev/kvm", {}, "other device of the host"),
    (python("open('/dev/nvidia0')"), {}, "no GPU"),
    ("cat /dev/tty", {}, "no terminal"),
    ("ln a /tmp/b", {}, "separate mounts"),
    (python("import os; os.rename('a', '/tmp/b')"), {}, "separate mounts"),
    ("mkdir /data", {}, "the paths in writable"),
    ("""node -e 'fs.mkdirSync("/data")'""", {}, "the paths in writable"),
    ("echo x >/proc/sys/kernel/hostname", {}, "kernel's settings"),
    ("cat /home/someone/data.csv", {}, "none of the host's home folders"),
    # Limits.
    ("cp /bin/true /tmp; /tmp/true", {"tmp_exec": False}, "tmp_exec=True"),
    ("ulimit -n 999", {"open_files": 99}, "open_files=99"),
    ("echo warning >&2; head -c 2M /dev/zero 2>&1 >/tmp/x", {"tmp_size": "1M"}, "tmp_size=1M"),
    ("sleep 9", {"timeout": 0.05}, "raise timeout"),
    ("kill -SEGV $$", {}, "stack=8M"),
]


@pytest.mark.parametrize(("command", "options", "words"), FAILURES, ids=lambda value: str(value)[-30:])
def test_a_failure_is_given_its_cause(command, options, words):
    result = jailer.run(command, files=files(), **options)
    assert words in result.explain(), result.stderr
    assert result.explain().count(". ") <= 4, "it blames one thing"
    assert pickle.loads(pickle.dumps(result)).explain() == result.explain()
    assert_a_model_can_follow(result)
    succeeded = dataclasses.replace(result, status=jailer.Status.EXITED, exit_code=0, exec_errno=None)
    assert re.fullmatch(r"The command succeeded\.( The system call \w+ was refused\.)*", succeeded.explain())


@pytest.mark.parametrize(
    "command",
    [
        "cat missing",
        "./missing",
        "/tmp/venv/bin/python",
        "cat /etc/no-such-file /opt/no-such/file ~/missing",
        "cd /opt",
        "chown",
        "ls /dev/pts/99",
        python("import nothing"),
    ],
)
def test_a_failure_that_is_not_the_jails_gets_no_hint(command):
    assert re.fullmatch(r"The command exited with code \d+\.", jailer.run(command).explain())


# These programs are not installed for the tests, or would try to reach a service.
@pytest.mark.parametrize(
    ("said", "words"),
    [
        (
            'sudo: The "no new privileges" flag is set, which prevents sudo from running as root.',
            "without sudo",
        ),
        ("ERROR:  While executing gem ... (Gem::FilePermissionError)", "--user-install"),
        ("Read-only file system @ dir_s_mkdir - /var/lib/gems", "--user-install"),
        ("error: externally-managed-environment", "venv=True"),
        ("EAI_AGAIN\nERROR: No matching distribution found for tiny", "allow_hosts. To install, pip also"),
        ("Cannot connect to the Docker daemon at unix:///var/run/docker.sock.", "cannot start containers"),
        ('exec: "cargo": executable file not found in $PATH', '["rust"]'),
        ("listen tcp :80: bind: permission denied", "below 1024"),
        ("Error: Can't open display: ", "no screen"),
        (
            'socket "/var/run/mysqld/mysqld.sock" failed: No such file or directory',
            "Start a server in the jail",
        ),
        ("ModuleNotFoundError: No module named 'encodings'", '["python"]'),
    ],
)
def test_the_messages_of_other_programs(said, words):
    assert words in jailer.run("cat >&2; exit 1", input=said).explain()


@pytest.mark.skipif(not has_32_bit_abi(), reason="this kernel has no 32-bit ABI")
@pytest.mark.parametrize("ending", ["exec ./a", "./a 2>/dev/null || exit 1"])
def test_a_32_bit_program_is_not_taken_for_a_deep_recursion(ending):
    source = ".globl _start\n_start: mov $1, %eax\nint $0x80\nhlt\n"
    result = jailer.run(f"as --32 -o a.o && ld -m elf_i386 a.o -o a && {ending}", input=source)
    assert "32-bit program" in result.explain() and "stack" not in result.explain()


@pytest.mark.parametrize("command", ["ln f /tmp/f", "mv f /tmp/f; ln /tmp/f g"])
def test_a_hard_link_from_an_overlay_is_not_taken_for_a_renamed_folder(tmp_path, command):
    (tmp_path / "f").touch()
    explanation = jailer.run(command, workspace=tmp_path).explain()
    assert "separate mounts" in explanation and "workspace_mode" not in explanation


@pytest.mark.parametrize("command", ["touch f", "mkdir -p $PWD/lib/node_modules"])
def test_a_read_only_workspace_is_not_offered_for_writing(tmp_path, command):
    result = jailer.run(command, workspace=tmp_path, workspace_mode="ro")
    assert 'workspace_mode is "ro"' in result.explain() and "Only the workspace" not in result.explain()
    assert_a_model_can_follow(result)


def test_a_toolchain_that_the_policy_has_is_not_advised():
    explanation = jailer.run(NO_PATH + "jshell", toolchains=["java"]).explain()
    assert "no 'jshell'" in explanation and "toolchains" not in explanation


@pytest.mark.parametrize(
    "hint",
    [
        'add "a.test" to allow_hosts',
        'add Rule("a.test", methods=["PUT"]) to allow_hosts',
        "connect to the final host, and add that to allow_hosts",
        'call allow("a.test") on the sandbox',
        'use https, or name the address: resolve={"a.test": ADDRESS}',
        "start fewer at once, or raise pids",
        "do without it, or allow it in a seccomp profile of your own",
    ],
)
def test_a_denials_advice_is_for_the_user_and_only_after_a_failure(hint):
    failed = dataclasses.replace(jailer.run(["false"]), denials=[jailer.Denial("network", "a.test", hint)])
    assert hint in failed.explain()
    assert_a_model_can_follow(failed)
    succeeded = dataclasses.replace(failed, exit_code=0)
    assert succeeded.explain() == "The command succeeded. Network access to a.test was refused."


@pytest.mark.parametrize(
    "line",
    [
        *("a", "/a", ": ", "`", "\x1b[", "1: ", "sh: ", "bind ", "chown(", "/tmp/", "/dev/", " lib", "E: "),
        *("/opt/a/\x1b[2J: not found ", "x\x07y: command not found\n", "No such file: '/etc/a' ", "\u202e"),
    ],
)
def test_any_output_costs_little_and_is_not_repeated(tmp_path, line):
    flood = ("not found " + line * (1000 // len(line)) + "\n") * 8000
    denial = jailer.Denial("network", flood, flood)
    result = jailer.run(["false"], workspace=tmp_path, tmp_exec=False)
    result = dataclasses.replace(result, stdout=flood, stderr=flood, denials=[denial])
    start = time.process_time()
    explanation = result.explain()
    assert time.process_time() - start < 2
    assert explanation.isprintable() and len(explanation) < 1000


def test_a_run_does_not_import_the_explanations():
    code = "import jailer, sys; jailer.run('exit 1'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "jailer._sandbox.result" in loaded and "explanation" not in loaded
