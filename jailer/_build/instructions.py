"""Turns RUN, COPY, ADD and WORKDIR into steps, and refuses what they cannot do."""

from __future__ import annotations

import csv
import posixpath
import re
from collections.abc import Callable

from .._base.errors import PolicyError
from .._base.wording import show
from .modes import changed_mode
from .settings import command_of, shell_of
from .steps import Copy, Document, Download, MakeFolder, Place, Run, RunMount, Stage
from .syntax import Expander, Instruction, content_of, flags_of, is_heredoc, patterns, truth

FindStage = Callable[[str], Stage]

_COPY_FLAGS = {
    "COPY": ("from", "chown", "chmod", "link", "parents", "exclude"),
    "ADD": ("chown", "chmod", "link", "exclude", "checksum", "unpack"),
}
_MOUNT_ALIASES = {"dst": "target", "destination": "target", "src": "source", "readwrite": "rw"}
_MOUNT_OPTIONS = {
    "bind": ("target", "source", "from", "rw", "ro", "readonly"),
    "cache": ("target", "id", "sharing", "mode", "uid", "gid", "rw"),
    "tmpfs": ("target", "size", "rw"),
}
_CHECKSUM = r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}"


def absolute(path: str, stage: Stage) -> str:
    joined = posixpath.join("/", stage.settings.get("WorkingDir") or "/", path)
    return "/" + posixpath.normpath(joined).lstrip("/")


def folder_step(instruction: Instruction, place: Place, stage: Stage, expand: Expander) -> MakeFolder:
    flags_of(instruction)
    stage.settings["WorkingDir"] = path = absolute(expand.word(instruction.args[0]), stage)
    return MakeFolder(place, path, stage.settings.get("User") or "0")


def run_step(instruction: Instruction, place: Place, stage: Stage, expand: Expander, find: FindStage) -> Run:
    flags = flags_of(instruction, ("mount", "network", "security"))
    (network,) = flags.get("network", ["default"])
    if network not in ("default", "none"):
        raise PolicyError(f"RUN --network={network[:40]} is not supported: the policy says what is reached")
    if flags.get("security", ["sandbox"]) != ["sandbox"]:
        raise PolicyError(f"RUN --security={flags['security'][0][:40]} is not supported")
    mounts = tuple(_mount(text, stage, expand, find) for text in flags.get("mount", ()))
    if len({mount.target for mount in mounts}) < len(mounts):
        raise PolicyError("two mounts have the same target")
    argv, script = _command(instruction, stage)
    variables, user = tuple(stage.variables.items()), stage.settings.get("User") or "root"
    return Run(place, tuple(argv), script, variables, absolute(".", stage), user, mounts, network == "none")


def _command(instruction: Instruction, stage: Stage) -> tuple[list[str], str | None]:
    if not instruction.heredocs:
        return command_of(instruction, stage), None
    if not is_heredoc(instruction.args[0]):  # the shell reads the here-documents itself
        documents = "".join(f"\n{each.content}{each.name}" for each in instruction.heredocs)
        return [*shell_of(stage), instruction.args[0] + documents], None
    content = content_of(instruction.heredocs[0])
    # As the kernel reads the line: a program, and at most one argument.
    if content.startswith("#!") and (interpreter := content[2:].partition("\n")[0].strip().split(None, 1)):
        return interpreter, content
    return [*shell_of(stage), content], None


