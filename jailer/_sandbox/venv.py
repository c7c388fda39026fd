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
from .._host.interpreter import PYTHON_NAMES, VERSIONED, base_executable, calling_interpreter, venv_settings
from .._jail.files import KEEP_MODE
from .._policy.policy import Policy
from .._workspace.entries import Entry
from .scripts import source_of

_PYTHON = f"{VENV}/bin/python"
_PACKAGES = f"lib/{VERSIONED}/site-packages"
_DEBIANS_WHEELS = "/usr/share/python-wheels"
_LONGEST_SCRIPT = 16_384
_NO_PIP = "jailer: this Python has neither pip nor ensurepip, so its venv has no pip. Install pip for it"
_PIP = f"""import importlib.util, sys
if importlib.util.find_spec("pip") is None:
    print("{_NO_PIP} on the host (on Debian: python3-venv).", file=sys.stderr)
    sys.exit(127)
from pip._internal.cli.main import main
sys.exit(main())
""".encode()
_ACTIVATE = f'export VIRTUAL_ENV={VENV} PATH="{VENV}/bin:$PATH"\ndeactivate() {{ :; }}\n'
# For an image, whose Python only it knows. Where it has no pip of its own, ensurepip may bring one.
IN_IMAGE = f"""
python3 -m venv --without-pip --system-site-packages {VENV} || exit
if {_PYTHON} -c 'import pip' 2>/dev/null; then
    printf '#!/bin/sh\\nexec {_PYTHON} -m pip "$@"\\n' | tee {VENV}/bin/pip >{VENV}/bin/pip3
    chmod +x {VENV}/bin/pip {VENV}/bin/pip3
elif ! {_PYTHON} -m ensurepip --default-pip >/dev/null 2>&1; then
    printf '#!/bin/sh\\necho "{_NO_PIP} in the image." >&2\\nexit 127\\n' |
        tee {VENV}/bin/pip >{VENV}/bin/pip3
    chmod +x {VENV}/bin/pip {VENV}/bin/pip3
fi
"""


def entries(policy: Policy) -> Iterator[Entry]:
    with_packages = policy.caller_packages
    if calling_interpreter().executable is None:
        raise UnsupportedError("venv=True needs sys.executable, and this Python is embedded")
    for folder in ("bin", "lib", f"lib/{VERSIONED}", _PACKAGES):
        yield Entry(folder, "folder", KEEP_MODE)
    yield Entry("lib64", "link", target="lib")
    for name in PYTHON_NAMES:
        yield Entry(f"bin/{name}", "link", target=base_executable())
    yield _file("pyvenv.cfg", venv_settings())
    yield _file("bin/activate", _ACTIVATE.encode())
    folders = [folder for folder in (*site.getsitepackages(), site.USER_SITE) if folder in sys.path]
    wheel = _pip_wheel()
    call = (
        f"import _callers_packages; _callers_packages.add({folders if with_packages else []!a}, {wheel!a})\n"
    )
    yield _file(f"{_PACKAGES}/zzzz_callers_packages.pth", call.encode())  # they are read in order of name
    yield _file(f"{_PACKAGES}/_callers_packages.py", source_of("callers_packages.py"))
    if not (with_packages or wheel):
        yield from _copy_of_pip()
    scripts = _callers_scripts(policy._withheld.installed) if with_packages else {}
    for name, body in (scripts | dict.fromkeys(("pip", "pip3"), _PIP)).items():
        yield _file(f"bin/{name}", f"#!{_PYTHON}\n".encode() + body, 0o755)


def _file(path: str, content: bytes, mode: int = 0o644) -> Entry:
    return Entry(path, "file", mode, chunks=lambda: iter([content]))


def _pip_wheel() -> str | None:
    """ensurepip's. Where the caller's packages bring no pip, as in a venv of uv's, pip runs from this."""
    bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in filter(None, (sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled, _DEBIANS_WHEELS)):
        if wheels := glob.glob(f"{glob.escape(folder)}/pip-*.whl"):
            return os.path.realpath(max(wheels))
    return None


def _copy_of_pip() -> Iterator[Entry]:
    """For a Python with pip and no ensurepip, whose packages the jail does not see."""
    spec = importlib.util.find_spec("pip")
    for top in (spec and spec.submodule_search_locations) or ():
        for folder, below, names in os.walk(top):
            below[:] = [name for name in below if name != "__pycache__"]
            inside = f"{_PACKAGES}/pip{folder.removeprefix(top)}"
            yield Entry(inside, "folder", KEEP_MODE)
            for name in names:
                with open(f"{folder}/{name}", "rb") as file:
                    yield _file(f"{inside}/{name}", file.read())


def _callers_scripts(withheld: tuple[str, ...]) -> dict[str, bytes]:
    """Such as pytest. Under the caller's own Python they would not see what the jail installs."""
    folder, scripts = os.path.dirname(sys.executable), {}
    for entry in os.scandir(folder) if not folder.startswith(("/usr/bin", "/bin")) else ():
        if withheld and os.path.realpath(entry.path) in withheld:
            continue
        with contextlib.suppress(OSError, ValueError):
            if entry.is_file(follow_symlinks=False) and entry.stat().st_size < _LONGEST_SCRIPT:
                with open(entry.path, "rb") as file:
                    first, body = file.readline(), file.read()
                home, name = os.path.split(os.fsdecode(first[2:]))
                if first.startswith(b"#!/") and name.startswith("python") and os.path.samefile(home, folder):
                    scripts[entry.name] = body
    return scripts
