"""The error of a step whose command did not succeed."""

from __future__ import annotations

from .._audit.terminal import harmless
from .._base.errors import CommandError
from .._sandbox.result import Result

_TAIL = 4000


class StepError(CommandError):
    """`where` names the step and its line. The Result's stdout has both of the command's streams."""

    def __init__(self, result: Result, where: str) -> None:
        super().__init__(result)
        self.where, self.args = where, (result, where)  # pickle rebuilds an exception from its args

    @property
    def summary(self) -> str:
        return f"{self.where}: {self.result.explain()}"

    def __str__(self) -> str:
        if not (output := self.result.stdout.rstrip()):
            return self.summary
        heading = "The end of its output" if len(output) > _TAIL else "Its output"
        return f"{self.summary}\n{heading}:\n" + harmless(output[-_TAIL:], keep="\n\t")
