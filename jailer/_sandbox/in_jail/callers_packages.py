"""Lets the jail's venv import the caller's packages, wherever it has none of its own by that name.

A .pth file of the venv calls `add` as Python starts, after the venv's other .pth files.
"""

import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

PathFinder = sys.modules["_frozen_importlib_external"].PathFinder
added = False


class VenvFirst:
    """An editable install may be an import hook, and the order of sys.path does not rank those."""

    def __init__(self, callers_paths: "list[str]", own_hooks: "list[object]") -> None:
        self.callers_paths, self.own_hooks = callers_paths, own_hooks

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if path is not None or name in sys.stdlib_module_names or name in sys.builtin_module_names:
            return None
        spec: ModuleSpec | None = PathFinder.find_spec(
            name, [entry for entry in sys.path if entry not in self.callers_paths]
        )
        if spec and spec.loader:  # the parts of a namespace package may lie on both sides
            return spec
        specs = (hook.find_spec(name, None, target) for hook in self.own_hooks)  # type: ignore[attr-defined]
        return next(filter(None, specs), None)


def is_isolated_build() -> bool:
    """pip and PDM run a build under the venv's Python, with a sitecustomize that takes the venv's folders off
    sys.path. It would miss the caller's, and the hooks that those install."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    return "PYTHONNOUSERSITE" in os.environ and any(
        os.path.exists(f"{folder}/sitecustomize.py") for folder in folders
    )


def add(folders: "list[str]", pip_wheel: "str | None") -> None:
    global added
    if added or is_isolated_build():
        return
    added = True
    own_paths, own_hooks = sys.path[:], sys.meta_path[:]
    for folder in folders:
        site.addsitedir(folder)
    callers_paths = [entry for entry in sys.path if entry not in own_paths]  # a .pth file may put some first
    sys.path[:] = own_paths + callers_paths
    if pip_wheel and not any(os.path.isdir(f"{entry}/pip") for entry in sys.path):
        sys.path.append(pip_wheel)
    if not callers_paths or PathFinder not in own_hooks:
        return
    at = own_hooks.index(PathFinder)
    before, after = own_hooks[:at], [hook for hook in own_hooks[at + 1 :] if hasattr(hook, "find_spec")]
    callers_hooks = [hook for hook in sys.meta_path[: sys.meta_path.index(PathFinder)] if hook not in before]
    if after or callers_hooks:
        first = VenvFirst(callers_paths, [*after])
        sys.meta_path[: sys.meta_path.index(PathFinder)] = [*before, first, *callers_hooks]
