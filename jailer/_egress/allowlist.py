"""Checks hosts, ports and requests against the rules in force. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from .._policy.network import ANY_HOST, WEB_PORTS, Rule, name_matches
from . import paths
from .decision import Decision, Refused, printable, refusal

_SSH = 22
_MAX_EXPLAINED = 8


@dataclass(frozen=True)
class Allowlist:
    """The rules of one broker. What any one of them allows is allowed."""

    rules: tuple[Rule, ...] = ()
    disconnected: bool = False
    resolved: frozenset[str] = frozenset()  # the names that the caller gave an address

    def extended(self, rules: Iterable[Rule]) -> Allowlist:
        return replace(self, rules=tuple(dict.fromkeys((*self.rules, *rules))))

    def ports(self, name: str) -> set[int]:
        return {port for rule in self._covering(name) for port in rule.ports}

    def answered_ports(self, name: str) -> list[int]:
        """The allowed ports, then a few on which a client is accepted only to hear why it is refused."""
        allowed = sorted(self.ports(name))
        named = (port for rule in self.rules for port in rule.ports)
        others = [port for port in dict.fromkeys((*WEB_PORTS, _SSH, *named)) if port not in allowed]
        return allowed + others[:_MAX_EXPLAINED]

    def allows(self, name: str, port: int | None) -> bool:
        return bool(self.ports(name)) if port is None else port in self.ports(name)

    def is_named(self, name: str, port: int) -> bool:
        """Whether a rule other than "*" allows it."""
        return any(rule.host != ANY_HOST for rule in self._rules_for(name, port))

    def narrows(self, name: str, port: int) -> bool:
        return all(rule._narrows for rule in self._rules_for(name, port))

    def limits_requests(self, name: str, port: int) -> bool:
        """Whether a method or a path can be refused."""
        rules = self._rules_for(name, port)
        return all(rule.methods is not None or "/*" not in (rule.paths or ("/*",)) for rule in rules)

    def limits_methods(self, name: str, port: int) -> bool:
        return all(rule.methods is not None for rule in self._rules_for(name, port))

    def denial(self, name: str, port: int | None) -> Decision:
        """The refusal of a name, or of one of its ports."""
        entry = name if port is None or (port in WEB_PORTS and not self.ports(name)) else f"{name}:{port}"
        if self.disconnected:
            hint = f'call allow("{entry}") on the sandbox'
            return refusal(name, port, "the sandbox was disconnected", hint)
        reason = f"{'the host' if port is None else 'this port of the host'} is not in allow_hosts"
        return refusal(name, port, reason, f'add "{entry}" to allow_hosts')

    def check_request(self, name: str, port: int, method: str, path: bytes) -> bytes:
        """The path to send on. Where a rule's paths decide, it is the very one that they matched."""
        rules = [r for r in self._rules_for(name, port) if r.methods is None or method in r.methods]
        if any(rule.paths is None for rule in rules):
            return path
        normal = paths.normalise(path)
        if normal and any(paths.matches(pattern, normal) for rule in rules for pattern in rule.paths or ()):
            return normal.encode()
        method, shown = printable(method.encode()), printable(normal.encode() if normal else path)
        ports = "" if port in WEB_PORTS else f", ports=[{port}]"
        if normal is None:
            reason, only = "servers differ on where this path leads", ""
        else:
            reason, only = "no rule for the host allows this method and path", f', paths=["{shown}"]'
        hint = f'add Rule("{name}"{ports}, methods=["{method}"]{only}) to allow_hosts'
        raise Refused(refusal(name, port, reason, hint, method, shown))

    def _rules_for(self, name: str, port: int) -> list[Rule]:
        return [rule for rule in self._covering(name) if port in rule.ports]

    def _covering(self, name: str) -> list[Rule]:
        """A resolved name may be private, so "*" does not widen the rules that were written for it."""
        rules = [rule for rule in self.rules if name_matches(rule.host, name)]
        if name in self.resolved:
            return [rule for rule in rules if rule.host != ANY_HOST] or rules
        return rules
