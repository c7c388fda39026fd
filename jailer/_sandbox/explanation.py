"""A Result in sentences, for a model or a person."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Iterator

from .._base.outcomes import Status
from .._base.units import format_size
from .._base.wording import show
from .facts import Facts, as_text

_DENIALS_NAMED = 5
_STDERR_SEARCHED = 16_384
_NO_NETWORK = (
    *("Temporary failure in name resolution", "Network is unreachable", "Could not resolve host"),
    *("Name or service not known", "EAI_AGAIN", "UnknownHostException"),
)
_NO_CONNECTION = (
    "Network is unreachable",
    "Connection refused",
    "Couldn't connect to server",
    "ECONNREFUSED",
)
_NO_LFS = (
    *("git-lfs: not found", "git-lfs: command not found", "'git-lfs' was not found"),
    *("'lfs' is not a git command", "cannot run git-lfs"),
)


def explain(result: Facts) -> str:
    sentences = [_ending(result)]
    if result.state_lost:
        sentences.append("The interpreter ended, so its variables are lost; the next call starts a new one.")
    for denial in result.denials[:_DENIALS_NAMED]:
        if denial.kind != "limit":
            what = "The system call" if denial.kind == "syscall" else "Network access to"
            sentences.append(f"{what} {denial.target} was refused: {denial.hint}.")
        elif denial.target not in (result.status, "memory", "max_output"):
            sentences.append(f"The limit {denial.target} was reached: {denial.hint}.")
    if len(result.denials) > _DENIALS_NAMED:
        sentences.append(f"There were {len(result.denials) - _DENIALS_NAMED} more denials.")
    if result.truncated and result.status is not Status.MAX_OUTPUT:
        limit = _size(result.context.limits.max_output)
        sentences.append(f"Its output passed max_output={limit}, so only the start and the end were kept.")
    if not result.ok:
        sentences += _guesses(result)
    return " ".join(sentences)


def _size(size: int | None) -> str:
    return "none" if size is None else format_size(size)


def _ending(result: Facts) -> str:
    context = result.context
    limits = context.limits
    if result.exec_errno == errno.ENOENT:
        return (
            f"The program {show(context.program)} was not found in the jail, or its interpreter was not. "
            "A list is run as it stands; a string goes to a shell. Host folders are shared with read_only."
        )
    if result.exec_errno is not None:
        return f"The program {show(context.program)} could not be run: {_why_not_run(result)}."
    if result.status is Status.EXITED:
        return "The command succeeded." if result.ok else f"The command exited with code {result.exit_code}."
    if result.status is Status.SIGNALED:
        assert result.signal is not None
        names = {known.value: known.name for known in signal.Signals}
        return f"The command was ended by {names.get(result.signal, f'signal {result.signal}')}."
    return {
        Status.TIMEOUT: f"The command was stopped at its timeout of {limits.timeout or 0:g} s. "
        "Make it faster, make sure that it waits for nothing, or raise timeout.",
        Status.CPU_TIME: f"The command was stopped after cpu_time={limits.cpu_time or 0:g} s of CPU. "
        "Make it do less work, or raise cpu_time.",
        Status.OOM: f"The command ran out of memory and was killed (memory={_size(limits.memory)}; files in "
        "/tmp, the home folder and the workspace count too). Make it use less, or raise memory.",
        Status.MAX_OUTPUT: "The command was stopped when its output passed "
        f"max_output={_size(limits.max_output)}. Make it print less, or raise max_output.",
        Status.KILLED: f"The command was killed: {context.killed_because or 'it was ended from outside'}.",
    }[result.status]


def _why_not_run(result: Facts) -> str:
    assert result.exec_errno is not None
    if result.exec_errno == errno.EACCES:
        where = "" if result.context.tmp_exec else ", or lies in /tmp while tmp_exec is off"
        return f"it is no file with permission to run (chmod +x){where}"
    if result.exec_errno == errno.ENOEXEC:
        return "it is no program for this machine, and has no #! line"
    if result.exec_errno == errno.E2BIG:
        return "its arguments are too long; pass the data as input or in a file"
    return os.strerror(result.exec_errno).lower()


def _guesses(result: Facts) -> Iterator[str]:
    """Only the program hears of these failures from the kernel, so they are guessed from its output."""
    context, limits = result.context, result.context.limits
    said = as_text(result.stderr[-_STDERR_SEARCHED:] or result.stdout[-_STDERR_SEARCHED:])
    if "No space left on device" in said:
        yield (
            f"It seems to have run out of room: /tmp holds tmp_size={_size(limits.tmp_size)}, and the "
            f"workspace and home folder disk={_size(limits.disk)}. Delete files, or raise those."
        )
    if "Read-only file system" in said:
        yield "Only the workspace, the home folder, /tmp and the paths in writable can be written."
    if "Too many open files" in said:
        yield f"A process may have open_files={limits.open_files} files open."
    if "File too large" in said and limits.file_size is not None:
        yield f"A file may grow to file_size={_size(limits.file_size)}."
    if "hardlink different from source" in said and context.on_overlay:
        yield "On an overlay, `git clone` of a repository in the workspace needs --no-hardlinks."
    if "cross-device link" in said and context.on_overlay:
        yield (
            "A folder that came with the workspace cannot be renamed in one step on an overlay. Use `mv` or "
            'shutil.move, which copy it (then `git add -A`, in place of `git mv`), or workspace_mode="copy".'
        )
    if any(words in said for words in _NO_LFS):
        yield (
            "Git is set up to use Git LFS, and the jail has no git-lfs program. Install it among the host's "
            "system programs or in the image, or share it with read_only and add its folder to PATH."
        )
    if context.workspace:
        from .workspace_hints import workspace_hints

        yield from workspace_hints(
            context, said, context.program if result.exec_errno == errno.ENOENT else ""
        )
    if result.enforced["network"] == "loopback only" and any(words in said for words in _NO_NETWORK):
        yield "The jail has no network; hosts are allowed with allow_hosts."
    unexplained = result.enforced["network"] == "allowlist" and not result.denials
    if unexplained and any(words in said for words in _NO_CONNECTION):
        yield (
            "The jail reaches hosts by name only, on the ports in allow_hosts: "
            'add "host:port", and give an IP address a name with resolve.'
        )
    if result.enforced["memory"] == "rlimit" and ("MemoryError" in said or "Cannot allocate memory" in said):
        yield f"A process may use memory={_size(limits.memory)}."
    if result.signal == signal.SIGSEGV:
        yield f"If it recurses deeply, it may have outgrown stack={_size(limits.stack)}."
