"""Inspect's own checks of a sandbox, unmodified, under the default policy and under "machine"."""

# ruff: noqa: F811 (fixtures are imported)

import re

import pytest
from images.image_fixtures import debian_layout  # noqa: F401
from integrations.framework_rig import CHECKOUT
from integrations.inspect_rig import HAS_USERS, image_store, sample, store, store_as  # noqa: F401

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

from inspect_ai.util import ComposeConfig, ComposeService, SandboxUserUnsupportedError, _sandbox
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("offline")]
NEED_ROOT = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture(params=["default", "machine"])
async def sandbox_env(request, monkeypatch, store):
    config = None
    if request.param == "machine":
        store_as(request.getfixturevalue("debian_layout"), "images.test/debian")
        monkeypatch.setenv("JAILER_INSPECT_POLICY", "machine")
        path = {"PATH": "/usr/sbin:/usr/bin:/bin"}  # the image's own leaves adduser out
        service = ComposeService(image="images.test/debian", working_dir="/tmp", environment=path)
        config = ComposeConfig(services={"default": service})
    if request.node.originalname in NEED_ROOT and not (config and HAS_USERS):
        reason = "needs root and a second user in the jail"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    async with sample(config) as environments:
        yield environments["default"]


async def test_a_mode_does_not_stop_root_when_it_is_named(sandbox_env):
    assert (await sandbox_env.exec(["sh", "-c", "touch closed; chmod 0 closed"])).success
    with pytest.raises(PermissionError):
        await sandbox_env.write_file("closed", "text")
    if sandbox_env.sandbox.policy.allow_root:
        await sandbox_env.write_file("closed", "text", user="root")
        assert await sandbox_env.read_file("closed", user="root") == "text"


def test_the_manual_counts_the_checks_and_lists_those_that_need_root():
    manual = (CHECKOUT / "docs/inspect.md").read_text()
    assert tuple(re.findall(r"`(test_\w+)`", manual)) == NEED_ROOT
    assert f"All {sum(name.startswith('test_') for name in dir(_sandbox.self_check))} of" in manual
