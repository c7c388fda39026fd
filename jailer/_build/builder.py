"""Carries out a build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Unpack

from .._base.errors import UnsupportedError
from .._policy.options import PolicyOptions, make_policy
from .._policy.policy import Policy
from .._policy.values import StrPath
from .progress import Progress
from .recipe import Recipe, load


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
    """Build an image from a Dockerfile, store it as `tag`, and return its digest."""
    recipe = load(context, dockerfile=dockerfile, target=target, build_args=build_args)
    return build_recipe(recipe, tags=[tag], policy=make_policy(policy, options))


def build_recipe(
    recipe: Recipe, *, tags: list[str], policy: Policy, no_cache: bool = False, progress: Progress | None = None
) -> str:
    raise UnsupportedError("the steps of a build cannot run yet")
