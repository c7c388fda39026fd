# ruff: noqa: F811 (fixtures are imported)

import anyio
import pytest
from integrations.inspect_rig import EXAMPLE, bash_calls, evaluate  # noqa: F401

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

import jailer
from jailer.integrations.inspect_ai import JailerEnvironment

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("offline")]


@pytest.fixture
async def environment():
    async with jailer.AsyncSandbox(max_output="4K", timeout=30) as box:
        yield JailerEnvironment(box)


def test_the_example_of_the_manual_under_a_policy_beside_it(evaluate, project):
    (project / "jailer.toml").write_text('env = { WORD = "found" }\n')
    commands = [
        "whoami; echo $WORD; ls; touch mine",
        "touch /usr/x",
        "a\0b",
        "echo $(($(paste -sd+ data.txt)))",
    ]
    (project / "task.py").write_text(EXAMPLE)
    (outcome,) = evaluate({"calls": bash_calls(*commands), "epochs": 2})
    assert outcome.get("accuracy") == 1, outcome
    assert len(outcome["told"]) == 2
    for first, refused, malformed, last in outcome["told"]:
        assert first == "sandbox\nfound\ndata.txt\n"  # and not the other sample's file
        assert "[jailer] The command exited with code 1. Only the workspace" in refused
        assert "NUL" in malformed
        assert last == "42\n"


def test_the_tools_that_inspect_injects_work(evaluate, project):
    source = EXAMPLE.replace("import bash", "import text_editor")
    (project / "task.py").write_text(source.replace("bash(timeout=60)", "text_editor()"))
    (outcome,) = evaluate({"calls": [["text_editor", {"command": "view", "path": "/workspace/data.txt"}]]})
    assert all("1\t40" in viewed for (viewed,) in outcome["told"]), outcome


async def test_inspects_defaults_hold_where_the_policy_is_silent(tmp_path, nothing_left):
    (tmp_path / "own.toml").write_text('timeout = 5\nmax_output = "1K"\n')
    for config, limits in [(None, (None, 10 << 20)), (str(tmp_path / "own.toml"), (5, 1024))]:
        environments = await JailerEnvironment.sample_init("task", config, {})
        box = environments["default"].sandbox
        assert (box.policy.timeout, box.policy.max_output) == limits
        await JailerEnvironment.sample_cleanup("task", config, environments, True)
        assert box.closed


@pytest.mark.parametrize("config", ["missing.toml", "no-such-name", ComposeConfig(services={})])
async def test_a_bad_config_fails_the_task(config):
    with pytest.raises(jailer.PolicyError, match="policy"):
        await JailerEnvironment.task_init("task", config)


async def test_a_timeout_stays_within_the_policy_and_is_explained():
    async with jailer.AsyncSandbox(timeout=1) as box:
        with pytest.raises(SandboxTimeoutError, match="timeout of 1 s") as caught:
            await JailerEnvironment(box).exec(["sh", "-c", "echo so far; sleep 20"], timeout=100)
    assert caught.value.reason == "command"
    assert caught.value.truncated_output.startswith("so far\n[jailer]")


async def test_output_with_a_gap_is_never_returned(environment):
    with pytest.raises(OutputLimitExceededError, match="4096 bytes") as caught:
        await environment.exec(["seq", "10000"])
    assert caught.value.truncated_output.endswith("10000\n")


async def test_the_jails_own_user_may_be_named_and_no_other(environment):
    assert (await environment.exec(["id", "-un"], user="10001")).stdout == "sandbox\n"
    assert (await environment.exec(["id", "-u"], user="sandbox")).stdout == "10001\n"
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.write_file("a", "", user="root")
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.read_file("/etc/passwd", user="0")


async def test_errors_are_of_the_kinds_that_inspect_shows_a_model(environment):
    missing = await environment.exec(["true"], cwd="missing")
    assert not missing.success and "missing" in missing.stderr
    with pytest.raises(PermissionError):
        await environment.write_file("/usr/x", "")
    with pytest.raises(FileNotFoundError):
        await environment.read_file("a\0b")
    await environment.write_file("latin", b"\xe9\r\n")
    with pytest.raises(UnicodeDecodeError):
        await environment.read_file("latin")


async def test_a_jail_that_ends_is_unavailable(environment):
    async def run():
        with pytest.raises(SandboxUnavailableError):
            await environment.exec(["sh", "-c", "touch started; sleep 20"])

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        while not await environment.sandbox.list_files():
            await anyio.sleep(0.01)
        await environment.sandbox.close()
    await run()
    with pytest.raises(SandboxUnavailableError):
        await environment.read_file("started")
