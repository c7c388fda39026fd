"""Python installations, venvs and wheels, and callers that run on them."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import textwrap
import zipfile
from pathlib import Path

import jailer

VERSIONED = f"python{sysconfig.get_python_version()}"
PACKAGES = f"lib/{VERSIONED}/site-packages"
BASE = os.path.realpath(sys._base_executable)
_LEFT_OUT = ("site-packages", "test", "idlelib", "config-*", "lib2to3", "tkinter", "*.opt-?.pyc", "_test*")


def put(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)


def install_python(prefix):
    """A copy of this Python with no packages, laid out as uv, pyenv and conda lay theirs out."""
    library = sysconfig.get_path("stdlib")
    shutil.copytree(library, prefix / f"lib/{VERSIONED}", ignore=shutil.ignore_patterns(*_LEFT_OUT))
    for shared in Path(library).parent.glob(f"lib{VERSIONED}.so.1*"):
        shutil.copy(shared, prefix / "lib")
    (prefix / "bin").mkdir()
    shutil.copy(BASE, prefix / f"bin/{VERSIONED}")
    (prefix / "bin/python3").symlink_to(VERSIONED)
    return prefix


def make_venv(folder, executable=BASE):
    put(
        folder,
        {"pyvenv.cfg": f"home = {os.path.dirname(executable)}\ninclude-system-site-packages = false\n"},
    )
    put(folder, {"bin/activate": f'PATH="{folder}/bin:$PATH"\n'})
    (folder / PACKAGES).mkdir(parents=True)
    (folder / "bin/python3").symlink_to(executable)
    (folder / "bin/python").symlink_to("python3")
    return folder


def wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in files))
    return path


def environment(**more):
    """For another Python to import jailer, which PYTHONPATH does not bring into its jails."""
    paths = [os.path.dirname(jailer.__path__[0]), *site.getsitepackages()]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | {name: str(more[name]) for name in more}


def as_caller(python, code, **variables):
    """Runs the code under that Python, and returns what it passed to `tell`."""
    prelude = """
        import jailer, json, os, sys
        def tell(*values): print(json.dumps([getattr(v, "stdout", v) for v in values]))
    """
    command = [python, "-W", "ignore", "-c", textwrap.dedent(prelude) + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stderr
    return [value for line in done.stdout.splitlines() for value in json.loads(line)]
