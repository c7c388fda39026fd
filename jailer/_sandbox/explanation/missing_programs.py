"""Hints for a program that the jail could not find, or whose interpreter it could not."""

from __future__ import annotations

import os
import re

from ..._base.wording import show
from . import installers, machine, privileges
from . import system_paths as system
from .clues import Clues
from .hint import Hint
from .host_paths import PLAIN, Found, HostPaths, Where
from .missing_paths import folders_in, unshared

_TOOLCHAINS = {
    "rust": r"cargo(?:-clippy|-fmt)?|rust(?:c|up|doc|fmt|-analyzer|-gdb|-lldb)|clippy-driver",
    "node": r"node|nodejs|npm|npx|corepack|yarn|pnpm",
    "go": r"go|gofmt",
    "java": r"java|java[cp]|javadoc|jar|jarsigner|jshell|jlink|jdeps|jpackage|keytool|mvn|gradle",
    "python": r"(?:python|pypy)[0-9.]{0,6}t?",
}
_OF_A_MANAGER = r"/\.?(?:cargo|rustup|nvm|fnm|volta|pyenv|uv|sdkman|jdks|asdf|mise|goenv|gvm)/|conda|forge"
_NO_STANDARD_LIBRARY = r"No module named 'encodings'|libpython3[\w.]{1,20}: cannot open shared object"
_VENVS = (".venv", "venv")
_NO_LFS = r"'git-lfs' was not found|'lfs' is not a git command|cannot run git-lfs"
_ON_PATH = "add its folder to PATH in env"


def hint(clues: Clues, host: HostPaths) -> list[Hint]:
    if clues.lacks("git-lfs") or clues.says(_NO_LFS):
        lfs = Hint(
            "Git is set up to use Git LFS, and the jail has no git-lfs program.",
            outside="install it among the host's system programs or in the image, or share it with "
            f"read_only and {_ON_PATH}",
        )
        return [lfs]
    for name in clues.missing_programs:
        if found := (_by_path if "/" in name else _by_name)(name, clues, host):
            return [found]
    return _missing_module(clues, host)


def _missing_module(clues: Clues, host: HostPaths) -> list[Hint]:
    context = clues.context
    if clues.says(_NO_STANDARD_LIBRARY) and "python" not in context.toolchains:  # a venv made with --copies
        return [Hint("The jail does not see the rest of that Python.", outside=_share_toolchain("python"))]
    if not clues.says(r"No module named (?!'?pip'?$)"):
        return []
    # A shell passes over a venv's broken link in silence, and runs the next Python on PATH.
    for name in (f"{venv}/bin/python" for venv in _VENVS if context.workspace):
        if found := _leads_out(name, host.follow(f"{context.workspace}/{name}"), clues, host):
            return [found._replace(cause=f"Another Python ran in place of the project's. {found.cause}")]
    if context.caller_packages or context.own_root:
        return []
    cause = "The jail's Python comes with its standard library only (caller_packages=False)."
    if context.venv:
        return [Hint(cause, "install the package with pip")]
    return [Hint(cause, "do without the package", "set venv=True, so that pip can install it")]


def _share_toolchain(toolchain: str) -> str:
    if toolchain == "python":
        return 'set toolchains=["python"] for one of uv, pyenv or conda, or share any other with read_only'
    return f'set toolchains=["{toolchain}"], if the host has it in a home folder'


def _by_name(name: str, clues: Clues, host: HostPaths) -> Hint | None:
    if not re.fullmatch(r"[\w.+@-]{1,64}", name, re.ASCII):
        return None
    context, in_jail = clues.context, folders_in(clues.context.path)
    for folder in in_jail:
        if found := _broken(f"{folder}/{name}", clues, host):
            return found
    for folder in folders_in(os.environ.get("PATH", "")):
        if folder not in in_jail and (found := _off_path(name, folder, host)):
            return found
    for venv in _VENVS if context.workspace else ():
        if found := _broken(f"{context.workspace}/{venv}/bin/{name}", clues, host):
            return found
    if name in privileges.PROGRAMS or name in installers.PROGRAMS:
        return None
    where = "the image" if context.own_root else "the system folders that the jail sees"
    cause = f"There is no {show(name)} on PATH in {where}."
    if machine.can_install(context):
        return Hint(cause, "install it with the image's package manager")
    if toolchain := _toolchain(name, clues):
        return Hint(cause, outside=_share_toolchain(toolchain))
    if context.own_root:
        return Hint(
            cause, "use another program", "use an image that has it", machine=machine.for_installing(context)
        )
    return Hint(cause, "use another program", f"share it with read_only and {_ON_PATH}")


