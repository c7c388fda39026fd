"""Builds or pulls a project's images, and completes each service from its image's configuration."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import jailer

from ... import Policy, PolicyError
from ..._base.wording import prefix_errors, show
from ..._images.names import canonical
from ..._images.store import open_image, open_stored
from . import values
from .health import health_of_image
from .project import Project
from .service import USE_MACHINE, Build, Service

_Found = tuple[str, dict[str, Any]]  # the name for a policy, and the image's settings


class Images:
    """Gets each image once. Its methods block, and one thread at a time may call them."""

    def __init__(self) -> None:
        self._found: dict[Build | str, _Found] = {}
        self._held: list[object] = []  # a policy can name a built image by its digest while it is open

    def complete(self, project: Project) -> Project:
        # A name that one service gives to what it builds is for the others. It never enters the store, where
        # it could replace an image of the caller's.
        built = {each.image: each.build for each in project.services.values() if each.build}
        services, notes = {}, list(project.notes)
        for name, service in project.services.items():
            with prefix_errors(f"service {show(name)}"):
                source = service.build or built.get(service.image) or service.image or ""
                if source not in self._found:
                    self._found[source] = self._get(source, service.is_local)
                services[name] = _completed(service, *self._found[source], notes)
        return project._replace(services=services, notes=notes)

    def _get(self, source: Build | str, is_local: bool) -> _Found:
        if isinstance(source, Build):
            self._held.append(image := open_image(_build(source), flat=False))
            return image.digest, values.mapping(image.config.get("config"))
        stored = open_stored(canonical(source)) if is_local else open_image(source, flat=False)
        if stored is None:
            raise PolicyError(
                f"the local image {show(source)} is not in jailer's store: make it with `jailer image build`"
            )
        with stored:
            return source, values.mapping(stored.config.get("config"))


def _build(build: Build) -> str:
    key = repr((build.context, build.dockerfile, build.target, build.arguments))
    return jailer.build(
        build.context,
        tag=f"localhost/inspect:{hashlib.sha256(key.encode()).hexdigest()[:16]}",
        dockerfile=build.dockerfile,
        target=build.target,
        build_args=dict(build.arguments),
        policy=build.policy,
    )


def _completed(service: Service, image: str, config: dict[str, Any], notes: list[str]) -> Service:
    policy = service.policy.replace(image=image)
    own_user = Policy(user=config.get("User") or "root")
    if service.user or (policy.allow_root and config.get("User")):
        policy = policy.replace(user=service.user or own_user.user)
    elif own_user.allow_root and not policy.allow_root:
        notes.append(
            f"service {show(service.name)} runs as sandbox, and in Docker as {own_user.user}: {USE_MACHINE}"
        )
    entrypoint, command = service.entrypoint, service.command
    if command is None:  # a service's own entrypoint drops the image's command too
        command = tuple(values.strings(config.get("Cmd"))) if entrypoint is None else ()
    if entrypoint is None:
        entrypoint = tuple(values.strings(config.get("Entrypoint")))
    working_dir = service.working_dir
    if not (working_dir or config.get("WorkingDir") or policy.workspace) and policy.writable_root:
        working_dir = "/"  # as in Docker. Where that cannot be written to, /workspace serves better
    return dataclasses.replace(
        service,
        policy=policy,
        entrypoint=entrypoint,
        command=command,
        working_dir=working_dir,
        health=health_of_image(values.mapping(config.get("Healthcheck")))._asdict() | service.health,
    )
