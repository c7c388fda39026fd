"""A jail's objects on their way to the host: read in one private folder, and checked into another.

Only what the new refs and the index need is taken. It passes through `git index-pack --strict`, which names
each object by its content, as a fetch from a stranger does. All that is shown or applied comes from there.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from ..._base.cached import cached
from ..._base.units import GIB, MIB
from ..content import temporary_file
from ..state import State, file_state
from .command import Format, Git, GitError, Scratch, terminated
from .names import OBJECT, OBJECT_ID
from .position import Position, resolve

_MAX_REFUSALS = 24  # failed checks that are spent on telling the sound tips from the others
_MAX_SHALLOW = 16 * MIB


class Objects:
    """The objects of one repository. `host` is its git directory, or None if the jail made it."""

    def __init__(
        self,
        scratch: Scratch,
        format: Format,
        host: str | None,
        files: Mapping[str, State],
        on_host: Position,
    ) -> None:
        self._scratch, self._format, self._host = scratch, format, host
        self._written = {
            name.removeprefix("objects/"): state for name, state in files.items() if OBJECT.fullmatch(name)
        }
        self._size = sum(state.size for state in self._written.values())
        self._jail_shallow = shallow_ids(files.get("shallow"))
        self._refusals_left = _MAX_REFUSALS
        self._on_host = on_host
        self.host_shallow = shallow_ids(on_host.files.get("shallow"))
        scratch.allow(self._size / MIB)

    @cached
    def unchecked(self) -> str:
        return self._beside_the_host_s(self._written)

    @cached
    def checked(self) -> str:
        return self._beside_the_host_s({})

    def _beside_the_host_s(self, files: Mapping[str, State]) -> str:
        borrowed = {"info/alternates": file_state(b"host\n")} if self._host else {}
        folder = self._scratch.folder({**files, **borrowed})
        os.makedirs(f"{folder}/pack", exist_ok=True)
        if self._host:
            os.symlink(f"{self._host}/objects", f"{folder}/host")
        return folder

    @cached
    def _have(self) -> list[str]:
        """What the host's refs point at."""
        host = self._on_host
        tips = (resolve(value, {}) for value in (*host.refs.values(), host.head, *host.stash))
        return self.on_host(filter(None, tips))

    def on_host(self, ids: Iterable[str]) -> list[str]:
        """Those of `ids` that the host's repository has."""
        git = self._scratch.repository(self._format, None, self._host and f"{self._host}/objects")
        return list(types(git, ids))

    @cached
    def new_shallow(self) -> set[str]:
        """Commits that the jail fetched without their parents. It cannot cut the host's history off."""
        ids = self._jail_shallow - self.host_shallow
        return ids.difference(self.on_host(ids)) if ids else ids

    @cached
    def git(self) -> Git:
        """A repository with the checked objects and the host's, and with no refs."""
        return self.repository(self.checked)

    def shallow_file(self) -> dict[str, State]:
        """Git's file of commits that lack their parents, by its name, if there are any."""
        shallow = self.host_shallow | self.new_shallow
        return {"shallow": file_state(terminated(sorted(shallow)))} if shallow else {}

    def extend_shallow(self, tips: Sequence[str]) -> bool:
        """Adds to `host_shallow` the commits at which the history of `tips` stops. False if there is none."""
        arriving = self.git.lines("rev-list", "--stdin", input=self.range(tips)) if self.new_shallow else []
        boundary = self.new_shallow.intersection(arriving)
        self.host_shallow |= boundary
        return bool(boundary)

    def repository(self, objects: str) -> Git:
        return self._scratch.repository(self._format, self.shallow_file(), objects)

    def admit(self, tips: Iterable[str]) -> dict[str, str]:
        """Checks in all that `tips` need. Returns why, for each tip that is refused."""
        wanted = sorted(set(tips))
        if not wanted:
            return {}
        source, known = self.repository(self.unchecked), self.range(())
        present = types(source, wanted)
        refused = {tip: f"the object {tip} is missing" for tip in wanted if tip not in present}
        pending = [list(present)] if present else []
        while pending:
            group = pending.pop()
            try:
                if self._refusals_left <= 0:
                    raise GitError("too many other objects were refused")
                self._copy(source, group, self.git)
                self.git.lines("rev-list", "--objects", "--quiet", "--stdin", input=[*group, *known])
            except GitError as error:
                self._refusals_left -= 1
                if len(group) > 1 and self._refusals_left > 0:
                    pending += [group[: len(group) // 2], group[len(group) // 2 :]]
                else:
                    refused |= dict.fromkeys(group, str(error))
        return refused

    def range(self, tips: Iterable[str]) -> list[str]:
        """For `--stdin`: what `tips` reach and the host's refs do not."""
        return [*tips, *(f"^{id}" for id in self._have)]

    def send(self, tips: Sequence[str], host: Git) -> None:
        """Adds to the host's repository what the admitted `tips` need."""
        if tips:
            self._copy(self.git, tips, host)

    def _copy(self, source: Git, tips: Sequence[str], target: Git) -> None:
        # A partial clone lacks objects by design, so there only `rev-list` can tell whether a link is broken.
        strict = "--fsck-objects" if self._is_partial else "--strict"
        limit = 4 * self._size + GIB
        with temporary_file() as pack:
            options = ("--revs", "--local", "--stdout", "--window=0", "--delta-base-offset", "-q")
            source.into(pack, "pack-objects", *options, input=terminated(self.range(tips)), limit=limit)
            if any(os.pread(pack, 4, 8)):  # the number of objects in it
                target("index-pack", "--stdin", strict, input=pack, limit=limit)

    @cached
    def _is_partial(self) -> bool:
        packs = f"{self._host}/objects/pack"
        names = os.listdir(packs) if self._host and os.path.isdir(packs) else []
        return any(name.endswith(".promisor") for name in names)


def types(git: Git, names: Iterable[str]) -> dict[str, str]:
    """The type of each named object that exists."""
    asked = list(dict.fromkeys(names))
    answers = git.lines("cat-file", "--batch-check=%(objecttype)", input=asked) if asked else []
    return {name: answer for name, answer in zip(asked, answers, strict=True) if " " not in answer}


def shallow_ids(state: State | None) -> set[str]:
    lines = state.data().decode("latin-1").split("\n") if state and state.size < _MAX_SHALLOW else []
    return {line for line in lines if OBJECT_ID.fullmatch(line)}
