"""The ids that `git apply` expects in a binary patch, inside the workspace's repository.

Git names content by the repository's hash, and it first converts the host's file as `git add` would.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ..cursor import Cursor
from ..diff import BlobIds
from ..entries import read_chunks
from ..state import Change, State, file_state, hasher, hex_digest
from .command import Format, Git, GitError, Scratch
from .config import lfs_filter, plain_values
from .config_scopes import expand, repository_settings, xdg_file
from .outer import Outer, find_outer
from .pointers import read_small

_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"
_CONVERTING = ("text", "eol", "crlf", "ident", "working-tree-encoding")


def blob_ids(root: str, changes: Sequence[Change]) -> BlobIds:
    git_dir, common = find_outer(root) or Outer(f"{root}/.git", f"{root}/.git")
    if changes and os.path.isfile(f"{git_dir}/HEAD"):
        with suppress(GitError):
            return _InRepository(root, git_dir, common, changes)
    return BlobIds()


class _InRepository(BlobIds):
    """Works out blob ids as the workspace's repository would."""

    def __init__(self, root: str, git_dir: str, common: str, changes: Sequence[Change]) -> None:
        self._root, self._settings = root, repository_settings(common, git_dir)
        self._format = Format(Format.of(self._settings).objects)
        self.none = self._format.null_id
        self._rules = {"info/attributes": file_state(read_small(f"{common}/info/attributes"))}
        self._existing = [path for path, _, old, _ in changes if old and old.kind == "file"]
        self._attributes: dict[str, dict[str, str]] | None = None

    def is_filtered(self, path: str) -> bool:
        has_filter = bool(lfs_filter(self._settings))
        return has_filter and self._attributes_of(path).get("filter") == "lfs"

    def new(self, state: State) -> str:
        return state.digest if self._format.objects == "sha1" else self._hash(state.chunks(), state.size)

    def old(self, path: str, state: State) -> str:
        if state.kind == "file" and state.size and self.is_filtered(path) and not _is_lfs_pointer(state):
            digest = hex_digest(hashlib.sha256(), self._content(path, state))
            pointer = _LFS_POINTER.format(digest, state.size).encode()
            return self._hash([pointer], len(pointer))
        if state.kind == "file" and state.content and self._may_convert(path, state.data()):
            with suppress(GitError), Scratch(self._root) as scratch:
                git = self._git(scratch)
                return git("hash-object", f"--path={path}", "--stdin", input=state.data()).decode().strip()
        if self._format.objects == "sha1":
            return state.digest
        return self._hash(self._content(path, state), state.size)

    def _may_convert(self, path: str, data: bytes) -> bool:
        attributes = self._attributes_of(path)
        is_automatic = self._settings.get("core.autocrlf", "false").lower() not in ("false", "no", "off", "0")
        if any(attributes.get(name, "unset") not in ("unset", "auto") for name in _CONVERTING):
            return True
        return (is_automatic or attributes.get("text") == "auto") and b"\r\n" in data and b"\0" not in data

    def _attributes_of(self, path: str) -> dict[str, str]:
        if self._attributes is None:
            self._attributes = {}
            with suppress(GitError), Scratch(self._root) as scratch:
                git = self._git(scratch)
                words = iter(git.lines("check-attr", "-a", "--stdin", "-z", input=self._existing, end="\0"))
                for file, name, value in zip(words, words, words, strict=False):
                    self._attributes.setdefault(file, {})[name] = value
        return self._attributes.get(path, {})

    def _git(self, scratch: Scratch) -> Git:
        """It has the attributes and the line endings, and no filter."""
        settings = dict(plain_values(self._settings, ("core.autocrlf", "core.eol")))
        attributes = self._settings.get("core.attributesfile", xdg_file("attributes"))
        settings["core.attributesfile"] = expand(attributes)
        return scratch.repository(self._format, self._rules, settings=settings).in_tree(self._root)

    def _content(self, path: str, state: State) -> Iterator[bytes]:
        """Of a large file only the digest was kept, so it is read from the host again."""
        if state.content is not None:
            yield from state.chunks()
            return
        with suppress(OSError), Cursor.at(self._root) as host, host.file(path) as opened:
            yield from read_chunks(opened[0], state.size) if opened else ()

    def _hash(self, chunks: Iterable[bytes], size: int) -> str:
        return hex_digest(hasher(size, self._format.objects), chunks)


def _is_lfs_pointer(state: State) -> bool:
    return state.size < 1024 and state.data().startswith(_LFS_POINTER.partition("\n")[0].encode())