def _mount(text: str, stage: Stage, expand: Expander, find: FindStage) -> RunMount:
    options = {}
    for field in next(csv.reader([expand.word(text).replace("\n", " ")]), ()):
        name, equals, value = field.partition("=")
        options[_MOUNT_ALIASES.get(name.lower(), name.lower())] = value if equals else "true"
    kind = options.pop("type", "bind")
    if kind not in _MOUNT_OPTIONS:
        raise PolicyError(f"RUN --mount=type={kind[:40]} is not supported")
    if others := options.keys() - _MOUNT_OPTIONS[kind]:
        raise PolicyError(f"RUN --mount=type={kind} with {show(min(others))} is not supported")
    if not options.get("target"):
        raise PolicyError("--mount needs a target")
    target = absolute(options["target"], stage)
    if target == "/":
        raise PolicyError("--mount cannot have / as its target")
    if kind == "bind":
        origin = find(options["from"]) if options.get("from") else None
        return RunMount("bind", target, options.get("source", "/"), origin)
    if kind == "tmpfs":
        return RunMount("tmpfs", target, mode=0o1777)
    if (sharing := options.get("sharing", "shared")) not in ("shared", "private", "locked"):
        raise PolicyError(f"sharing must be shared, private or locked, not {show(sharing)}")
    mode, uid, gid = (
        expand.decided(options.get(name, default))
        for name, default in (("mode", "755"), ("uid", "0"), ("gid", "0"))
    )
    if not re.fullmatch(r"0*[0-7]{1,4},[0-9]{1,9},[0-9]{1,9}", f"{mode},{uid},{gid}"):
        raise PolicyError("a cache's mode must be octal, and its uid and gid must be numbers")
    key, owner = options.get("id") or target, (int(uid), int(gid))
    return RunMount("cache", target, key, None, int(mode, 8), owner, is_exclusive=sharing != "shared")


def copy_step(
    instruction: Instruction, place: Place, stage: Stage, expand: Expander, find: FindStage
) -> Copy:
    name, flags = instruction.name, flags_of(instruction, _COPY_FLAGS[instruction.name])
    for flag in ("from", "chown", "chmod", "exclude", "checksum"):
        if f"--{flag}" in instruction.flags:
            raise PolicyError(f"--{flag} needs a value, as in --{flag}=VALUE")
    values = {flag: expand.word(given[0]) for flag, given in flags.items()}
    origin = find(values["from"]) if values.get("from") else None
    if len(instruction.args) < 2 or is_heredoc(instruction.args[-1]):
        raise PolicyError(f"{name} needs a source and a destination")
    *words, last = instruction.args
    documents = (Document(each.name, expand.document(each)) for each in instruction.heredocs)
    sources: list[str | Document | Download] = []
    for word in words:
        document = next(documents, None) if is_heredoc(word) else None
        sources.append(document or _source(name, expand.word(word), values.get("checksum")))
    written = expand.word(last)
    destination = absolute(written, stage)
    if posixpath.basename(written) in ("", ".", ".."):
        destination = destination.rstrip("/") + "/"
    exclude = tuple(expand.word(pattern) for pattern in flags.get("exclude", ()))
    patterns(exclude)
    if values.get("chmod"):
        changed_mode(expand.decided(flags["chmod"][0]), 0, False)
    if "checksum" in flags:
        if not re.fullmatch(_CHECKSUM, expand.decided(flags["checksum"][0])):
            raise PolicyError(f"--checksum must be sha256: and 64 hex digits, not {show(values['checksum'])}")
        if len(words) > 1 or not expand.decided(words[0]).startswith(("http://", "https://")):
            raise PolicyError("--checksum needs one source, which is a URL")
    switches = {
        flag: truth(expand.decided(flags[flag][0]), f"--{flag}")
        for flag in flags.keys() & {"link", "parents", "unpack"}
    }
    return Copy(
        place,
        tuple(sources),
        destination,
        origin,
        values.get("chown") or None,
        values.get("chmod") or None,
        exclude,
        switches.get("parents", False),
        switches.get("unpack") if name == "ADD" else False,
    )


def _source(instruction: str, word: str, checksum: str | None) -> str | Download:
    is_url = word.startswith(("http://", "https://"))
    if instruction == "COPY" and is_url:
        raise PolicyError("COPY takes no URL: use ADD")
    is_git = word.startswith(("git@", "git://", "ssh://")) or (is_url and re.search(r"\.git(#.*)?$", word))
    if instruction == "ADD" and is_git:
        raise PolicyError("ADD of a git repository is not supported: use RUN git clone")
    return Download(word, checksum) if is_url else word
