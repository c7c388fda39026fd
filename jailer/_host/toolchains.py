"""Toolchains kept in the home folder: which of their files a jail needs, and the variables that go with them.

Only the parts that hold programs and libraries are named, since the folders above them also hold logins.
No program is run, and the only files read are those in which a version manager keeps its default.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .._base.errors import PolicyError, UnsupportedError
from .._base.paths import is_below, is_within
from .._base.wording import show, unknown
from .interpreter import follow
from .pythons import Survey, usual_folders

_SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", "/nix/store")  # every jail on the host's root has these
_MAX_SETTINGS = 256 * 1024
_MAX_ALIASES = 8

# No shared folder may hold one of these, whatever a variable or a link says.
_PRIVATE_IN_HOME = (
    *(".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".docker", ".config", ".local/share/keyrings"),
    *(".npmrc", ".cargo/credentials.toml", ".m2/settings.xml", ".gradle/gradle.properties"),
)


@dataclass
class Toolchains:
    """What a jail is given so that it can use the toolchains that a policy names."""

    shared: list[str] = field(default_factory=list)  # files and folders to show read-only at the same path
    masked: list[str] = field(default_factory=list)  # files and folders inside those, to show empty
    path: list[str] = field(default_factory=list)  # to put first on PATH
    last_on_path: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    untrusted: list[str] = field(default_factory=list)  # real folders in which a link decides nothing


def find_toolchains(names: Iterable[str], *, home_in_jail: str, untrusted: Iterable[str] = ()) -> Toolchains:
    if isinstance(names, str):
        raise PolicyError(f"toolchains must be a list: write [{show(names)}]")
    found = Toolchains(untrusted=[os.path.realpath(path) for path in untrusted])
    for name in dict.fromkeys(names):
        if name not in _FINDERS:
            raise unknown("toolchain", name, _FINDERS)
        _FINDERS[name](found, home_in_jail)
    found.shared = list(dict.fromkeys(found.shared))
    found.path = list(dict.fromkeys(found.path))
    return found


def _rust(found: Toolchains, home: str) -> None:
    rustup = os.path.realpath(_folder("RUSTUP_HOME", "~/.rustup"))
    cargo = os.path.realpath(_folder("CARGO_HOME", "~/.cargo"))
    found.env["CARGO_HOME"] = f"{home}/.cargo"
    if not glob.glob("toolchains/*/bin/rustc", root_dir=rustup):
        prefix = _find("rust", "rustc", "lib/rustlib", [], _version_managers("rust", "rust"), "rustup")
        _share(found, prefix, "bin", "lib", "libexec")
        return
    proxies = f"{cargo}/bin"
    if not os.path.exists(f"{proxies}/cargo"):  # rustup came from a package manager
        proxies = os.path.dirname(shutil.which("rustup") or "")
        if not _is_system(os.path.realpath(proxies or "/")):
            raise UnsupportedError(f"rustup's cargo is not in {cargo}/bin: set CARGO_HOME to where it is")
    _share(found, rustup, "toolchains", "settings.toml", on_path=False)
    _share(found, os.path.dirname(proxies), "bin")
    found.env |= {"RUSTUP_HOME": rustup, "RUSTUP_AUTO_INSTALL": "0"}
    if toolchain := os.environ.get("RUSTUP_TOOLCHAIN"):
        found.env["RUSTUP_TOOLCHAIN"] = toolchain


def _node(found: Toolchains, home: str) -> None:
    chosen = [_parent(os.environ.get("NVM_BIN")), os.environ.get("FNM_MULTISHELL_PATH")]
    managers = [*_node_managers(), *_version_managers("nodejs", "node")]
    prefix = _find("node", "node", "bin/node", chosen, managers, "nvm, fnm, Volta, nodenv")
    if _is_general(prefix):
        _share(found, prefix, "bin/node", "include/node")
    else:
        _share(found, prefix, "bin", "lib", "include")  # not etc, which holds the global npmrc
        modules = "lib/node_modules"
        _mask(found, prefix, f"{modules}/npm/npmrc", f"{modules}/*/.npmrc", f"{modules}/@*/*/.npmrc")
    found.env |= {
        "npm_config_cache": f"{home}/.npm",
        "npm_config_prefix": f"{home}/.local",
        "npm_config_update_notifier": "false",
        "COREPACK_HOME": f"{home}/.cache/node/corepack",
    }


def _go(found: Toolchains, home: str) -> None:
    managers = [
        *_version_managers("golang", "go"),
        _rbenv_like("goenv"),
        _Manager(_folder("GVM_ROOT", "~/.gvm"), "gos"),
        _Manager(os.path.expanduser("~/sdk"), "."),
    ]
    root = _find("go", "go", "pkg/tool", [os.environ.get("GOROOT")], managers, "goenv, gvm, ~/sdk")
    # The rest of pkg is left out: where GOPATH is the same folder, pkg/mod holds private modules.
    _share(found, root, "bin", "pkg/tool", "pkg/include", "src", "lib", "misc", "go.env", "VERSION")
    found.env |= {
        "GOROOT": root,
        "GOPATH": f"{home}/go",
        "GOCACHE": f"{home}/.cache/go-build",
        "GOTOOLCHAIN": "local",
    }


def _java(found: Toolchains, home: str) -> None:
    sdkman = _folder("SDKMAN_CANDIDATES_DIR", _folder("SDKMAN_DIR", "~/.sdkman") + "/candidates")
    managers = [
        _Manager(sdkman, "java", lambda: _link_name(f"{sdkman}/java/current")),
        *_version_managers("java", "java"),
        _rbenv_like("jenv"),
        _Manager(os.path.expanduser("~/.jdks"), "."),
    ]
    root = _find("java", "java", "lib", [os.environ.get("JAVA_HOME")], managers, "SDKMAN!, jenv, ~/.jdks")
    _share(found, root, "bin", "lib", "conf", "include", "jmods", "jre", "release")
    _mask(found, root, *(f"{folder}/management/*.password" for folder in ("conf", "lib", "jre/lib")))
    found.env |= {"JAVA_HOME": root, "GRADLE_USER_HOME": f"{home}/.gradle"}
    # Without Maven's conf/settings.xml and Gradle's init.d and gradle.properties, which hold passwords.
    for tool, parts in (("maven", ("bin", "boot", "lib", "conf/logging")), ("gradle", ("bin", "lib"))):
        if os.path.isdir(f"{sdkman}/{tool}/current/bin"):
            _share(found, os.path.realpath(f"{sdkman}/{tool}/current"), *parts)


def _python(found: Toolchains, home: str) -> None:
    """`python` stays the caller's, so the others come last on PATH, where `python3.12` and uv find them."""
    survey = Survey()
    for folder in usual_folders():
        links: dict[str, str] = {}
        real = follow(folder, links)
        if any(is_below(path, top) for path in (real, *links) for top in found.untrusted):
            continue
        if real not in found.shared and survey.look_at(real):
            _share(found, real, "", on_path=False)
        if folder != real and real in found.shared:  # a venv may name its interpreter by either path
            found.shared.append(folder)
    if not survey.installations:
        raise UnsupportedError(
            "no Python of uv, pyenv, conda, asdf or mise was found: set UV_PYTHON_INSTALL_DIR, PYENV_ROOT, "
            "CONDA_EXE or MAMBA_ROOT_PREFIX, or share the interpreter's folder with read_only"
        )
    found.masked += survey.others
    newest_first = sorted(survey.installations, key=lambda path: _version_order(os.path.basename(path)))[::-1]
    found.last_on_path += [f"{prefix}/bin" for prefix in newest_first if "/envs/" not in prefix]
    for folder in (_folder("XDG_BIN_HOME", "~/.local/bin"), os.path.expanduser("~/.cargo/bin")):
        if os.path.isfile(f"{folder}/uv") and not os.path.islink(f"{folder}/uv"):
            _share(found, folder, "uv", "uvx", on_path=False)
            found.last_on_path.append(folder)


