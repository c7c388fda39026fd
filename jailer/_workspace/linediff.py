"""Which lines two texts share, in time that grows with their length and not with its square."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from difflib import SequenceMatcher

_PASSES = 8  # how many times over the lines may be looked at
_SMALL = 64  # difflib is cubic at worst, so it gets only gaps of this many lines a side


def shared_lines(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Rising pairs of indexes of equal lines. Any such list gives a right diff; a longer one, a shorter diff.

    Lines that occur once on each side anchor the rest, as in patience diff.
    """
    pairs: list[tuple[int, int]] = []
    budget = _PASSES * (len(old) + len(new)) + 100 * _SMALL**2
    gaps = [(0, len(old), 0, len(new))]
    while gaps:
        i, i_end, j, j_end = gaps.pop()
        while i < i_end and j < j_end and old[i] == new[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        while i < i_end and j < j_end and old[i_end - 1] == new[j_end - 1]:
            i_end, j_end = i_end - 1, j_end - 1
            pairs.append((i_end, j_end))
        if i == i_end or j == j_end or budget <= 0:
            continue
        left, right = old[i:i_end], new[j:j_end]
        budget -= len(left) + len(right)
        if anchors := _anchors(left, right):
            anchors = [(i + x, j + y) for x, y in anchors]
            pairs += anchors
            for x, y in [*anchors, (i_end, j_end)]:
                if i < x and j < y:
                    gaps.append((i, x, j, y))
                i, j = x + 1, y + 1
        elif max(len(left), len(right)) <= _SMALL:
            budget -= len(left) * len(right)
            for x, y, length in SequenceMatcher(None, left, right).get_matching_blocks():
                pairs += [(i + x + n, j + y + n) for n in range(length)]
    return sorted(pairs)


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest rising run of lines that occur equally often on both sides, the unique ones if any do."""
    in_old, in_new = Counter(old), Counter(new)
    even = [line for line, count in in_old.items() if in_new[line] == count]
    usable = {line for line in even if in_old[line] == 1} or set(even)
    # Sorting is stable, so a line's n-th occurrence on one side meets its n-th on the other.
    left = sorted((i for i, line in enumerate(old) if line in usable), key=old.__getitem__)
    right = sorted((j for j, line in enumerate(new) if line in usable), key=new.__getitem__)
    candidates = sorted(zip(left, right, strict=True))

    ends: list[int] = []  # of the best run of each length, the last candidate
    ends_at: list[int] = []  # and its line in `new`
    previous = []
    for index, (_, j) in enumerate(candidates):
        length = bisect_left(ends_at, j)
        previous.append(ends[length - 1] if length else -1)
        ends[length : length + 1], ends_at[length : length + 1] = [index], [j]
    run = []
    index = ends[-1] if ends else -1
    while index >= 0:
        run.append(candidates[index])
        index = previous[index]
    return run[::-1]
