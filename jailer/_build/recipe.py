"""Reads and checks a Dockerfile and its .dockerignore. It runs nothing, and opens no image."""

from __future__ import annotations

import codecs
import os
import stat
from collections.abc import Mapping
from typing import NamedTuple

from .._base.errors import PolicyError
from .._base.paths import is_within
from .._base.wording import prefix_errors, show
from .._policy.paths import host_path
from .._policy.values import StrPath
from .context import Context
from .plan import SettingsOf, plan
from .steps import Stage
from .syntax import patterns
from .trees import resolve

MAX_SIZE = 4 << 20
_NAMES = ("Dockerfile", "dockerfile", "Containerfile")


class Recipe(NamedTuple):
    """All that says what to build."""

    context: str
    name: str  # of the Dockerfile, for messages
    text: str
    ignored: tuple[str, ...]  # the patterns of .dockerignore
    target: str | None
    build_args: Mapping[str, str]

    def stages(self, settings_of: SettingsOf = lambda image: None) -> list[Stage]:
        return plan(self.name, self.text, self.target, self.build_args, settings_of)

    @property
    def images(self) -> list[str]:
        """The images that the target's stages start from or copy from."""
        return list(dict.fromkeys(stage.base for stage in self.stages() if isinstance(stage.base, str)))


def load(
    context: StrPath,
    *,
    dockerfile: StrPath | None = None,
    text: str | None = None,
    target: str | None = None,
    build_args: Mapping[str, str] | None = None,
) -> Recipe:
    """`dockerfile` is relative to the context, and `text` stands in for a file.

    A PolicyError names each line that is wrong or unsupported.
    """
    if isinstance(context, str) and ("://" in context or context.startswith("git@")):
        raise PolicyError("the context must be a folder: a URL is not supported")
    given = host_path(context, "context")
    if not os.path.isdir(folder := os.path.realpath(given)):
        raise PolicyError(f"the context {given} is not a folder")
    if target is not None and not isinstance(target, str):
        raise PolicyError(f"target must be the name of a stage, not {show(target)}")
    if text is not None and dockerfile is not None:
        raise PolicyError("a Dockerfile is given both as a path and as text: keep one of them")
    name, ignore = "Dockerfile", None
    if text is None:
        home, name = _locate(given, folder, dockerfile)
        if (text := _read(home, name)) is None:
            raise PolicyError(f"there is no {name} in {home}")
        ignore = _read(home, f"{name}.dockerignore")
    if ignore is None:
        ignore = _read(folder, ".dockerignore") or ""
    with prefix_errors(".dockerignore"):
        patterns(ignored := tuple(ignore.split("\n")))
    recipe = Recipe(folder, name, text, ignored, target, _checked(build_args))
    recipe.stages()
    return recipe


def _locate(given: str, context: str, dockerfile: StrPath | None) -> tuple[str, str]:
    """A folder that the Dockerfile's links may not leave, and its path in there."""
    if dockerfile is None:
        return context, next((name for name in _NAMES if os.path.lexists(f"{context}/{name}")), _NAMES[0])
    path = host_path(dockerfile, "dockerfile", given)
    for top in (given, context):
        if is_within(path, top):
            return context, os.path.relpath(path, top)
    return os.path.realpath(os.path.dirname(path)), os.path.basename(path)


def _read(folder: str, name: str) -> str | None:
    path = os.path.join(folder, name)
    if not is_within(os.path.realpath(path), folder):
        raise PolicyError(f"{path} is a link that leads out of {folder}")
    try:
        with Context(folder) as tree:
            found = resolve(tree, os.path.relpath(os.path.realpath(path), folder))
            if (node := tree.node(found)) is None:
                return None
            if not stat.S_ISREG(node.mode):
                raise PolicyError(f"{path} is not a regular file")
            with tree.open(found) as file:
                return decoded(file.read(MAX_SIZE + 1), path)
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}") from None


def decoded(content: bytes, name: str) -> str:
    if len(content) > MAX_SIZE:
        raise PolicyError(f"{name} is larger than {MAX_SIZE >> 20} MiB")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes files
        return content.decode("utf-16", "replace")
    return content.decode("utf-8-sig", "surrogateescape")


def _checked(build_args: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(build_args, Mapping | None):
        raise PolicyError(f"build_args must map names to strings, not be a {type(build_args).__name__}")
    for name, value in (build_args or {}).items():
        if not isinstance(name, str) or not isinstance(value, str) or "\0" in name + value:
            raise PolicyError(f"build_args must map names to strings with no NUL, and {show(name)} does not")
    return dict(build_args or {})
