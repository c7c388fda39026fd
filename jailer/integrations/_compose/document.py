"""Reads a compose file, with its variables and the files that it includes or extends, into plain data."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

from ..._base.errors import PolicyError
from ..._base.paths import is_within
from ..._base.wording import prefix_errors, show
from ..._policy.formats.documents import read_file
from ..._policy.paths import host_path
from . import values
from .variables import Lookup, interpolate, read_variables

_TOP_KEYS = ("services", "networks", "volumes", "include", "name", "version", "configs", "secrets")
_MAX_VALUES, _MAX_CHARACTERS = 100_000, 16 << 20  # an alias or a variable can be used many times
_MAX_FILES = 200
# How `extends` merges these keys. Other mappings are merged too, and all else is replaced.
_PAIRS, _NAMED = ("environment", "args", "labels"), ("depends_on", "networks")
_JOINED = ("volumes", "env_file", "tmpfs", "cap_add", "cap_drop", "security_opt", "ports", "extra_hosts")


class Declared(NamedTuple):
    """One service, as its file has it. Its host paths are absolute, and not yet checked."""

    settings: dict[str, Any]
    lookup: Lookup


class Documents:
    """The files of one project. They, and all that they name on the host, must lie in `folders`."""

    def __init__(self, folders: Iterable[str]) -> None:
        self.services: dict[str, Declared] = {}
        self.networks: dict[str, Any] = {}
        self.volumes: dict[str, Any] = {}
        self.notes: list[str] = []
        self._folders = [os.path.realpath(folder) for folder in folders]
        self._files = self._values = self._characters = 0

    def inside(self, path: str) -> str:
        """Where `path` really is, if that is in the task's folder."""
        real = os.path.realpath(path)
        if not any(is_within(real, folder) for folder in self._folders):
            link = "" if real == path else f", which leads to {real!r},"
            raise PolicyError(f"{path!r}{link} is outside the task's folder")
        if not os.path.exists(real):
            raise PolicyError(f"{path!r} does not exist")
        return real

    def variables(self, path: str, lookup: Lookup) -> dict[str, str]:
        content = self._read(path)
        with prefix_errors(path):
            return read_variables(content, lookup, self.notes.append)

    def add_file(self, path: str, lookup: Lookup) -> None:
        self.add(_parse(self._read(path)), os.path.dirname(path), lookup)

    def add(self, data: object, folder: str, lookup: Lookup) -> None:
        lookup = self._with_dotenv(folder, lookup)
        document = self._interpolated(values.mapping(data, _TOP_KEYS), lookup)
        for entry in values.items(document.get("include")):
            with prefix_errors("include"):
                path = values.mapping(entry, ["path"]).get("path") if isinstance(entry, dict) else entry
                path = host_path(values.text(path), "the path", folder)
            with prefix_errors(f"include {path}"):
                self.add_file(path, lookup)
        with prefix_errors("networks"):
            self.networks |= values.mapping(document.get("networks"))
        with prefix_errors("volumes"):
            self.volumes |= values.mapping(document.get("volumes"))
        with prefix_errors("services"):
            services = values.mapping(document.get("services"))
        for name in services:
            with prefix_errors(f"service {show(name)}"):
                settings = self._service(services, name, folder, lookup, ())
                if self.services.setdefault(name, Declared(settings, lookup)).settings != settings:
                    raise PolicyError("an included file has another service of this name")

    def _read(self, path: str) -> str:
        self._files += 1
        if self._files > _MAX_FILES:
            raise PolicyError(f"over {_MAX_FILES} files are read: do some include or extend each other?")
        try:
            return read_file(self.inside(path)).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise PolicyError(f"{path!r} is not UTF-8") from None

    def _with_dotenv(self, folder: str, lookup: Lookup) -> Lookup:
        path = os.path.join(folder, ".env")
        found: list[dict[str, str]] = []

        # It is read only if it is needed: beside a task it is often Inspect's own, or a link to that.
        def either(name: str) -> str | None:
            if (value := lookup(name)) is not None or not os.path.isfile(path):
                return value
            if not found:
                found.append(self.variables(path, lookup))
            return found[0].get(name)

        return either

    def _interpolated(self, value: Any, lookup: Lookup) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise PolicyError("it is too large once its aliases and variables are expanded")
        if isinstance(value, dict):
            return {str(key): self._interpolated(item, lookup) for key, item in value.items()}
        if isinstance(value, list):
            return [self._interpolated(item, lookup) for item in value]
        if value is None:
            return None
        given = str(value).lower() if isinstance(value, bool) else str(value)
        expanded = interpolate(given, lookup, self.notes.append)
        self._characters += len(expanded)
        return expanded

    def _service(
        self, services: dict[str, Any], name: str, folder: str, lookup: Lookup, seen: tuple[str, ...]
    ) -> dict[str, Any]:
        if name not in services:
            raise PolicyError(f"there is no service {show(name)}")
        if name in seen:
            raise PolicyError(f"{show(name)} extends itself")
        settings = _with_absolute_paths(values.mapping(services[name]), folder)
        if (extends := settings.pop("extends", None)) is None:
            return settings
        with prefix_errors("extends"):
            base = {"service": extends} if isinstance(extends, str) else extends
            base, seen = values.mapping(base, ["file", "service"]), (*seen, name)
            if "file" in base:
                path = host_path(base["file"], "the file", folder)
                other = values.mapping(_parse(self._read(path))).get("services")
                services = values.mapping(self._interpolated(other, lookup))
                folder, seen = os.path.dirname(path), ()
            inherited = self._service(services, values.text(base.get("service")), folder, lookup, seen)
            return _merged(inherited, settings)


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    for key in base.keys() & own.keys():
        if key in _PAIRS:
            merged[key] = values.pairs(base[key]) | values.pairs(own[key])
        elif key in _NAMED:
            merged[key] = values.named(base[key]) | values.named(own[key])
        elif isinstance(base[key], dict) and isinstance(own[key], dict):
            merged[key] = _merged(base[key], own[key])
        elif key in _JOINED:
            merged[key] = values.items(base[key]) + values.items(own[key])
    return merged


