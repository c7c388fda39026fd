import asyncio

import pytest
from integrations.framework_rig import main_of
from leftovers import eventually, marker, processes_with

pytest.importorskip("agents", reason="needs the extra openai-agents")

from agents import Agent, Runner, ShellTool, set_trace_processors, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseFunctionShellToolCall

import jailer
from jailer.integrations.openai_agents import JailerExecutor

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("offline")]
set_tracing_disabled(True)
set_trace_processors([])


def model_that_runs(*commands, **limits):
    call = ResponseFunctionShellToolCall(
        type="shell_call", id="1", call_id="1", status="completed", action={"commands": commands, **limits}
    )
    return ScriptedModel([[call], [assistant_message("Done.")]])


async def told(box, *commands, **limits):
    """What the model is sent after its call."""
    model = model_that_runs(*commands, **limits)
    agent = Agent(name="test", model=model, tools=[ShellTool(executor=JailerExecutor(box))])
    assert (await Runner.run(agent, "Go.")).final_output == "Done."
    return model.calls[-1].input[-1]["output"]


async def test_the_example_of_the_manual(project):
    changes = await main_of("OpenAI Agents SDK")(model_that_runs("cp old.txt notes.txt"))
    assert changes.added == ["notes.txt"]
    assert not (project / "notes.txt").exists()


async def test_every_command_runs_in_order_and_has_its_own_outcome(box):
    first, failed, malformed, last = await told(box, "whoami > who", "echo e >&2; exit 3", "a\0b", "cat who")
    assert first == {"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    assert failed == {"stdout": "", "stderr": "e\n", "outcome": {"type": "exit", "exit_code": 3}}
    assert malformed["outcome"]["exit_code"] == 126 and "NUL" in malformed["stderr"]
    assert last["stdout"] == "sandbox\n"


@pytest.mark.parametrize(("timeout_ms", "seconds"), [(200, 0.2), (100_000, 0.5), (None, 0.5)])
async def test_a_timeout_stays_within_the_policy_and_is_explained(timeout_ms, seconds):
    async with jailer.AsyncSandbox(timeout=0.5) as box:
        (output,) = await told(box, "sleep 20", timeout_ms=timeout_ms)
    assert output["outcome"] == {"type": "timeout"}
    assert f"timeout of {seconds} s" in output["stderr"]


@pytest.mark.parametrize(("asked", "limit"), [(None, 30_000), (10**9, 30_000), (1000, 1000)])
async def test_long_output_is_sized_and_keeps_its_explanation(box, asked, limit):
    outputs = await told(box, "seq 100000", "seq 100000; touch /usr/x", max_output_length=asked)
    assert limit - 20 < sum(len(each["stdout"] + each["stderr"]) for each in outputs) <= limit
    assert all(each["stdout"].startswith("1\n") and each["stdout"].endswith("100000\n") for each in outputs)
    assert outputs[1]["stderr"].endswith("can be written. Write there.\n")


async def test_cancelling_a_run_ends_its_command():
    sleep = marker()
    async with jailer.AsyncSandbox() as box:
        run = asyncio.create_task(told(box, f"sleep {sleep}"))
        assert await asyncio.to_thread(eventually, lambda: processes_with(sleep))
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        assert await asyncio.to_thread(eventually, lambda: not processes_with(sleep))


def test_only_a_sandbox_is_taken():
    with pytest.raises(TypeError, match="not Policy"):
        JailerExecutor(jailer.Policy())