def _git(found: Toolchains, home: str) -> None:
    """Shares nothing: the user's name and e-mail address reach the jail in its generated /etc/gitconfig."""


_FINDERS = {"rust": _rust, "node": _node, "go": _go, "java": _java, "git": _git, "python": _python}


class _Manager(NamedTuple):
    """Where a version manager keeps its installations, and how to find its default version."""

    root: str
    versions: str  # the folder under root that has a folder for each version
    default: Callable[[], str | None] = lambda: None

    def installations(self) -> Iterator[str]:
        """Those that match the default version, or all if there is no default; the newest first."""
        folder = os.path.join(self.root, self.versions)
        names = sorted(glob.glob("*", root_dir=folder), key=_version_order, reverse=True)
        wanted = (self.default() or "").removeprefix("v") if names else ""
        if wanted == "system":
            return
        exact = [name for name in names if name.removeprefix("v") == wanted]
        matching = exact or [name for name in names if name.removeprefix("v").startswith(f"{wanted}.")]
        # A word such as "stable" or "lts" stands for the newest. A missing version matches nothing.
        for name in matching if matching or re.search("[0-9]", wanted) else names:
            yield from (f"{folder}/{name}{inner}" for inner in ("", "/installation", "/go"))


def _node_managers() -> Iterator[_Manager]:
    for nvm in _folders("NVM_DIR", "~/.nvm", _folder("XDG_CONFIG_HOME", "~/.config") + "/nvm"):
        yield _Manager(nvm, "versions/node", partial(_nvm_default, nvm))
    for fnm in _folders("FNM_DIR", _data_home() + "/fnm", "~/.fnm"):
        yield _Manager(fnm, "node-versions", partial(_link_name, f"{fnm}/aliases/default"))
    volta = _folder("VOLTA_HOME", "~/.volta")
    yield _Manager(volta, "tools/image/node", lambda: _volta_default(volta))
    yield _rbenv_like("nodenv")