def _with_absolute_paths(settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """The keys that name host paths, in their long forms. Each path starts from its own file's folder."""
    if (build := settings.get("build")) is not None:
        with prefix_errors("build"):
            build = {"context": build} if isinstance(build, str) else values.mapping(build)
            context = values.text(build.get("context") or ".")
            if "://" in context or context.startswith("git@"):
                raise PolicyError("the context must be a folder, not a URL")
            settings["build"] = build | {"context": host_path(context, "the context", folder)}
    for key, long_form in (("env_file", _env_file), ("volumes", _volume)):
        if key in settings:
            with prefix_errors(key):
                settings[key] = [long_form(entry, folder) for entry in values.items(settings[key])]
    return settings


def _env_file(entry: object, folder: str) -> dict[str, Any]:
    fields = {"path": entry} if isinstance(entry, str) else values.mapping(entry)
    return fields | {"path": host_path(fields.get("path"), "the path", folder)}


def _volume(entry: object, folder: str) -> dict[str, Any]:
    if isinstance(entry, str):
        parts = entry.split(":")
        if len(parts) > 3:
            raise PolicyError(f"{show(entry)} has too many colons")
        source, target, mode = [*([""] if len(parts) == 1 else []), *parts, ""][:3]
        kind = "bind" if source.startswith((".", "/", "~")) else "volume"
        entry = {"type": kind, "source": source, "target": target, "read_only": str("ro" in mode.split(","))}
    fields = values.mapping(entry)
    if fields.get("type") == "bind":
        fields["source"] = host_path(fields.get("source"), "the source", folder)
    return fields


class _Loader(yaml.SafeLoader):
    """Keeps scalars as they are written. PyYAML's YAML 1.1 would make numbers of 22:22 and 010."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or (key.value in seen and key.value != "<<"):
                raise PolicyError(f"the key in line {key.start_mark.line + 1} is repeated, or is no string")
            key.tag = key.tag if key.value == "<<" else self.DEFAULT_SCALAR_TAG
            seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # PyYAML keeps the pairs that a merge overrides, so merges of merges would grow without bound.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("(?:~|null|Null|NULL|)$"), [*"~nN", ""])


def _parse(content: str) -> object:
    try:
        return yaml.load(content, _Loader)
    except PolicyError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the rest: as in `!!int x`
        raise PolicyError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
