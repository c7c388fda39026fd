"""Which of the host's ids stand for the users of a jail or an image."""

from __future__ import annotations

from typing import NamedTuple

ID_COUNT = 65_536
NOBODY = 65_534  # stands for any id beyond the range

Extents = tuple[tuple[int, int, int], ...]  # the rows of a uid_map: first id inside, first outside, count


class IdMap(NamedTuple):
    """Either a whole range of ids, or one id that stands for all of them."""

    uids: Extents
    gids: Extents

    @classmethod
    def single(cls, uid: int, gid: int) -> IdMap:
        return cls(((0, uid, 1),), ((0, gid, 1),))

    @classmethod
    def starting_at(cls, first: int) -> IdMap:
        return cls(((0, first, ID_COUNT),), ((0, first, ID_COUNT),))

    @property
    def is_single(self) -> bool:
        return len(self.uids) == 1 and self.uids[0][2] == 1

    @property
    def name(self) -> str:
        """For a folder that holds files with these ids."""
        return "-".join("_".join(".".join(map(str, row)) for row in rows) for rows in self)

    def outside(self, uid: int, gid: int) -> tuple[int, int]:
        if self.is_single:
            return self.uids[0][1], self.gids[0][1]
        uid, gid = (number if 0 <= number < ID_COUNT else NOBODY for number in (uid, gid))
        return _translate(uid, self.uids, 0), _translate(gid, self.gids, 0)

    def inside(self, uid: int, gid: int) -> tuple[int, int]:
        return _translate(uid, self.uids, 1), _translate(gid, self.gids, 1)


def _translate(number: int, extents: Extents, side: int) -> int:
    found = (row[1 - side] + number - row[side] for row in extents if 0 <= number - row[side] < row[2])
    return next(found, NOBODY)


def as_text(extents: Extents) -> str:
    return "\n".join("{} {} {}".format(*row) for row in extents)
