"""The timeout of one call, which a model may have chosen."""

from __future__ import annotations

from typing import TypedDict

from .. import Policy


class _Timeout(TypedDict, total=False):
    timeout: float


def timeout_within(policy: Policy, wanted: float | None) -> _Timeout:
    """Keywords for `run`. A timeout that the policy sets is a ceiling; one left at DEFAULT gives way."""
    if wanted is None:
        return {}
    return {"timeout": min(wanted, policy.timeout) if isinstance(policy.timeout, int | float) else wanted}
