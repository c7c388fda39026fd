"""Carries out the steps of a build, each from the cache if it can.

A step's image has the files so far, and still the settings of the base image. The Dockerfile's settings are
added at the very end, so changing a LABEL or a CMD runs no step again.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from .._base.errors import JailerError, PolicyError, SetupError, UnsupportedError
from .._images.derive import cached_step, check_name, derive, name_image, remember_step
from .._images.folders import Image
from .._images.staging import work_folder
from .._images.store import open_image
from .._images.store_layout import Folders
from .._policy.options import PolicyOptions, make_policy
from .._policy.policy import Policy
from .._policy.values import StrPath
from .context import Context, hidden_by
from .copying import copy_layer
from .image_files import ImageFiles
from .jails import access_of, refuse_unused, step_policy
from .layer import Layer
from .progress import Progress
from .recipe import Recipe, load
from .sources import Source, document_source, fingerprint, path_sources, source_at
from .steps import Copy, Document, Download, MakeFolder, Place, Run, Stage, Step
from .syntax import patterns
from .trees import Tree

_CACHE_VERSION = 1
_SHOWN = 100


def build(
    context: StrPath,
    *,
    tag: str,
    dockerfile: StrPath | None = None,
    target: str | None = None,
    build_args: Mapping[str, str] | None = None,
    policy: Policy | StrPath | None = None,
    **options: Unpack[PolicyOptions],
) -> str:
    """Build an image from a Dockerfile, store it under the name `tag`, and return its digest.

    `dockerfile` is relative to the folder `context`. Each RUN is a jail under `policy`, whose fields `options`
    override; it has no network unless hosts are allowed. A RUN that fails raises a CommandError.
    """
    chosen = make_policy(policy, options)
    refuse_unused(dict(options))
    recipe = load(context, dockerfile=dockerfile, target=target, build_args=build_args)
    return build_recipe(recipe, tags=[tag], policy=chosen)


def build_recipe(
    recipe: Recipe,
    *,
    tags: Sequence[str],
    policy: Policy,
    no_cache: bool = False,
    progress: Progress | None = None,
) -> str:
    for tag in tags:
        check_name(tag)
    with contextlib.ExitStack() as held:
        image = _Build(recipe, policy, no_cache, progress or Progress(), held).carry_out()
        for tag in tags:
            name_image(image, tag)
        return image.digest


class _Build:
    def __init__(
        self, recipe: Recipe, policy: Policy, no_cache: bool, progress: Progress, held: contextlib.ExitStack
    ) -> None:
        self._recipe, self._no_cache, self._progress, self._held = recipe, no_cache, progress, held
        self._policy = step_policy(policy)
        self._ignored, self._is_hidden = patterns(recipe.ignored), hidden_by(policy, recipe.context)
        self._bases: dict[str, Image] = {}
        self._built: dict[Stage, Image | None] = {}  # None is the empty image
        self._number = self._total = 0

    def carry_out(self) -> Image:
        for stage in self._recipe.stages():  # a mistake is reported before any image is pulled
            if isinstance(stage.base, str):
                with self._blaming(stage.place):
                    self._base(stage.base)
        stages = self._recipe.stages(lambda name: _settings(self._base(name)))
        for step in (step for stage in stages for step in stage.steps):
            self._total += 1
            with self._blaming(step.place):
                self._check(step)
        for stage in stages:
            base = stage.base
            image = self._built[base] if isinstance(base, Stage) else self._base(base) if base else None
            for step in stage.steps:
                self._number += 1
                with self._blaming(step.place):
                    image = self._take(step, image)
            self._built[stage] = image
        return self._with_settings(stages[-1])

    def _base(self, name: str) -> Image:
        if name not in self._bases:
            self._bases[name] = self._held.enter_context(open_image(name, flat=False))
        return self._bases[name]

    def _where(self, place: Place) -> str:
        text = place.text if len(place.text) <= _SHOWN else place.text[: _SHOWN - 3] + "..."
        step = f", step {self._number} of {self._total}" if self._number else ""
        return f"{self._recipe.name}, line {place.line}{step} ({text if text.isprintable() else ascii(text)})"

    @contextlib.contextmanager
    def _blaming(self, place: Place) -> Iterator[None]:
        try:
            yield
        except (PolicyError, SetupError, UnsupportedError, OSError) as error:
            kind = next((each for each in (PolicyError, UnsupportedError) if isinstance(error, each)), SetupError)
            cause = error.__cause__ if isinstance(error, JailerError) else error
            raise kind(f"{self._where(place)}: {error}") from cause

    def _check(self, step: Step) -> None:
        """Finds before the first step what would otherwise stop a later one."""
        if not isinstance(step, Copy) or step.origin is not None:
            return
        with self._tree(None) as context:
            for source in step.sources:
                if isinstance(source, str):
                    path_sources(context, source, step, with_children=False)
                elif isinstance(source, Download) and not (self._policy.allow_hosts or self._policy.secrets):
                    raise PolicyError("ADD of a URL needs the network: name its host in allow_hosts")

    @contextlib.contextmanager
    def _tree(self, origin: Stage | None) -> Iterator[Tree]:
        if origin is not None:
            yield ImageFiles(self._built[origin])
            return
        with Context(self._recipe.context, self._ignored, self._is_hidden) as context:
            yield context

    # The cache.

    def _key(self, parent: Image | None, *parts: object) -> str:
        return json.dumps([_CACHE_VERSION, parent and parent.id, *parts], default=str, sort_keys=True)

    def _cached(self, key: str) -> Image | None:
        image = None if self._no_cache else cached_step(key)
        return image and self._held.enter_context(image)

    def _once(self, step: Step, key: str, make: Callable[[], Image], keep: Callable[[], bool] = lambda: True) -> Image:
        image = self._cached(key)
        self._announce(step, cached=image is not None)
        if image is None:
            image = self._held.enter_context(make())
            if keep():
                remember_step(key, image)
        return image

    def _announce(self, step: Step, *, cached: bool) -> None:
        self._progress.step(self._number, self._total, step.place.text, cached=cached)

    # The steps.

    def _take(self, step: Step, image: Image | None) -> Image | None:
        if isinstance(step, Run):
            return self._run(step, image)
        if isinstance(step, Copy):
            return self._copy(step, image)
        return self._once(step, self._key(image, "WORKDIR", *step[1:]), lambda: _with_folder(step, image))

    def _copy(self, step: Copy, image: Image | None) -> Image:
        what = "COPY", step._replace(place=Place(0, ""), origin=None)
        downloads = [source for source in step.sources if isinstance(source, Download)]
        # A stage's id or a checksum stands for the content, which then need not be read.
        known_key = None
        if step.origin is not None:
            known_key = self._key(image, *what, self._key(self._built[step.origin]))
        elif downloads and downloads[0].checksum:
            known_key = self._key(image, *what, access_of(self._policy))
        if known_key and (found := self._cached(known_key)):
            self._announce(step, cached=True)
            return found
        with self._tree(step.origin) as tree, contextlib.ExitStack() as stack:

            def work() -> str:
                (folders := Folders()).prepare()
                return stack.enter_context(work_folder(folders))

            sources = [each for source in step.sources for each in self._sources(source, step, tree, work)]

            def make() -> Image:
                layer = copy_layer(step, sources, ImageFiles(image), work())
                return derive(image, image.config if image else {}, layer.write, step.place.text)

            key = self._key(image, *what, fingerprint(sources))
            made = self._once(step, key, make, lambda: self._is_unchanged(tree))
        if known_key:
            remember_step(known_key, made)
        return made

    def _sources(
        self, source: str | Document | Download, step: Copy, tree: Tree, work: Callable[[], str]
    ) -> list[Source]:
        if isinstance(source, Document):
            return [document_source(source, time.time())]
        if isinstance(source, Download):
            from .downloads import fetch

            return [fetch(source, self._policy, f"{work()}/download", may_unpack=bool(step.unpack))]
        return path_sources(tree, source, step)

    def _is_unchanged(self, *trees: Tree) -> bool:
        """A file that was edited between its hashing and its copying must not be remembered under that hash."""
        return all(tree.is_unchanged() for tree in trees if isinstance(tree, Context))

    def _run(self, step: Run, image: Image | None) -> Image:
        policy = self._policy.replace(allow_hosts=(), resolve={}, secrets={}) if step.is_offline else self._policy
        with contextlib.ExitStack() as stack:
            binds, trees = {}, []
            for mount in step.mounts:
                if mount.kind == "bind":
                    trees.append(stack.enter_context(self._tree(mount.origin)))
                    path = mount.source.strip("/")
                    binds[mount.target] = source_at(trees[-1], path, mount.source, is_context=not mount.origin)
            mounts = [mount._replace(origin=None) for mount in step.mounts]
            what = step._replace(place=Place(0, ""), mounts=tuple(mounts))
            key = self._key(image, "RUN", what, access_of(policy), fingerprint(binds.values()))

            def make() -> Image:
                from .running import run

                parent = image
                if parent is None or not Layer(ImageFiles(parent)).is_folder(step.cwd):
                    folder = MakeFolder(Place(step.place.line, f"WORKDIR {step.cwd}"), step.cwd, step.user)
                    parent = stack.enter_context(_with_folder(folder, parent))
                # A cache belongs to one context, so that a stranger's Dockerfile cannot read or poison it.
                scoped = tuple(each._replace(source=f"{self._recipe.context}\0{each.source}") for each in mounts)
                where = self._where(step.place)
                return run(step._replace(mounts=scoped), parent, binds, policy, self._progress, where)

            return self._once(step, key, make, lambda: self._is_unchanged(*trees))

    def _with_settings(self, stage: Stage) -> Image:
        image = self._built[stage]
        changes = {"config": stage.settings} | ({"author": stage.author} if stage.author else {})
        key = self._key(image, "settings", changes)
        if found := self._cached(key):
            return found
        # Other tools refuse an image with no layer.
        write_layer = None if image else Layer(ImageFiles(None)).write
        config = (image.config if image else {}) | changes
        made = self._held.enter_context(derive(image, config, write_layer, "the Dockerfile's settings"))
        remember_step(key, made)
        return made


def _with_folder(step: MakeFolder, image: Image | None) -> Image:
    files, write_layer = ImageFiles(image), None
    if image is None or not Layer(files).is_folder(step.path):
        layer = Layer(files, files.owner(step.user))
        layer.make_folder(step.path)
        write_layer = layer.write
    return derive(image, image.config if image else {}, write_layer, step.place.text)


def _settings(image: Image) -> dict[str, Any]:
    """Those of a base image, less any that have the wrong type for a Dockerfile to build on."""
    lists, mappings = ("Env", "Shell", "OnBuild"), ("Labels", "Volumes", "ExposedPorts")

    def is_sound(name: str, value: object) -> bool:
        if name in lists:
            return isinstance(value, list) and all(isinstance(item, str) for item in value)
        return isinstance(value, dict if name in mappings else str if name in ("User", "WorkingDir") else object)

    settings = image.config.get("config")
    return {name: value for name, value in (settings or {}).items() if is_sound(name, value)}
