"""One cause and its remedies, worded for a reader who can change the policy or for one who cannot."""

from __future__ import annotations

from typing import NamedTuple

ASK = "ask the user to "


class Hint(NamedTuple):
    """`cause` is whole sentences. The remedies are imperative clauses, with no capital and no full stop."""

    cause: str
    inside: str = ""  # what the author of the command can do
    outside: str = ""  # what takes a change to the policy or the host
    if_fixed: str = ""  # in place of `cause`, where that has a remedy in it
    machine: str = ""  # how to get root or a writable system, which a fixed policy has decided against

    def worded(self, *, fixed_policy: bool) -> str:
        cause, outside, machine = self.cause, self.outside, self.machine
        if fixed_policy:
            cause, outside, machine = self.if_fixed or cause, outside and ASK + outside, ""
        advice = ", or ".join(filter(None, (self.inside, outside, machine)))
        return f"{cause} {advice[0].upper()}{advice[1:]}." if advice else cause
