"""A compose file's services as a whole: the order in which they start, and which can reach which."""

from __future__ import annotations

import graphlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ... import Policy, PolicyError
from ..._base.wording import prefix_errors, show
from . import values
from .document import Documents
from .service import Service, offline, read_service
from .variables import Lookup

_MAX_SERVICES = 32  # each has the policy's limits to itself


class Project(NamedTuple):
    """What a compose file asks for, within the caller's policy."""

    services: dict[str, Service]  # each comes after those that it depends on
    default: str
    hosts: dict[str, dict[str, str | None]]  # for each service that needs names: name -> service or loopback
    notes: list[str]  # what will differ from Docker


def read_project(
    source: str | Mapping[str, Any], folders: list[str], policy: Policy, lookup: Lookup
) -> Project:
    """`source` is a file, or a document whose paths start from the first of the task's `folders`."""
    documents = Documents(folders)

    def variable(name: str) -> str | None:
        value = lookup(name)
        return policy.env.get(name) if value is None else value

    try:
        if isinstance(source, str):
            documents.add_file(source, variable)
        else:
            documents.add(source, folders[0], variable)
    except RecursionError:
        raise PolicyError("it is nested too deeply, or an alias refers to itself") from None
    # No profile is ever active.
    documents.services = {n: s for n, s in documents.services.items() if not s.settings.get("profiles")}
    if not 0 < len(documents.services) <= _MAX_SERVICES:
        raise PolicyError(f"a policy can serve 1 to {_MAX_SERVICES} services, not {len(documents.services)}")
    services = {}
    for name, declared in documents.services.items():
        with prefix_errors(f"service {show(name)}"):
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
                raise PolicyError("a name is at most 63 letters, digits, dots, hyphens and underscores")
            services[name] = read_service(name, declared, documents, policy)
    _check_volumes(services.values(), documents.volumes)
    _narrow_networks(services.values(), documents)
    ordered = _in_order(services)
    return Project(ordered, _default(services), _hosts(ordered), list(dict.fromkeys(documents.notes)))


def of_dockerfile(path: str) -> dict[str, Any]:
    """The document that Inspect makes for a Dockerfile alone."""
    context, name = os.path.split(path.replace("$", "$$"))
    build = {"context": context, "dockerfile": name}
    return {"services": {"default": {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}}}


def _default(services: Mapping[str, Service]) -> str:
    marked = [service.name for service in services.values() if service.is_default]
    if not marked and "default" not in services:
        raise PolicyError('no service is the default: name one "default", or give it `x-default: true`')
    return marked[-1] if marked else "default"


def _in_order(services: Mapping[str, Service]) -> dict[str, Service]:
    for service in services.values():
        if missing := service.depends_on.keys() - services.keys():
            raise PolicyError(
                f"service {show(service.name)} depends on {show(min(missing))}, which is missing"
            )
    try:
        names = graphlib.TopologicalSorter({name: each.depends_on for name, each in services.items()})
        return {name: services[name] for name in names.static_order()}
    except graphlib.CycleError as error:
        raise PolicyError(f"depends_on has a cycle: {', '.join(error.args[1])}") from None


def _check_volumes(services: Iterable[Service], declared: Mapping[str, Any]) -> None:
    users: dict[str, str] = {}
    for service in services:
        for name in service.volumes:
            with prefix_errors(f"volume {show(name)}"):
                if name not in declared:
                    raise PolicyError("it is not among the file's volumes")
                if values.mapping(declared[name], ["driver", "labels"]).get("driver", "local") != "local":
                    raise PolicyError("its driver must be local")
                if users.setdefault(name, service.name) != service.name:
                    raise PolicyError(
                        f"{users[name]} and {service.name} both use it, and jails share no files"
                    )


def _narrow_networks(services: Iterable[Service], documents: Documents) -> None:
    internal = set()
    for name, settings in documents.networks.items():
        with prefix_errors(f"network {show(name)}"):
            given = values.mapping(settings, ["driver", "internal", "labels", "attachable"])
            if given.get("driver", "bridge") != "bridge":
                raise PolicyError("its driver must be bridge")
            if values.flag(given.get("internal")):
                internal.add(name)
    cut_off = []
    for service in services:
        if service.networks.keys() <= internal:
            service.policy = offline(service.policy)
        elif not (service.policy.allow_hosts or service.policy.secrets):
            cut_off.append(service.name)
    if cut_off:
        documents.notes.append(
            f"{', '.join(cut_off)} cannot reach the internet: the policy has no allow_hosts"
        )


def _hosts(services: Mapping[str, Service]) -> dict[str, dict[str, str | None]]:
    hosts = {}
    for service in services.values():
        peers = [peer for peer in services.values() if peer.networks.keys() & service.networks.keys()]
        table: dict[str, str | None] = {peer.name: peer.name for peer in peers}
        reachable = {None, *table}
        for peer in peers:
            shared = peer.networks.keys() & service.networks.keys()
            for alias in [peer.hostname, *(a for network in sorted(shared) for a in peer.networks[network])]:
                if alias and alias != "localhost":
                    table.setdefault(alias, peer.name)
        table |= {name: target for name, target in service.links.items() if target in reachable}
        if table.keys() - {"default"} or len(peers) > 1:
            hosts[service.name] = table
    return hosts