def _by_path(path: str, clues: Clues, host: HostPaths) -> Hint | None:
    for spelling in dict.fromkeys((os.path.join(clues.context.entered, path), path)):
        if found := _broken(spelling, clues, host):
            return found
    if any(f"{path}: " in line for line in clues.lines_with(r"required file not found|bad interpreter")):
        return Hint(
            f"{show(path)} is there, but the jail lacks the interpreter that its #! line or its ELF header "
            "names. A #! line also fails if it ends in CRLF.",
            "run it with an interpreter that the jail has",
            "share that one with read_only",
        )
    is_managed = path.startswith("/") and re.search(_OF_A_MANAGER, path) and not host.is_shared(path)
    if is_managed and (toolchain := _toolchain(path, clues)):
        cause = "The jail sees only the host's system folders, and the toolchains that its policy names."
        return Hint(cause, outside=_share_toolchain(toolchain))
    return None


def _toolchain(path: str, clues: Clues) -> str | None:
    """The toolchain that would bring a program, unless the jail has it already."""
    name = os.path.basename(path)
    wanted = (toolchain for toolchain, programs in _TOOLCHAINS.items() if re.fullmatch(programs, name))
    return next((toolchain for toolchain in wanted if toolchain not in clues.context.toolchains), None)


def _off_path(name: str, folder: str, host: HostPaths) -> Hint | None:
    """For a folder on the caller's PATH."""
    found = host.follow(f"{folder}/{name}")
    if found.real == "/usr/bin/snap":
        return Hint(f"On the host {name} is a snap, and snaps cannot run in a jail.")
    if found.where is Where.UNSHARED:
        return unshared(found, host, also=_ON_PATH)
    if found.where is Where.SHARED and found.real:
        return Hint(f"{show(name)} is in {show(folder)}, which is not on the jail's PATH.", "give its path")
    return None


def _broken(path: str, clues: Clues, host: HostPaths) -> Hint | None:
    """For a program that leads out of the jail, by a link or by its first line."""
    found, name = host.follow(path), os.path.basename(path)
    if found.where is not Where.SHARED:
        return _leads_out(name, found, clues, host)
    head = host.head(found)
    if head.startswith(b"\x7fELF\x01"):
        return Hint(f"{show(name)} is a 32-bit program, and no jail runs those.", "use a 64-bit build")
    if line := re.match(rb"#![ \t]*(/[^ \t\n]+)", head):
        interpreter = os.fsdecode(line[1])
        if interpreter.endswith("\r"):
            return Hint(f"The #! line of {show(name)} ends in CRLF.", "give the file Unix line endings")
        found = host.follow(interpreter, named_by=found.real)
        return _leads_out(name, found, clues, host, os.path.basename(interpreter))
    return None


def _leads_out(name: str, found: Found, clues: Clues, host: HostPaths, interpreter: str = "") -> Hint | None:
    what = f"The interpreter of {show(name)}" if interpreter else show(name)
    if found.where is Where.UNSHARED:
        return unshared(found, host, what)
    if found.where is not Where.OUTSIDE:
        return None
    # The rest is judged by the text of the link, which the jail can read for itself.
    target, package = found.unseen, system.package_of(found.unseen)
    cause = f"{what} leads to a place that the jail does not see."
    if system.holds_data(target) or system.path_sounds_secret(target, among_programs=True):
        return Hint(cause)
    if package and found.by_system and PLAIN.fullmatch(target):
        cause = f"{what} leads to {target}, which the jail does not see."
        return Hint(cause, outside=f'share it with read_only=["{package}"], if the host has it')
    if toolchain := _toolchain(interpreter or name, clues):
        return Hint(cause, outside=_share_toolchain(toolchain))
    return Hint(cause, outside="share the program's folder with read_only")
