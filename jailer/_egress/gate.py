"""What the lookups, connections and requests of one broker share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from .._base.errors import PolicyError, UnsupportedError
from .._base.wording import install_hint
from .._policy.network import Rule, Secret
from .allowlist import Allowlist
from .approvals import Approvals, OnDenied
from .credentials import Credentials
from .decision import Decision, Unreachable
from .dial import Dialler
from .loop import log
from .masking import Mask
from .names import Names
from .streams import Pipe
from .trust import Roots

if TYPE_CHECKING:
    from .authority import Authority
    from .services import Service


class Gate:
    """Holds a broker's rules, secrets and dialler, and reports each decision to the caller."""

    def __init__(
        self,
        rules: tuple[Rule, ...],
        resolve: Mapping[str, str],
        secrets: Mapping[str, Secret],
        on_denied: OnDenied | None,
        on_decision: Callable[[Decision], None],
    ) -> None:
        self.allowlist = Allowlist(rules, resolved=frozenset(resolve))
        self.credentials = Credentials(secrets)
        self.roots = Roots.find()
        self.dialler = Dialler(resolve, self.roots)
        self.approvals = Approvals(on_denied, self.allow)
        self.pipe = Pipe()
        self.names = Names()
        self.service: Service | None = None  # once the jail is linked to others
        self.authority = _authority() if secrets or any(rule._narrows for rule in rules) else None
        self._on_decision = on_decision

    def allow(self, *rules: Rule) -> None:
        if self.authority is None and any(rule._narrows for rule in rules):
            raise PolicyError(
                "a rule with methods or paths needs a certificate authority, which a jail learns to trust at "
                "its start: open the sandbox with at least one such rule in allow_hosts"
            )
        self.allowlist = self.allowlist.extended(rules)

    async def admits(self, name: str, port: int | None) -> bool:
        """Whether the name, or this port of it, is allowed, after asking `on_denied` if need be."""
        if not self.allowlist.allows(name, port):
            await self.approvals.ask(self.allowlist.denial(name, port))
        return self.allowlist.allows(name, port)

    def report(self, decision: Decision) -> bool:
        """Passes a decision to the caller. If that fails it returns False, and nothing is let through."""
        if mask := Mask(self.credentials.masked()):
            masked = [mask.whole(f.encode()).decode() if isinstance(f, str) else f for f in decision]
            decision = Decision._make(masked)
        try:
            self._on_decision(decision)
        except Exception:
            log.exception("the decision on %s could not be recorded", decision.target)
            return False
        return True

    def report_allowed(
        self, name: str, port: int, method: str | None = None, path: str | None = None
    ) -> None:
        if not self.report(Decision(True, f"{name}:{port}", "in allow_hosts", "", name, port, method, path)):
            raise Unreachable("the caller could not record this")


def _authority() -> Authority:
    try:
        from .authority import Authority
    except ImportError as error:
        message = f"secrets and rules with methods or paths need cryptography: {install_hint('tls')}"
        raise UnsupportedError(message) from error
    return Authority()
