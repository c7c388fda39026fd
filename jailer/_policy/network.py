"""The network's part of a Policy: rules, addresses given by hand, and secrets."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from .._base.errors import PolicyError
from .._base.exports import public
from .._base.wording import prefix_errors, show, unknown
from .values import FrozenMapping, Origin

WEB_PORTS = (80, 443)
ANY_HOST = "*"
MAX_PORTS = 64  # each may be a listening socket of the caller's
_MAX_SECRET = 16 * 1024
_LABEL_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789-_")
_RULE_KEYS = ("host", "ports", "methods", "paths")
Table = FrozenMapping  # pickles of version 0.1.0 use this name


def normalise_name(text: str) -> str | None:
    """An ASCII host name in lower case with no final dot, or None if `text` is no such name."""
    if not text.isascii():  # before lower(), which turns the Kelvin sign into a "k"
        return None
    name = text.lower().removesuffix(".")
    if len(name) > 253 or _is_address(name):
        return None
    valid = all(0 < len(label) < 64 and _LABEL_CHARACTERS.issuperset(label) for label in name.split("."))
    return name if valid else None


def is_local_name(name: str) -> bool:
    """Whether programs ask for such a name in passing, with no wish to reach another host."""
    return f".{name}".endswith((".in-addr.arpa", ".ip6.arpa", ".localhost"))


def name_matches(pattern: str, name: str) -> bool:
    """Whether a normalised name is the pattern or, for "*.host", lies below that host."""
    if pattern == ANY_HOST:
        return not is_local_name(name)
    return name.endswith(pattern[1:]) if pattern.startswith("*.") else name == pattern


@public
@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """A host that the jail may reach: "example.com", "*.example.com" or "example.com:8443".

    "*" is any public host, on no ports but 80 and 443.
    `ports` defaults to 80 and 443. With `methods` or `paths`, only HTTP requests that fit them pass.
    A path covers itself and all below it, and a "*" in it stands for any characters.
    """

    host: str
    ports: tuple[int, ...]
    methods: tuple[str, ...] | None
    paths: tuple[str, ...] | None

    def __init__(
        self,
        host: str,
        *,
        ports: Iterable[int] | None = None,
        methods: Iterable[str] | None = None,
        paths: Iterable[str] | None = None,
    ) -> None:
        name, port = _host_and_port(host)
        if port is not None and ports is not None:
            raise PolicyError(f"{show(host)} names a port, and so does ports: keep one of them")
        numbers = _set_of(ports, "ports", _port) or (WEB_PORTS if port is None else (port,))
        if len(numbers) > MAX_PORTS:
            raise PolicyError(f"a rule takes at most {MAX_PORTS} ports, not {len(numbers)}")
        if name == ANY_HOST and not set(numbers) <= set(WEB_PORTS):
            raise PolicyError('"*" covers only ports 80 and 443: for another port, name the host')
        prefixes = _set_of(paths, "paths", _path)
        vars(self).update(
            host=name,
            ports=numbers,
            methods=_set_of(methods, "methods", _method),
            paths=None if prefixes and "/" in prefixes else prefixes,
        )

    def __repr__(self) -> str:
        fields = self._to_plain()
        if fields["ports"] == list(WEB_PORTS):
            del fields["ports"]
        host = fields.pop("host")
        return f"Rule({host!r}{''.join(f', {key}={value!r}' for key, value in fields.items())})"

    @property
    def _narrows(self) -> bool:
        return self.methods is not None or self.paths is not None

    @classmethod
    def _parse(cls, text: str) -> Rule:
        """Read the one-line spelling: [METHOD,METHOD ]HOST[:PORT][/PATH]."""
        if "://" in text:
            raise PolicyError('a host is a name such as "example.com" or "example.com:8443", not a URL')
        words, space, rest = text.partition(" ")
        # Only capitals make a method, so that "a.example b.example" is an error and no rule.
        has_methods = bool(space) and words.isupper() and "." not in words
        host, slash, path = (rest if has_methods else text).partition("/")
        return cls(
            host, methods=words.split(",") if has_methods else None, paths=[slash + path] if slash else None
        )

    def _to_plain(self) -> dict[str, object]:
        lists = {"ports": self.ports, "methods": self.methods, "paths": self.paths}
        return {"host": self.host} | {key: list(items) for key, items in lists.items() if items is not None}


@public
class Secret:
    """A credential that is put into requests to `hosts` on their way out. The jail sees a placeholder.

    `value` is a string, or a function that returns one and is called for each request that needs it.
    `hosts` holds "host" (on any port), "*.host" or "host:port". It allows nothing: allow_hosts does that.
    """

    __slots__ = ("_source", "hosts")
    _source: Callable[[], object]
    hosts: tuple[str, ...]

    def __init__(self, value: str | Callable[[], str], *, hosts: Iterable[str]) -> None:
        names = _set_of(hosts, "a secret's hosts", _secret_host)
        if names is None:
            raise PolicyError("a secret needs hosts: the names that it may be sent to")
        object.__setattr__(self, "_source", value if callable(value) else _Fixed(_secret_text(value)))
        object.__setattr__(self, "hosts", names)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Secret cannot be changed")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Secret cannot be changed")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and (self._source, self.hosts) == (other._source, other.hosts)

    def __hash__(self) -> int:
        return hash(self.hosts)

    def __repr__(self) -> str:
        source = f"${self._source.name}" if isinstance(self._source, _Variable) else "hidden"
        return f"Secret(<{source}>, hosts={list(self.hosts)!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._source, _Variable):
            raise PolicyError(
                "a Secret's value is never pickled: make the Secret in the process that uses it, "
                'or name a variable of that process with {"env": "NAME", "hosts": [...]}'
            )
        return _secret, (self._to_plain(),)

    @property
    def _is_function(self) -> bool:
        return not isinstance(self._source, _Fixed | _Variable)

    def _reveal(self) -> str:
        return _secret_text(self._source())

    def _covers(self, name: str, port: int) -> bool:
        entries = (entry.partition(":") for entry in self.hosts)
        return any(name_matches(host, name) and number in ("", str(port)) for host, _, number in entries)

    def _to_plain(self) -> dict[str, object]:
        source = {"env": self._source.name} if isinstance(self._source, _Variable) else {}
        return {**source, "hosts": list(self.hosts)}


@dataclass(frozen=True, repr=False)
class _Fixed:
    """A secret's value that was given as a string."""

    text: str

    def __call__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _Variable:
    """A secret's value that is read from the caller's environment."""

    name: str

    def __call__(self) -> str:
        if not os.environ.get(self.name):
            raise PolicyError(f"the variable {self.name}, which should hold the value, is not set")
        return os.environ[self.name]