def _rbenv_like(name: str) -> _Manager:
    root, variable = _folder(f"{name.upper()}_ROOT", f"~/.{name}"), f"{name.upper()}_VERSION"
    return _Manager(root, "versions", lambda: os.environ.get(variable) or _text(f"{root}/version"))


def _version_managers(asdf_name: str, mise_name: str) -> list[_Manager]:
    """asdf and mise, which manage every language."""
    asdf, mise = _folder("ASDF_DATA_DIR", "~/.asdf"), _folder("MISE_DATA_DIR", _data_home() + "/mise")
    return [
        _Manager(asdf, f"installs/{asdf_name}", lambda: _asdf_default(asdf_name)),
        _Manager(mise, f"installs/{mise_name}", lambda: _mise_default(mise_name) or _asdf_default(asdf_name)),
    ]


def _nvm_default(root: str) -> str | None:
    version = None
    for _ in range(_MAX_ALIASES):
        if not (target := _text(f"{root}/alias/{version or 'default'}")):
            break
        version = target
    return version


def _volta_default(root: str) -> str | None:
    try:
        return str(json.loads(_text(f"{root}/tools/user/platform.json"))["node"]["runtime"])
    except (ValueError, KeyError, TypeError):
        return None


def _asdf_default(tool: str) -> str | None:
    line = re.search(rf"^{tool}[ \t]+(\S+)", _text(os.path.expanduser("~/.tool-versions")), re.MULTILINE)
    return os.environ.get(f"ASDF_{tool.upper()}_VERSION") or (line[1] if line else None)


def _mise_default(tool: str) -> str | None:
    if version := os.environ.get(f"MISE_{tool.upper()}_VERSION"):
        return version
    folder = _folder("MISE_CONFIG_DIR", _folder("XDG_CONFIG_HOME", "~/.config") + "/mise")
    path = _folder("MISE_GLOBAL_CONFIG_FILE", f"{folder}/config.toml")
    try:
        entry = tomllib.loads(_text(path))["tools"][tool]
        entry = entry[0] if isinstance(entry, list) else entry
        return str(entry["version"] if isinstance(entry, dict) else entry)
    except (ValueError, LookupError, TypeError):
        return None


