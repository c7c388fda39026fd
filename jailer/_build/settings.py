"""The instructions that change only an image's configuration."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from typing import Any

from .._base.errors import PolicyError
from .._base.wording import show
from .steps import Stage
from .syntax import Expander, Instruction, flags_of, parse

_DURATIONS = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start-period": "StartPeriod",
    "start-interval": "StartInterval",
}
_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 6 * 10**10, "h": 36 * 10**11}
_DURATION = r"(\d{1,12}(?:\.\d{0,9})?|\.\d{1,9})(ns|us|µs|ms|s|m|h)"


def command_of(instruction: Instruction, stage: Stage) -> list[str]:
    """The argv of the exec form, or of the shell form under the stage's SHELL."""
    if instruction.json or not instruction.args:
        return list(instruction.args)
    return [*shell_of(stage), instruction.args[0]]


def shell_of(stage: Stage) -> list[str]:
    return list(stage.settings.get("Shell") or ("/bin/sh", "-c"))


def set_variable(stage: Stage, name: str, value: str) -> None:
    stage.variables[name] = value
    listed = {item.partition("=")[0]: item for item in stage.settings.get("Env") or ()}
    stage.settings["Env"] = list((listed | {name: f"{name}={value}"}).values())


def _pairs(instruction: Instruction, expand: Expander) -> list[tuple[str, str]]:
    """All are expanded before any is set, so `ENV a=1 b=$a` gives b the earlier a."""
    names, values = instruction.args[::3], instruction.args[1::3]
    pairs = [(expand.word(name), expand.word(value)) for name, value in zip(names, values, strict=True)]
    if not all(name for name, _ in pairs):
        raise PolicyError(f"{instruction.name} has a value with no name")
    return pairs


def _add(stage: Stage, key: str, items: dict[str, Any]) -> None:
    stage.settings[key] = (stage.settings.get(key) or {}) | items


def _env(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    for name, value in _pairs(instruction, expand):
        set_variable(stage, name, value)


def _label(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    _add(stage, "Labels", dict(_pairs(instruction, expand)))


def _maintainer(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    stage.author = instruction.args[0]


def _user(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    stage.settings["User"] = expand.word(instruction.args[0])


def _cmd(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    stage.settings["Cmd"] = command_of(instruction, stage)


def _entrypoint(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    stage.settings["Entrypoint"] = command_of(instruction, stage)


def _shell(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    if not instruction.json:
        raise PolicyError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
    stage.settings["Shell"] = list(instruction.args)


def _volume(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    paths = [expand.word(path) for path in instruction.args]
    if not all(paths):
        raise PolicyError("VOLUME has an empty path")
    _add(stage, "Volumes", {path: {} for path in paths})


def _expose(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    for word in (word for each in instruction.args for word in expand.decided(each).split()):
        match = re.fullmatch(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?", word.lower())
        if match is None or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
            raise PolicyError(f"EXPOSE takes ports such as 80, 53/udp or 8000-8009, not {show(word)}")
        ports = range(int(match[1]), int(match[2] or match[1]) + 1)
        _add(stage, "ExposedPorts", {f"{port}/{match[3] or 'tcp'}": {} for port in ports})


def _stop_signal(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    word = expand.decided(instruction.args[0])
    name = word.upper().removeprefix("SIG")
    if f"SIG{name}" not in signal.Signals.__members__ and not re.fullmatch(r"\d\d?|RTM(IN\+|AX-)\d\d?", name):
        raise PolicyError(f"STOPSIGNAL names no signal: {show(word)}")
    stage.settings["StopSignal"] = word


def _health_check(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    flags = flags_of(instruction, (*_DURATIONS, "retries"))
    kind, *command = instruction.args
    if kind.upper() == "NONE" and not command:
        stage.settings["Healthcheck"] = {"Test": ["NONE"]}
        return
    if kind.upper() != "CMD" or not command:
        raise PolicyError("HEALTHCHECK takes NONE, or CMD and a command")
    check: dict[str, Any] = {"Test": ["CMD" if instruction.json else "CMD-SHELL", *command]}
    for flag, (value,) in flags.items():
        if flag == "retries" and re.fullmatch(r"[0-9]{1,9}", value):
            check["Retries"] = int(value)
        elif flag != "retries" and re.fullmatch(f"0|(?:{_DURATION})+", value):
            parts = re.findall(_DURATION, value)
            check[_DURATIONS[flag]] = sum(round(float(count) * _NANOSECONDS[unit]) for count, unit in parts)
        else:
            wanted = "a whole number" if flag == "retries" else "a time such as 30s or 1m30s"
            raise PolicyError(f"--{flag} must be {wanted}, not {show(value)}")
    stage.settings["Healthcheck"] = check


def _on_build(instruction: Instruction, stage: Stage, expand: Expander) -> None:
    text = instruction.original.strip()[len("ONBUILD") :].strip()
    parse_trigger(text)
    stage.settings["OnBuild"] = [*(stage.settings.get("OnBuild") or ()), text]


def parse_trigger(text: str) -> Instruction:
    try:
        instructions, _ = parse(text)
    except PolicyError as error:
        raise PolicyError(f"ONBUILD {show(text)}: {str(error).partition(': ')[2]}") from None
    if len(instructions) != 1 or instructions[0].name in ("ONBUILD", "FROM", "MAINTAINER"):
        raise PolicyError(f"ONBUILD takes one instruction but ONBUILD, FROM or MAINTAINER, not {show(text)}")
    return instructions[0]


SETTERS: dict[str, Callable[[Instruction, Stage, Expander], None]] = {
    "CMD": _cmd,
    "ENTRYPOINT": _entrypoint,
    "ENV": _env,
    "EXPOSE": _expose,
    "HEALTHCHECK": _health_check,
    "LABEL": _label,
    "MAINTAINER": _maintainer,
    "ONBUILD": _on_build,
    "SHELL": _shell,
    "STOPSIGNAL": _stop_signal,
    "USER": _user,
    "VOLUME": _volume,
}