def allow_hosts(value: object, origin: Origin) -> tuple[Rule, ...]:
    """Rules from a list of Rule objects, their one-line spellings, or tables of their fields."""
    items = _list(value, origin.field)
    with prefix_errors(origin.field):
        return tuple(dict.fromkeys(map(_rule, items)))


def resolve(value: object, origin: Origin) -> FrozenMapping[str]:
    """Addresses by name, from a mapping or from a list of NAME=ADDRESS or NAME:ADDRESS."""
    addresses: dict[str, str] = {}
    with prefix_errors(origin.field):
        pairs = value.items() if isinstance(value, Mapping) else map(_name_and_address, _list(value, "it"))
        for key, text in pairs:
            if isinstance(text, Mapping):  # what TOML makes of a bare key with dots in it
                raise PolicyError('put a name in quotes, as in "db.example.com" = "127.0.0.1"')
            name, port = _host_and_port(key)
            if port is not None or name.startswith("*"):
                raise PolicyError(f"{show(key)} must be one name, with no port and no *")
            if addresses.setdefault(name, address := _address(text)) != address:
                raise PolicyError(f"{show(name)} is given two addresses")
    return FrozenMapping(addresses)


def secrets(value: object, origin: Origin) -> FrozenMapping[Secret]:
    """Secrets by variable, from a mapping or from a list of NAME@HOST,HOST.

    No error quotes what it was given here, since a value may stand in the wrong place.
    """
    if isinstance(value, list | tuple):
        flags = [_secret_flag(item, origin.field) for item in value]
        value = {
            name: {"env": name, "hosts": [host for same, hosts in flags if same == name for host in hosts]}
            for name, _ in flags
        }
    if not isinstance(value, Mapping):
        raise PolicyError(f"{origin.field} must map variables to secrets, not be a {type(value).__name__}")
    entries = {}
    for key, item in value.items():
        name = _variable_name(key, f"a key of {origin.field}")
        with prefix_errors(f"{origin.field}[{name!r}]"):
            entries[name] = _secret(item)
    return FrozenMapping(entries)


def _rule(item: object) -> Rule:
    if isinstance(item, Rule):
        return item
    if isinstance(item, str):
        return Rule._parse(item)
    if not isinstance(item, Mapping):
        raise PolicyError(f"an entry must be a host name or a Rule, not {show(item)}")
    for key in item:
        if key not in _RULE_KEYS:
            raise unknown("rule key", key, _RULE_KEYS)
    if "host" not in item:
        raise PolicyError("a rule needs a host")
    return Rule(**item)


def _secret(item: object) -> Secret:
    if isinstance(item, Secret):
        return item
    if not isinstance(item, Mapping) or set(item) != {"env", "hosts"}:
        raise PolicyError(
            'give Secret(value, hosts=[...]), or { env = "NAME", hosts = [...] } to read the value from a '
            "variable; a file or a dict never holds the value itself"
        )
    return Secret(_Variable(_variable_name(item["env"], "env")), hosts=item["hosts"])


