"""devcontainer.json, as Policy options.

The file comes from a repository, and is trusted no more than the code beside it. Whatever would give that
code more than a default jail does needs the caller's consent. Paths are judged after links are followed.
"""

from __future__ import annotations

import glob
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..._base.errors import PolicyError
from ..._base.names import USER
from ..._base.paths import is_within
from ..._base.wording import prefix_errors, show
from .. import converters
from ..container_env import Expander
from ..image_reference import check_reference
from ..limits import Limits, limits_of
from ..paths import host_path
from ..values import Mount, Origin, StrPath
from .devcontainer_build import ImageBuild
from .docker_flags import is_root, mount_fields, parse_run_args
from .documents import parse_json, read_file

_Value = TypeVar("_Value")

_HONOURED = (
    *("$schema", "name", "image", "init", "overrideCommand", "workspaceMount", "workspaceFolder", "mounts"),
    *("containerEnv", "remoteEnv", "runArgs", "privileged", "capAdd", "securityOpt"),
    *("build", "dockerFile", "context", "remoteUser", "containerUser"),
)
_OF_BUILD = ("dockerfile", "context", "args", "target", "cacheFrom")
_REFUSED = {
    "features": "jailer installs no features, so put their steps in a Dockerfile",
    "dockerComposeFile": "a jail is one container, not a set of services",
}
_HARMLESS = {
    "no command in the file is run": (
        *("initializeCommand", "onCreateCommand", "updateContentCommand", "postCreateCommand"),
        *("postStartCommand", "postAttachCommand", "waitFor"),
    ),
    "a user's ids and variables stay as they are": ("updateRemoteUserUID", "userEnvProbe"),
    "no port is forwarded": ("forwardPorts", "appPort", "portsAttributes", "otherPortsAttributes"),
    "meant for other tools": (
        *("customizations", "extensions", "settings", "hostRequirements", "shutdownAction", "secrets"),
        *("service", "runServices", "overrideFeatureInstallOrder"),
    ),
}
_KNOWN = (*_HONOURED, *_REFUSED, *(key for keys in _HARMLESS.values() for key in keys))
_TYPE_WORDS = {str: "a string in quotes", list: "a list", dict: "an object", bool: "true or false"}
_MAX_ITEMS = 1000  # argparse takes quadratic time
_MAX_NOTES = 30


def read_devcontainer(
    path: StrPath,
    build_policy: Callable[..., Any],
    allow_host_paths: bool | Iterable[StrPath] = False,
    allow_env: bool | Iterable[str] = False,
    allow_higher_limits: bool = False,
    ignore: Iterable[str] = (),
) -> dict[str, Any]:
    """The Policy options for a devcontainer.json, or for the project folder that has one.

    `allow_host_paths` names the host paths, with all below them, that the file may use, and `allow_env` the
    caller's variables that it may read; True allows any. `ignore` names keys to leave out. One UserWarning
    names what has no effect. `build_policy(**options)` lays options over the caller's own policy, which
    sets the highest limits and decides whether users exist. For a Dockerfile, "build" holds an ImageBuild.
    """
    file, project = _locate(host_path(path, "the dev container's path"))
    with prefix_errors(f"dev container {file}"):
        reader = _Reader(file, project, build_policy(), allow_host_paths, allow_env)
        document = parse_json(read_file(reader.readable(file, "the file")))
        if not isinstance(document, dict):
            raise PolicyError(f"must hold an object, not {show(document)}")
        left_out = _listed(ignore, "ignore")
        options = reader.read({key: value for key, value in document.items() if key not in left_out})
        allow_higher = converters.flag(allow_higher_limits, Origin("allow_higher_limits"))
        _check_limits(options, build_policy, allow_higher)
    if notes := reader.notes:
        more = f"; and {len(notes) - _MAX_NOTES} more" if len(notes) > _MAX_NOTES else ""
        shown = "; ".join(notes[:_MAX_NOTES])
        # Level 3 is the caller of Policy.from_devcontainer.
        warnings.warn(f"dev container {file}: not honoured: {shown}{more}", stacklevel=3)
    return options


def _locate(path: str) -> tuple[str, str]:
    """The file and its project. The project comes from the path as given, so no link can redirect it."""
    is_folder = os.path.isdir(path) and not path.endswith(".json")
    folder = path if is_folder else os.path.dirname(path)
    project = folder
    for candidate in (folder, os.path.dirname(folder)):
        if os.path.basename(candidate) == ".devcontainer":
            project = os.path.dirname(candidate)
    if not is_folder:
        return path, os.path.realpath(project)
    for name in (".devcontainer/devcontainer.json", ".devcontainer.json", "devcontainer.json"):
        if os.path.lexists(f"{folder}/{name}"):
            return f"{folder}/{name}", os.path.realpath(project)
    found = sorted(glob.glob(".devcontainer/*/devcontainer.json", root_dir=folder))
    if len(found) != 1:
        problem = f"has several, so name one: {show(found)}" if found else "has none"
        raise PolicyError(f"a devcontainer.json was looked for in {folder}, which {problem}")
    return f"{folder}/{found[0]}", os.path.realpath(project)


