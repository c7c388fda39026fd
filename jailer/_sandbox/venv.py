"""The jail's own venv. On the host's root it is written directly, which takes a millisecond and no Python."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator

from .._base.errors import UnsupportedError
from .._base.names import VENV
from .._host.interpreter import VERSIONED, calling_interpreter
from .._jail.files import KEEP_MODE
from .._workspace.entries import Entry

_PYTHON = f"{VENV}/bin/python"
_PACKAGES = f"lib/{VERSIONED}/site-packages"
_LONGEST_SCRIPT = 16_384
_PIP = b"import sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"
_ACTIVATE = f'export VIRTUAL_ENV={VENV} PATH="{VENV}/bin:$PATH"\ndeactivate() {{ :; }}\n'
# For an image, whose Python only it knows. Where it has no pip of its own, ensurepip may bring one.
IN_IMAGE = f"""
python3 -m venv --without-pip --system-site-packages {VENV} || exit
if {_PYTHON} -c 'import pip' 2>/dev/null; then
    printf '#!/bin/sh\\nexec {_PYTHON} -m pip "$@"\\n' | tee {VENV}/bin/pip >{VENV}/bin/pip3
    chmod +x {VENV}/bin/pip {VENV}/bin/pip3
else
    {_PYTHON} -m ensurepip --default-pip >/dev/null 2>&1 || :
fi
"""


def entries() -> Iterator[Entry]:
    if calling_interpreter().executable is None:
        raise UnsupportedError("venv=True needs sys.executable, and this Python is embedded")
    base = os.path.realpath(sys.executable)
    if not os.path.islink(sys.executable):  # a venv made with --copies
        base = os.path.realpath(getattr(sys, "_base_executable", base))
    for folder in ("bin", "lib", f"lib/{VERSIONED}", _PACKAGES):
        yield Entry(folder, "folder", KEEP_MODE)
    yield Entry("lib64", "link", target="lib")
    for name in ("python", "python3", VERSIONED):
        yield Entry(f"bin/{name}", "link", target=base)
    version = ".".join(map(str, sys.version_info[:3]))
    settings = f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\nversion = {version}\n"
    yield _file("pyvenv.cfg", settings.encode())
    yield _file("bin/activate", _ACTIVATE.encode())
    yield _file(f"{_PACKAGES}/_callers_packages.pth", os.fsencode("".join(_paths_to_add())))
    for name, body in (_callers_scripts() | dict.fromkeys(("pip", "pip3"), _PIP)).items():
        yield _file(f"bin/{name}", f"#!{_PYTHON}\n".encode() + body, 0o755)


def _file(path: str, content: bytes, mode: int = 0o644) -> Entry:
    return Entry(path, "file", mode, chunks=lambda: iter([content]))


def _paths_to_add() -> Iterator[str]:
    for folder in (*site.getsitepackages(), site.USER_SITE):
        if folder in sys.path:
            yield f"import site; site.addsitedir({folder!r})\n"
    if importlib.util.find_spec("pip") is None:  # as in a venv of uv's; pip runs from its wheel
        bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
        for folder in (bundled, "/usr/share/python-wheels"):
            yield from (f"{wheel}\n" for wheel in glob.glob(f"{glob.escape(folder)}/pip-*.whl")[:1])


def _callers_scripts() -> dict[str, bytes]:
    """Such as pytest. Under the caller's own Python they would not see what the jail installs."""
    folder, scripts = os.path.dirname(sys.executable), {}
    for entry in os.scandir(folder) if not folder.startswith(("/usr/bin", "/bin")) else ():
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False) and entry.stat().st_size < _LONGEST_SCRIPT:
                with open(entry.path, "rb") as file:
                    first, body = file.readline(), file.read()
                if first.startswith(os.fsencode(f"#!{folder}/python")):
                    scripts[entry.name] = body
    return scripts
