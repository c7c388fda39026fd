"""Inspect's own checks of a sandbox, unmodified."""

import re

import pytest
from integrations.framework_rig import section

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from jailer.integrations.inspect_ai import JailerEnvironment

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("offline")]
NEED_ROOT = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_ROOT:
        reason = "needs root and a second user in the jail"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    environments = await JailerEnvironment.sample_init("checks", None, {})
    yield environments["default"]
    await JailerEnvironment.sample_cleanup("checks", None, environments, False)


def test_the_manual_lists_the_expected_failures():
    assert tuple(re.findall(r"`(test_\w+)`", section("Inspect AI"))) == NEED_ROOT
