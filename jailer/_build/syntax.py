"""The parser, the lexer and the matcher of .dockerignore, which are ports of BuildKit's in a library."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from .._base.errors import PolicyError, UnsupportedError
from .._base.wording import install_hint, show

try:
    import e2b_dockerfile_utils as library
    from e2b_dockerfile_utils import DockerfileHeredoc as Heredoc
    from e2b_dockerfile_utils import DockerfileInstruction as Instruction
    from e2b_dockerfile_utils import PatternMatcher as Patterns
except ImportError as error:
    raise UnsupportedError(
        f"a Dockerfile needs the extra jailer[images] ({error}): {install_hint('images')}"
    ) from None

__all__ = ["Heredoc", "Instruction", "Patterns"]

_MAX_WORD = 128 * 1024  # the kernel's limit on one variable
_FRONTEND = r"([\w.:-]+/)?docker/dockerfile(-upstream)?([:@]\S+)?"


def parse(text: str) -> tuple[list[Instruction], str]:
    """The instructions and the escape character. An error's message starts with its line."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PolicyError(f"line {line}: there is a NUL character, and a Dockerfile must be UTF-8 text")
    for line, content in enumerate(text.split("\n", 3)[:3], 1):
        directive = re.fullmatch(r"\s*#\s*(syntax|escape|check)\s*=(.*)", content, re.IGNORECASE)
        if directive is None:
            break
        if directive[1].lower() == "syntax" and not re.fullmatch(_FRONTEND, directive[2].strip()):
            raise PolicyError(
                f"line {line}: the syntax {show(directive[2].strip())} is not supported, only Docker's own"
            )
    try:
        tree = library.parse_dockerfile_ast(text)
    except library.DockerfileSyntaxError as error:
        raise PolicyError(f"line {error.line}: {str(error).partition(': ')[2][:200]}") from None
    except RecursionError:
        raise PolicyError("line 1: brackets are nested too deeply") from None
    return tree.instructions, tree.escape_token


def is_heredoc(word: str) -> bool:
    try:
        return re.fullmatch(r"\d*<<-?\s*\S+", word) is not None and library.parse_heredoc(word) is not None
    except ValueError:
        return False


def content_of(heredoc: Heredoc) -> str:
    return library.chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def patterns(lines: Iterable[str]) -> Patterns:
    try:
        return Patterns(list(lines))
    except ValueError as error:
        raise PolicyError(str(error)[:200]) from None


def flags_of(instruction: Instruction, known: Collection[str] = ()) -> dict[str, list[str]]:
    """The values of each flag. One that is given with no value has "true"."""
    flags: dict[str, list[str]] = {}
    for flag in instruction.flags:
        name, equals, value = flag.removeprefix("--").partition("=")
        if name not in known:
            raise PolicyError(f"{instruction.name} --{name[:40]} is not supported")
        if name in flags and name not in ("mount", "exclude"):
            raise PolicyError(f"--{name} is given twice")
        flags.setdefault(name, []).append(value if equals else "true")
    return flags


def truth(value: str, what: str) -> bool:
    if value.lower() not in ("true", "false", "1", "0"):
        raise PolicyError(f"{what} must be true or false, not {show(value)}")
    return value.lower() in ("true", "1")


class Undecided(Exception):
    """A value depends on a variable of a base image that has not been opened."""


class Expander:
    """Removes quotes and expands variables. If `variables` may lack some, those stay as they are written."""

    def __init__(self, escape: str, variables: Mapping[str, str], *, is_complete: bool = True) -> None:
        self._escape, self._variables, self._is_complete = escape, variables, is_complete

    def word(self, text: str) -> str:
        expanded = self._expand(text, self._escape, keep_quotes=False)
        if len(expanded) > _MAX_WORD:
            raise PolicyError(f"{show(text)} expands to more than {_MAX_WORD} characters")
        if "\0" in expanded:
            raise PolicyError(f"{show(text)} holds a NUL character")
        return expanded

    def decided(self, text: str) -> str:
        """As `word`, for a value that is about to be checked."""
        expanded = self.word(text)
        if "$" in expanded and not self._is_complete:
            raise Undecided
        return expanded

    def document(self, heredoc: Heredoc) -> str:
        content = content_of(heredoc)
        return self._expand(content, "\\", keep_quotes=True) if heredoc.expand else content

    def _expand(self, text: str, escape: str, *, keep_quotes: bool) -> str:
        lexer = library.ShellLex(
            escape, skip_process_quotes=keep_quotes, env=self._variables, skip_unset_env=not self._is_complete
        )
        try:
            return lexer.process_word(text)
        except ValueError as error:
            reason = str(error).removeprefix(f"failed to process {text!r}: ")
            raise PolicyError(f"cannot expand {show(text)}: {reason[:200]}") from None
