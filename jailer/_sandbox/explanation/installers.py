"""Hints for package managers, which by default write where a jail cannot."""

from __future__ import annotations

from collections.abc import Iterator

from ..._base.names import VENV
from .clues import Clues, absolute_paths
from .hint import Hint
from .limits import NO_NETWORK, READ_ONLY
from .workspace_paths import in_workspace

_SYSTEM = (
    r"^[EW]: .{0,80}(?:/var/lib/(?:apt|dpkg)|/var/cache/apt|/etc/apt)"
    r"|^dpkg: error: (?:requested operation requires superuser|unable to access .{0,20}dpkg)"
    r"|has to be run with superuser privileges|You need to be root to perform this command"  # dnf, yum
    r"|^ERROR: Unable to (?:lock database|open log)"  # apk
    r"|cannot perform this operation unless you are root|Root privileges are required"  # pacman, zypper
)
_PIP = (
    r"externally[- ]managed|Can not perform a '--user' install|No module named '?pip'?$"
    r"|No virtual environment found"  # uv
)
PROGRAMS = ("pip", "pip3")
_OTHERS = (  # the sign of each, in a line about a read-only folder or by itself, and the way round
    ("/lib/node_modules", None, "npm", "install without -g, or with `--prefix ~/.local`"),
    ("/gems/", r"Gem::FilePermissionError", "gem", "use `gem install --user-install`"),
    (None, r"EnvironmentNotWritableError|NoWritableEnvsDirError", "conda", "use `conda create -p ~/env`"),
    (None, r"""^ *'lib = ".{1,255}"' is not writable""", "R", "give install.packages a `lib` under ~"),
)


def hints(clues: Clues) -> Iterator[Hint]:
    if clues.says(_SYSTEM):
        yield Hint(
            "System packages cannot be installed in a jail: it has no root user, and its system folders are "
            "read-only.",
            "use what is installed",
            "use an image that has the package"
            if clues.context.own_root
            else "install the package on the host, or name an image that has it",
        )
    # In a workspace that is read-only, the mode is the cause.
    paths = [path for line in clues.lines_with(READ_ONLY) for path in absolute_paths(line)]
    refused = "\n".join(path for path in paths if in_workspace(clues.context, path) is None)
    yield from _pip(clues, refused)
    for folder, sign, name, remedy in _OTHERS:
        if (folder and folder in f"{refused}/") or (sign and clues.says(sign)):
            yield Hint(f"The folder that {name} installs into is read-only in a jail.", remedy)


def _pip(clues: Clues, refused: str) -> Iterator[Hint]:
    elsewhere = "use `pip install --target DIR` and put DIR on PYTHONPATH"
    no_pip = any(name in PROGRAMS for name in clues.missing_programs)
    if no_pip or "/site-packages" in refused or "/dist-packages" in refused or clues.says(_PIP):
        if clues.context.venv:
            yield Hint(f"Only the Python in {VENV} can take packages.", f"use `{VENV}/bin/pip install`")
        elif no_pip or clues.says(r"No module named '?pip'?$"):
            yield Hint("The jail has no pip there.", "make a venv with `python3 -m venv`", "set venv=True")
        else:
            yield Hint("The jail's Python is read-only, so it takes no packages.", elsewhere, "set venv=True")
    elif (
        not clues.context.venv
        and clues.says(r"No matching distribution found")
        and (clues.result.denials or clues.says(NO_NETWORK))
        and not clues.says(r"Defaulting to user installation")
    ):
        yield Hint("To install, pip also needs a folder that it can write.", elsewhere, "set venv=True")