class _Reader:
    """Turns one parsed devcontainer.json into options, and notes what it does not honour."""

    def __init__(
        self,
        file: str,
        project: str,
        own: Any,
        allow_host_paths: bool | Iterable[StrPath],
        allow_env: bool | Iterable[str],
    ) -> None:
        self.notes: list[str] = []
        self._file, self._own = file, own
        self._users: dict[str, str] = {}  # by the setting that names each; the last one counts
        self._project = self._workspace = project
        self._declared = f"/workspaces/{os.path.basename(project)}"  # where the file expects the workspace
        if isinstance(allow_host_paths, bool):
            allow_host_paths = ["/"] if allow_host_paths else []
        paths = _listed(allow_host_paths, "allow_host_paths")
        self._allowed_paths = [os.path.realpath(host_path(path, "allow_host_paths")) for path in paths]
        self._any_env = allow_env is True
        self._allowed_env = [] if isinstance(allow_env, bool) else _listed(allow_env, "allow_env")
        self._container_env: dict[str, str | None] = {}
        self._expand = Expander(self._value_of)

    def read(self, document: dict[str, Any]) -> dict[str, Any]:
        self._review_keys(document)
        options = self._read_workspace(document)
        if not (self._own.image or self._own.rootfs):
            options |= self._read_root(document)
        self._note_user(document, "containerUser")
        options |= self._read_run_args(document)
        self._note_user(document, "remoteUser")
        options |= self._choose_user(document)
        self._place_mounts(options)
        for field in options.keys() & {"read_only", "writable"}:
            options[field] = [*getattr(self._own, field), *options[field]]
        if not self._own.tmp_exec:
            options.pop("tmp_exec", None)
        self._container_env = self._read_env(document, "containerEnv") | options.pop("env", {})
        remote = self._read_env(document, "remoteEnv")
        wanted = (self._container_env | remote).items()
        if env := {name: text for name, text in wanted if text is not None and name not in self._own.env}:
            options["env"] = dict(converters.environment(env, Origin("env")))
        return options

    def readable(self, path: str, what: str) -> str:
        """Where `path` really is, if the file may read there."""
        real = _real(path, what)
        if not is_within(real, self._project) and not self._consented(real):
            link = "" if real == path else f", which leads to {real!r},"
            raise PolicyError(
                f"{what} {show(path)}{link} is outside the workspace: to consent, name it in allow_host_paths"
            )
        return real

    def _consented(self, real: str) -> bool:
        return any(is_within(real, allowed) for allowed in self._allowed_paths)

    def _review_keys(self, document: dict[str, Any]) -> None:
        for key, kind in (("$schema", str), ("name", str), ("init", bool), ("overrideCommand", bool)):
            _get(document, key, kind, kind())
        for key, reason in _REFUSED.items():
            if document.get(key):
                raise PolicyError(
                    f"{key} cannot be honoured: {reason}; to go on without it, pass ignore=[{key!r}]"
                )
        for reason, keys in _HARMLESS.items():
            if present := [key for key in keys if document.get(key)]:
                self.notes.append(f"{', '.join(present)} ({reason})")
        by_lower_case = {key.lower(): key for key in _KNOWN}
        for key in document:
            if key not in _KNOWN:
                if meant := by_lower_case.get(re.sub(r"[\s_-]", "", key.lower())):
                    raise PolicyError(f"unknown key {show(key)}: did you mean {meant!r}?")
                self.notes.append(f"{show(key)} (an unknown key)")

    def _read_workspace(self, document: dict[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if text := self._expand(_get(document, "workspaceMount", str, "")):
            if mount_fields(text).get("type") != "bind":
                raise PolicyError("workspaceMount must have type=bind: jailer has no volumes")
            parsed = parse_run_args([f"--mount={text}"], folder=self._project)
            (mount,) = parsed.get("read_only") or parsed["writable"]
            self._workspace = self.readable(mount.src, "the workspaceMount")
            self._declared = mount.dst
            if "read_only" in parsed:
                options["workspace_mode"] = "ro"
        folder = self._expand(_get(document, "workspaceFolder", str, ""))
        if folder and os.path.normpath(folder) not in ("/workspace", self._workspace):
            self.notes.append(f"workspaceFolder {show(folder)} (it is at its host path and at /workspace)")
        return {"workspace": self._workspace, **options}

    def _read_root(self, document: dict[str, Any]) -> dict[str, Any]:
        if document.get("build") or document.get("dockerFile"):
            recipe = self._read_build(document)
            return {"build": recipe, "image": recipe.tag}
        if (image := document.get("image")) is not None:
            return {"image": self._read_image(image)}
        self.notes.append("there is no image, so the host's system folders serve")
        return {}

    def _read_build(self, document: dict[str, Any]) -> ImageBuild:
        build = _get(document, "build", dict, {})
        if others := [key for key in build if key not in _OF_BUILD and build[key]]:
            raise PolicyError(f"build has {show(others[0])}: only {', '.join(_OF_BUILD[:4])} can be honoured")
        if build.get("cacheFrom"):
            self.notes.append("build.cacheFrom (only earlier builds on this host are reused)")
        dockerfile = _get(document, "dockerFile", str, "") or _get(build, "dockerfile", str, "")
        if not dockerfile:
            raise PolicyError("build needs a dockerfile")
        context = _get(build, "context", str, "") or _get(document, "context", str, "")
        folder = os.path.dirname(self._file)
        dockerfile = self._beside(folder, dockerfile, "the Dockerfile")
        context = self._beside(folder, context, "the context") if context else os.path.dirname(dockerfile)
        target = self._expand(_get(build, "target", str, "")) or None
        arguments = {name: text for name, text in self._read_env(build, "args").items() if text is not None}
        tag = f"localhost/devcontainer:{hashlib.sha256(os.fsencode(self._file)).hexdigest()[:12]}"
        return ImageBuild(tag, dockerfile, context, target, arguments, self._workspace)

    def _beside(self, folder: str, text: str, what: str) -> str:
        return self.readable(host_path(self._expand(text), what, folder), what)

    def _note_user(self, document: dict[str, Any], key: str) -> None:
        if user := document.get(key):
            self._users[key] = user

    def _choose_user(self, document: dict[str, Any]) -> dict[str, Any]:
        """The option `user` implies allow_root, so only a caller who allows that gets it."""
        if not self._own.allow_root:
            if named := [key for key, user in self._users.items() if user != USER]:
                self.notes.append(f"{', '.join(named)} (the caller's policy has no allow_root)")
            return {}
        options: dict[str, Any] = {}
        for key, user in self._users.items():
            options["user"] = converters.user(self._expand(_typed(user, key, str)), Origin(key))
        drops = any(text.startswith("--cap-drop") for text in _strings(document, "runArgs"))
        if drops and is_root(options.get("user", self._own.user)):
            self.notes.append("--cap-drop in runArgs (a jail's root keeps its capabilities)")
        return options

    def _read_image(self, value: object) -> str:
        text = self._expand(_typed(value, "image", str))
        image = check_reference(text, Origin("image", self._project))
        if not image.startswith("/"):
            return image
        # Even a path in the workspace needs consent, since a layout's own files may be links.
        # The NAME of PATH:NAME is cut off first, or it could hide a link.
        path = image
        while ":" in path and not os.path.exists(path):
            path = path.rpartition(":")[0]
        real = _real(path, "the image")
        if not self._consented(real):
            raise PolicyError(f"the image is the host path {real!r}: to consent, name it in allow_host_paths")
        return real + image[len(path) :]

    def _read_run_args(self, document: dict[str, Any]) -> dict[str, Any]:
        arguments = [self._expand(text) for text in _strings(document, "runArgs")]
        if _get(document, "privileged", bool, False):
            arguments.append("--privileged")
        arguments += [f"--cap-add={name}" for name in _strings(document, "capAdd")]
        arguments += [f"--security-opt={self._expand(text)}" for text in _strings(document, "securityOpt")]
        for item in _items(document, "mounts"):
            text = self._mount_text(item)
            fields = mount_fields(text)
            if fields.get("type", "volume") == "volume":
                if not fields.get("target"):
                    raise PolicyError(f"the mount {show(text)} needs a target")
                self.notes.append(f"the volume at {show(fields.get('target'))} (jailer has no volumes)")
            else:
                arguments.append(f"--mount={text}")
        options = parse_run_args(
            arguments,
            folder=self._project,
            inherit=self._local_variable,
            ignored=lambda flag: self.notes.append(f"{flag} in runArgs (it has no effect)"),
            wants_user=lambda user: self._users.update({"--user in runArgs": user}),
        )
        if options.pop("seccomp", "default") != "default":
            self.notes.append("the seccomp profile (a repository does not choose its own filter)")
        return options

    def _mount_text(self, item: object) -> str:
        if not isinstance(item, dict):
            return self._expand(_typed(item, "an entry of mounts", str))
        fields = []
        for key, value in item.items():
            text = str(value) if isinstance(value, bool) else _typed(value, f"a mount's {show(key)}", str)
            fields.append('"' + f"{key}={self._expand(text)}".replace('"', '""') + '"')
        return ",".join(fields)

    def _place_mounts(self, options: dict[str, Any]) -> None:
        for field in ("read_only", "writable"):
            for mount in options.pop(field, []):
                source = self.readable(mount.src, "the mount")
                target = mount.dst
                if is_within(target, self._declared):
                    target = self._workspace + target.removeprefix(self._declared)
                if source == self._workspace and target in (self._workspace, "/workspace"):
                    if field == "read_only":
                        options["workspace_mode"] = "ro"
                    continue
                # A direct write would get past the workspace's overlay, to .git/hooks for one.
                allowed = "writable" if field == "writable" and self._consented(source) else "read_only"
                if allowed != field:
                    note = f"writing to {show(source)} (it is read-only unless in allow_host_paths)"
                    self.notes.append(note)
                options.setdefault(allowed, []).append(Mount(source, target))

    def _read_env(self, document: dict[str, Any], key: str) -> dict[str, str | None]:
        return {
            name: None if value is None else self._expand(_typed(value, f"{key}[{show(name)}]", str))
            for name, value in _get(document, key, dict, {}).items()
        }

    def _value_of(self, kind: str, name: str, default: str) -> str | None:
        if kind in ("localEnv", "env", "containerEnv") and not name:
            raise PolicyError(f"${{{kind}}} needs the name of a variable, as in ${{{kind}:NAME}}")
        if kind in ("localEnv", "env"):
            value = self._local_variable(name)
            return default if value is None else value
        if kind == "containerEnv":  # if the file does not set it, the image may, so it stays for the jail
            return self._container_env.get(name)
        if kind == "devcontainerId":
            return hashlib.sha256(os.fsencode(self._project)).hexdigest()[:32]
        return {
            "localWorkspaceFolder": self._project,
            "localWorkspaceFolderBasename": os.path.basename(self._project),
            "containerWorkspaceFolder": self._workspace,
            "containerWorkspaceFolderBasename": os.path.basename(self._workspace),
        }.get(kind)

    def _local_variable(self, name: str) -> str | None:
        if not self._any_env and name not in self._allowed_env:
            raise PolicyError(
                f"it reads the caller's variable {show(name)}: to consent, name it in allow_env"
            )
        return os.environ.get(name) if name.isprintable() else None


def _check_limits(options: dict[str, Any], build_policy: Callable[..., object], allow_higher: bool) -> None:
    limits = {name: value for name, value in options.items() if name in Limits._fields}
    asked, usual = limits_of(build_policy(**limits)), limits_of(build_policy())
    for name in limits:
        value, ceiling = getattr(asked, name), getattr(usual, name)
        if not allow_higher and ceiling is not None and (value is None or value > ceiling):
            raise PolicyError(
                f"it sets {name} to {show(limits[name])}, above what the caller's policy gives: "
                "to consent, pass allow_higher_limits=True"
            )


def _real(path: str, what: str) -> str:
    # It is strict because a missing part could become a link later, and a lax realpath stops at a loop.
    try:
        return os.path.realpath(path, strict=True)
    except OSError as error:
        raise PolicyError(f"{what} {show(path)} cannot be used: {error.strerror}") from None
    except RecursionError:
        raise PolicyError(f"{what} {show(path)} leads through too many links") from None


def _listed(value: Iterable[_Value], name: str) -> list[_Value]:
    if isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable):
        raise PolicyError(f"{name} must be a list: write [{show(value)}]")
    return list(value)


def _typed(value: object, what: str, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind):
        raise PolicyError(f"{what} must be {_TYPE_WORDS[kind]}, not {show(value)}")
    return value


def _get(document: dict[str, Any], key: str, kind: type[_Value], default: _Value) -> _Value:
    return default if document.get(key) is None else _typed(document[key], key, kind)


def _items(document: dict[str, Any], key: str) -> list[object]:
    items = _get(document, key, list, [])
    if len(items) > _MAX_ITEMS:
        raise PolicyError(f"{key} has more than {_MAX_ITEMS} entries")
    return items


def _strings(document: dict[str, Any], key: str) -> list[str]:
    return [_typed(item, f"an entry of {key}", str) for item in _items(document, key)]