def _secret_flag(item: object, field: str) -> tuple[str, list[str]]:
    name, at, hosts = item.partition("@") if isinstance(item, str) else ("", "", "")
    if not at or "=" in name:
        raise PolicyError(f"{field}: write NAME@HOST[,HOST], where the variable NAME holds the value")
    return name, hosts.split(",")


def _variable_name(name: object, what: str) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier() and len(name) <= 255):
        raise PolicyError(f"{what} must be a variable's name: letters, digits and underscores")
    return name


def _secret_text(value: object) -> str:
    if not isinstance(value, str):
        raise PolicyError(f"a secret's value must be a string, not {type(value).__name__}")
    text = value.strip()  # a token read from a file or a command ends in a newline
    if not text or len(text) > _MAX_SECRET or not text.isprintable():
        raise PolicyError(f"a secret's value must be one line of 1 to {_MAX_SECRET} printable characters")
    return text


def _secret_host(text: object) -> str:
    name, port = _host_and_port(text)
    if name == ANY_HOST:
        raise PolicyError('a secret cannot go to "*", which is every host: name the hosts that it is for')
    return name if port is None else f"{name}:{port}"


def _host_and_port(text: object) -> tuple[str, int | None]:
    if not isinstance(text, str):
        raise PolicyError(f"a host must be a string, not {type(text).__name__}")
    if "/" in text or "@" in text:  # not quoted: a URL may hold a password
        raise PolicyError('a host is a name such as "example.com" or "example.com:8443", not a URL')
    host, colon, port = text.partition(":")
    if ":" in port or _is_address(host.lower().removesuffix(".")):
        raise PolicyError(
            f"{show(text)} is an address, and the jail reaches hosts by name: "
            'give it one, as in resolve={"db.test": ADDRESS}, and allow that name'
        )
    if host == ANY_HOST:
        return host, _port(port) if colon else None
    star = "*." if host.startswith("*.") else ""
    name = normalise_name(_to_ascii(host.removeprefix(star)))
    if name is None:
        raise PolicyError(f'{show(text)} is no host name: write "host", "*.host" or "host:port"')
    if name.rpartition(".")[2] == "localhost":
        raise PolicyError(
            f"{show(text)} is the jail itself: to reach a service on the host, "
            'set resolve={"host.test": "127.0.0.1"} and allow "host.test:PORT"'
        )
    return star + name, _port(port) if colon else None


def _to_ascii(name: str) -> str:
    if name.isascii() or len(name) > 253:
        return name
    try:
        encoded = name.encode("idna")
        # The codec turns some names into others ("ß" into "ss"), where clients of today do not.
        return encoded.decode() if encoded.decode("idna") == name.lower() else name
    except UnicodeError:
        return name


def _is_address(name: str) -> bool:
    """Whether inet_aton or a URL parser would read the name as a number, as with 127.1 or 0x7f000001."""
    last = name.rpartition(".")[2]
    return last.isdigit() or (last.startswith("0x") and not last[2:].strip("0123456789abcdef"))


def _port(value: object) -> int:
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= 5:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 65536:
        raise PolicyError(f"a port is a number from 1 to 65535, not {show(value)}")
    return int(value)


def _method(value: object) -> str:
    if not (isinstance(value, str) and value.isascii() and value.replace("-", "").isalpha()):
        raise PolicyError(f'a method is a word such as "GET", not {show(value)}')
    return value.upper()


def _path(value: object) -> str:
    if not (isinstance(value, str) and value.startswith("/") and value.isprintable() and len(value) <= 2048):
        raise PolicyError(f'a path starts with "/" and is one short line, not {show(value)}')
    if {"?", "#", "\\"} & set(value) or {".", ".."} & set(value.lower().replace("%2e", ".").split("/")):
        raise PolicyError('a path holds no "?", "#", backslash, "." or ".." part; queries are not matched')
    return value


def _name_and_address(item: object) -> tuple[str, str]:
    if not isinstance(item, str) or not {"=", ":"} & set(item):
        raise PolicyError(f"an entry is NAME=ADDRESS, not {show(item)}")
    name, _, address = item.partition("=" if "=" in item else ":")
    return name, address


def _address(text: object) -> str:
    import ipaddress

    with contextlib.suppress(ValueError):
        if isinstance(text, str) and "%" not in text:
            return str(ipaddress.ip_address(text[1:-1] if text[:1] + text[-1:] == "[]" else text))
    raise PolicyError(f'{show(text)} is no IP address, such as "127.0.0.1" or "::1"')


def _list(value: object, what: str) -> Iterable[object]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"{what} must be a list, not a {type(value).__name__}: put it in [ ]")
    return value


def _set_of(value: object, what: str, convert: Callable[[object], Any]) -> tuple[Any, ...] | None:
    """The converted items in order, so that equal sets make equal values. None stays None."""
    if value is None:
        return None
    items = tuple(sorted({convert(item) for item in _list(value, what)}))
    if not items:
        raise PolicyError(f"{what} is empty, so nothing would match")
    return items