def _find(
    name: str, program: str, marker: str, chosen: list[str | None], managers: list[_Manager], known: str
) -> str:
    """The folder that has bin/PROGRAM: by the caller's variables, its PATH, a manager, or the system."""
    on_path = shutil.which(program)
    real = os.path.realpath(on_path) if on_path else ""
    # A shim is a script in shims/, or a link to its manager's own program.
    prefix = _parent(_parent(real)) if real.endswith(f"/bin/{program}") else None
    if on_path:
        managers = sorted(managers, key=lambda manager: not is_within(on_path, manager.root))

    def candidates() -> Iterator[str | None]:
        yield from chosen
        if prefix and not _is_system(prefix):
            yield prefix
        for manager in managers:
            yield from manager.installations()
        yield prefix

    for candidate in candidates():
        if (
            candidate
            and os.access(f"{candidate}/bin/{program}", os.X_OK)
            and os.path.exists(f"{candidate}/{marker}")
        ):
            return os.path.realpath(candidate)
    raise UnsupportedError(
        f"no {name} toolchain was found on PATH, or as the default of {known}, asdf or mise: "
        f"install one, or put the folder that holds {program} on PATH"
    )


def _share(found: Toolchains, prefix: str, *parts: str, on_path: bool = True) -> None:
    # These are on every PATH already. In front, they would hide the caller's Python and other toolchains.
    if on_path and prefix not in ("/", "/usr", "/usr/local"):
        found.path.append(f"{prefix}/bin")
    if _is_system(prefix):
        return
    home = os.path.realpath(os.path.expanduser("~"))
    private = [os.path.realpath(f"{home}/{name}") for name in _PRIVATE_IN_HOME]
    private += [os.path.realpath(_folder("CARGO_HOME", "~/.cargo") + "/credentials.toml"), home]
    for part in parts:
        path = f"{prefix}/{part}".removesuffix("/")
        if not os.path.exists(path):
            continue
        real = os.path.realpath(path)
        if (os.path.isdir(path) and _is_general(prefix) and part != "include/node") or any(
            is_within(secret, real) for secret in private
        ):
            raise UnsupportedError(
                f"{path} cannot be shared, since it holds more than a toolchain: "
                "install the toolchain in a folder of its own"
            )
        found.shared.append(path)


def _mask(found: Toolchains, prefix: str, *patterns: str) -> None:
    if _is_system(prefix):
        return
    shared = [os.path.realpath(folder) for folder in found.shared]
    for pattern in patterns:
        for name in sorted(glob.glob(pattern, root_dir=prefix)):
            real = os.path.realpath(f"{prefix}/{name}")
            # A link that leads out of the shared folders shows nothing, so it needs no mask.
            if os.path.isfile(real) and any(is_within(real, folder) for folder in shared):
                found.masked.append(f"{prefix}/{name}")


def _is_general(prefix: str) -> bool:
    """Whether this folder's bin and lib serve all sorts of programs."""
    home = os.path.realpath(os.path.expanduser("~"))
    return prefix in (home, os.path.realpath(f"{home}/.local"))


def _is_system(path: str) -> bool:
    home = os.path.realpath(os.path.expanduser("~"))
    in_home = home not in ("/", *_SYSTEM_FOLDERS) and is_within(path, home)
    return not in_home and any(is_within(path, folder) for folder in _SYSTEM_FOLDERS)


def _folder(variable: str, default: str) -> str:
    return _folders(variable, default)[0]


def _folders(variable: str, *defaults: str) -> list[str]:
    given = os.environ.get(variable)
    return [os.path.abspath(os.path.expanduser(path)) for path in ([given] if given else defaults)]


def _data_home() -> str:
    return _folder("XDG_DATA_HOME", "~/.local/share")


def _parent(path: str | None) -> str | None:
    return os.path.dirname(path.rstrip("/")) if path else None


def _link_name(path: str) -> str | None:
    """The version that a link such as "current" leads to."""
    if not os.path.islink(path):
        return None
    return os.path.basename(os.readlink(path).rstrip("/").removesuffix("/installation"))


def _version_order(name: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", name)]


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_SETTINGS).strip()
    except OSError:
        return ""
