"""What a path means to git: whether it passes for `.git`, and what a file in a git directory is for."""

from __future__ import annotations

import re

# HFS+ drops these code points from names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
# NTFS drops a stream's name, and dots and spaces at the end. The look-behind keeps the search linear.
_NTFS_ENDINGS = re.compile(r"(?<=[^/]):[^/]*")
_NTFS_PADDING = re.compile(r"(?<=[^/. ])[. ]++(?=/|$)")
_SHORT_NAME = re.compile(r"(?<![^/])git~1(?![^/])")

OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# The patterns below match paths relative to a git directory.

# While one of these exists, a merge, rebase, cherry-pick, revert or am is under way.
UNFINISHED = (
    *("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"),
    *("rebase-merge/onto", "rebase-apply/last", "sequencer/head"),
)
OPERATION = re.compile(
    r"(MERGE|CHERRY_PICK|REVERT|REBASE)_HEAD|MERGE_(MSG|MODE|AUTOSTASH|RR)|SQUASH_MSG|AUTO_MERGE"
    r"|(rebase-merge|rebase-apply|sequencer)/.+"
)
REFS = re.compile(
    r"HEAD|packed-refs|logs/refs/stash|refs/.+(?<!\.lock)|reftable/(tables\.list|[\w-]+\.(ref|log))"
)
INDEX = re.compile(r"index|sharedindex\.[0-9a-f]+")
# Together these say where a repository stands. They are what jailer notes when a jail starts.
STATE = re.compile(f"{REFS.pattern}|{INDEX.pattern}|{OPERATION.pattern}|shallow")
OBJECT = re.compile(r"objects/([0-9a-f]{2}/([0-9a-f]{38}|[0-9a-f]{62})|pack/[\w-]+\.(pack|idx))", re.ASCII)
LFS_OBJECT = re.compile(r"lfs/objects/([0-9a-f]{2})/([0-9a-f]{2})/(\1\2[0-9a-f]{60})")
# Caches and notes that the host's git keeps for itself, so that nothing is lost by leaving them out.
BOOKKEEPING = re.compile(
    r"logs/(HEAD|refs/.+)|(ORIG|FETCH|REBASE)_HEAD|(COMMIT|TAG|NOTES)_EDITMSG|(MERGE|SQUASH)_MSG|AUTO_MERGE"
    r"|info/refs|gc\.(log|pid)|lfs/(tmp|cache|incomplete|logs)/.+"
    r"|objects/info/(packs|commit-graph|commit-graphs/[^/]+)"
    r"|objects/pack/(multi-pack-index[^/]*|[^/.]+\.(rev|bitmap|mtimes|keep))"
    # A git that ends with its jail leaves these.
    r"|(index|HEAD|packed-refs|gc\.(log|pid)|objects/maintenance|(refs|reftable)/.+)\.lock|packed-refs\.new"
    r"|objects/\w+/(tmp_|\.tmp-)[^/]+"
)
LFS_HOOK = re.compile(r"hooks/(pre-push|post-checkout|post-commit|post-merge)")
# The refs that cross, besides HEAD and the stash.
CROSSING_REF = re.compile(r"refs/(heads|tags|notes|remotes)/(?!-|HEAD$).+")


def fold(path: str) -> str:
    """A path as the most lenient filesystem reads it. Only ever a reason to hold a path back."""
    path = _INVISIBLE.sub("", path).casefold().replace("\\", "/")
    return _SHORT_NAME.sub(".git", _NTFS_PADDING.sub("", _NTFS_ENDINGS.sub("", path)))


def passes_for_git(path: str) -> bool:
    """Whether some filesystem would take the path, or a folder above it, for `.git`."""
    return "/.git/" in f"/{fold(path)}/"


def in_dot_git(path: str) -> bool:
    """Whether the path, or a folder above it, is called exactly `.git`."""
    return "/.git/" in f"/{path}/"
