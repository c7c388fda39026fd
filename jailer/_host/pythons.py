"""Finds the Python installations of uv, pyenv, conda, asdf and mise. A project has no say in which."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

# The rest of an installation holds settings such as pip.conf and .condarc, the variables that conda sets on
# activation (etc, conda-meta), and the addresses that packages came from, which may hold a token (pkgs).
_PROGRAMS_AND_LIBRARIES = re.compile(
    r"s?bin|lib\w*|include|share|ssl|pyvenv\.cfg|compiler_compat|\w+-conda\w*-linux-\w+"
)


class Survey:
    """The installations in some folders, and all else that those folders hold."""

    def __init__(self) -> None:
        self.installations: list[str] = []
        self.others: list[str] = []

    def look_at(self, folder: str) -> bool:
        """Whether it is an installation, or a folder of them."""
        if not _is_installation(folder):
            if not any(map(_is_installation, _entries(folder))):
                return False
            self._collection(folder)
        else:
            self._installation(folder)
        return True

    def _collection(self, folder: str) -> None:
        for path in _entries(folder):
            if _is_installation(path):
                self._installation(path)
            else:
                self.others.append(path)

    def _installation(self, prefix: str) -> None:
        self.installations.append(prefix)
        for path in _entries(prefix):
            if path == f"{prefix}/envs":
                self._collection(path)
            elif not _PROGRAMS_AND_LIBRARIES.fullmatch(os.path.basename(path)):
                self.others.append(path)


def usual_folders() -> Iterator[str]:
    """Each may be an installation or a folder of them, and may not exist."""
    variable, data = os.environ.get, os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    folders = [
        variable("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python",
        (variable("PYENV_ROOT") or "~/.pyenv") + "/versions",
        (variable("ASDF_DATA_DIR") or "~/.asdf") + "/installs/python",
        (variable("MISE_DATA_DIR") or f"{data}/mise") + "/installs/python",
    ]
    roots = [os.path.dirname(os.path.dirname(variable("CONDA_EXE", ""))), variable("MAMBA_ROOT_PREFIX", "")]
    roots += [f"~/{name}" for name in ("miniforge3", "miniconda3", "anaconda3", "mambaforge", "micromamba")]
    roots += ["~/miniconda", "~/anaconda", "~/.conda", f"{data}/mamba", "/opt/conda"]
    for root in (os.path.expanduser(root) for root in roots if root):
        is_base = os.path.isdir(f"{root}/conda-meta") and _is_installation(root)
        folders.append(root if is_base else f"{root}/envs")
    for name in ("CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"):
        folders += filter(None, variable(name, "").split(":"))
    yield from dict.fromkeys(os.path.abspath(os.path.expanduser(folder)) for folder in folders)


def _is_installation(prefix: str) -> bool:
    return any(os.path.lexists(f"{prefix}/bin/{name}") for name in ("python3", "python"))


def _entries(folder: str) -> list[str]:
    """Without links, which show a jail nothing that it does not see by another path."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.path for entry in entries if not entry.is_symlink())
    except OSError:
        return []
