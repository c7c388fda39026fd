"""Adds to a spec what its policy's toolchains, and the Python files in its workspace, call for."""

from __future__ import annotations

import os
import re

from .._base.names import HOME
from .._base.paths import is_below, is_within
from .._host.interpreter import PYTHON_NAMES, calling_interpreter
from .._host.system import host_system
from .._jail.spec import JailSpec
from .._policy.policy import Policy
from .scripts import FOLDER

_USUAL_VENVS = (".venv", "venv", "env")
_CHECKS = f"{FOLDER}/venv-check"
# A shell passes over a dead link on PATH, so after `activate` it would silently run the caller's Python.
_CHECK = b"""#!/bin/sh
set -f; IFS=: _jailer_passed=
for _jailer_path in $PATH; do
    _jailer_path=${_jailer_path:-.}/${0##*/}
    if [ "$_jailer_path" -ef "$0" ]; then
        _jailer_passed=1
    elif [ "$_jailer_passed" ]; then
        [ -x "$_jailer_path" ] && exec "$_jailer_path" "$@"
    elif [ -L "$_jailer_path" ] && [ ! -e "$_jailer_path" ]; then
        printf 'jailer: %s leads to %s, which this jail cannot see. %s\\n' >&2 \\
            "$_jailer_path" "$(readlink -m "$_jailer_path")" \\
            'toolchains=["python"] shares the interpreters of uv, pyenv and conda, and read_only any other.'
        exit 127
    fi
done
echo "${0##*/}: not found" >&2
exit 127
"""


def with_tools(spec: JailSpec) -> JailSpec:
    policy = spec.policy
    if policy.toolchains:
        from .._host.toolchains import find_toolchains

        untrusted = [*filter(None, [policy.workspace]), *(mount.src for mount in policy.writable)]
        tools = find_toolchains(policy.toolchains, home_in_jail=HOME, untrusted=untrusted)
        spec = spec._replace(
            shared=tuple(tools.shared),
            masked=tuple(tools.masked),
            path=tuple(tools.path),
            last_on_path=tuple(tools.last_on_path),
            environment=(*spec.environment, *tools.env.items()),
        )
    if not policy.workspace:
        return spec
    on_host = not (policy.image or policy.rootfs)
    if on_host and ("python" in policy.toolchains or _has_dead_venv(policy.workspace, spec)):
        checks = ((f"{_CHECKS}/{name}", _CHECK) for name in PYTHON_NAMES)
        spec = spec._replace(files=(*spec.files, *checks), ahead_of_python=(_CHECKS,))
    if policy._withholds:
        spec = spec._replace(policy=_hiding_packages(policy, os.path.realpath(policy.workspace)))
    return spec


def _hiding_packages(policy: Policy, workspace: str) -> Policy:
    """Packages that are installed in the workspace are kept out as `hide` would keep them out."""
    from .._host.packages import withheld_by

    paths = (path for path in withheld_by(policy).installed if is_below(path, workspace))
    names = (os.path.relpath(path, workspace) for path in paths)
    patterns = ["/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", name) for name in names]
    return policy.replace(hide=[*policy.hide, *patterns])


def _has_dead_venv(workspace: str, spec: JailSpec) -> bool:
    """The jail can tell the answer, so it depends on no path that the jail is unable to look at itself."""
    for name in _USUAL_VENVS:
        if target := _interpreter_of(workspace, f"{name}/bin"):
            interpreter, system = calling_interpreter(spec.policy.caller_packages), host_system()
            links = [path for path, _ in (*system.links, *interpreter.links)]
            seen = [*system.folders, *interpreter.shared, *spec.shared, *links]
            if ".." in target.split("/") or not any(is_within(target, folder) for folder in seen):
                return True
            real = os.path.realpath(target)
            if not (any(is_within(real, folder) for folder in seen) and os.path.exists(real)):
                return True
    return False


def _interpreter_of(workspace: str, folder: str) -> str | None:
    """The text of the link by which a venv's bin folder leads to its interpreter."""
    name, path = "python", f"{workspace}/{folder}"
    if not os.path.isdir(path) or os.path.islink(path) or os.path.islink(os.path.dirname(path)):
        return None
    for _ in PYTHON_NAMES:
        try:
            name = os.readlink(f"{path}/{name}")
        except OSError:
            return None
        if "/" in name:
            return name
    return None
