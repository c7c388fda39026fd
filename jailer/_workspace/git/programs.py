"""Which of git's settings name a program, and which files a command line may run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from .config_syntax import split_key

HOOK_NAMES = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit"),
    *("prepare-commit-msg", "commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge"),
    *("pre-push", "pre-receive", "update", "proc-receive", "post-receive", "post-update"),
    *("reference-transaction", "push-to-checkout", "pre-auto-gc", "post-rewrite", "sendemail-validate"),
    *("fsmonitor-watchman", "post-index-change", "p4-changelist", "p4-prepare-changelist"),
    *("p4-post-changelist", "p4-pre-submit"),
)
PROGRAM_VARIABLES = (
    *("GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "VISUAL", "EDITOR", "GIT_PAGER", "PAGER", "GIT_EXTERNAL_DIFF"),
    *("GIT_SSH", "GIT_SSH_COMMAND", "GIT_ASKPASS", "SSH_ASKPASS", "GIT_PROXY_COMMAND"),
)

# Matched against a key without its subsection. The endings also cover settings that a later git adds.
_PROGRAM_KEY = re.compile(
    r"""
      .*(cmd|command|program|helper|hook|editor|pager|askpass|browser)
    | pager\..* | core\.(fsmonitor|gitproxy) | filter\.(clean|smudge|process) | diff\.(textconv|external)
    | merge\.driver | interactive\.difffilter | remote\.(uploadpack|receivepack) | imap\.tunnel
    | (difftool|mergetool|browser|man)\.path | instaweb\.httpd | sendemail\.smtpserver
    | lfs\.(path|args|clean|smudge)
    """,
    re.VERBOSE,
)
_EXPANSION = re.compile(r"\$\([^()]*+\)|`[^`]*+`|\$\{[^{}]*+\}|\$\w+")
_OUTPUT = re.compile(r">\s*+[\w./-]++")
_TOKEN = re.compile(r"""(?:"[^"]*+"|'[^']*+'|\\.|[^\s;&|<>()`"'\\])++|[;&|(`\n]""")
_QUOTING = re.compile(r""""([^"]*+)"|'([^']*+)'|\\(.)""")
_BEFORE_COMMAND = frozenset((*";&|(`\n{}!", "if", "then", "else", "do", "exec"))
_MAX_NESTING = 3
_MAX_FOLDERS = 4


def command_in(key: str, value: str) -> str:
    """The command line that a setting gives; otherwise nothing."""
    section, _, name = split_key(key)
    if section == "alias" or (section, name) == ("submodule", "update"):
        return value[1:] if value.startswith("!") else ""
    if section == "remote" and value.startswith("ext::"):
        return value.removeprefix("ext::")
    return value.removeprefix("!") if _PROGRAM_KEY.fullmatch(f"{section}.{name}") else ""


def files_in(command: str, search_path: list[str]) -> Iterator[str]:
    """The files that a command line may run, as seen from the folder in which it starts.

    Any argument may be a script. A bare program name is looked for in the folders of `search_path`."""
    yield os.path.expanduser(command)  # some settings are run without a shell
    command = _OUTPUT.sub(" ", command)
    # What the shell fills in is most often nothing, the top of the working tree, or the git directory.
    lines = {command, *(_EXPANSION.sub(guess, command) for guess in ("", ".", ".git"))}
    lines.add(_EXPANSION.sub(lambda found: os.environ.get(found[0].strip("${}"), "."), command))
    for line in lines:
        folders = [""]
        for before, word in _words(line, _MAX_NESTING):
            word = os.path.expanduser(word)
            if "/" not in word:
                yield from (os.path.join(folder, word) for folder in search_path)
                if before in _BEFORE_COMMAND:
                    continue
            files = [word]
            if before == "-m":
                module = word.replace(".", "/")
                files += [f"{module}.py", f"{module}/__main__.py", f"{module}/__init__.py"]
            elif os.path.basename(before).startswith("python"):
                files.append(f"{word}/__main__.py")
            yield from (os.path.join(folder, file) for folder in folders for file in files)
            if before in ("cd", "-C") and len(folders) < _MAX_FOLDERS:
                folders.append(os.path.join(folders[-1], word))


def _words(line: str, nesting: int) -> Iterator[tuple[str, str]]:
    """Each word of a shell command with the token before it, also inside quotes and after an equals sign."""
    before = ";"
    for token in _TOKEN.findall(line):
        word = _QUOTING.sub(lambda found: found[1] or found[2] or found[3] or "", token)
        if word and token not in _BEFORE_COMMAND:
            yield before, word
            if "=" in word:
                yield "=", word.partition("=")[2]
            if word != token and nesting:
                yield from _words(word, nesting - 1)
        before = word
