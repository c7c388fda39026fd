"""An executor for the ShellTool of the OpenAI Agents SDK."""

from __future__ import annotations

import asyncio

from agents import ShellCallOutcome, ShellCommandOutput, ShellCommandRequest, ShellResult

from .. import AsyncSandbox, JailerError, Sandbox
from ._tool_calls import CANNOT_RUN, MAX_CHARACTERS, clip_together, followed_by, remark, timeout_within

__all__ = ["JailerExecutor"]


class JailerExecutor:
    """`ShellTool(executor=JailerExecutor(sandbox))` runs commands in a sandbox, which the caller closes."""

    def __init__(self, sandbox: AsyncSandbox | Sandbox) -> None:
        if not isinstance(sandbox, AsyncSandbox | Sandbox):
            raise TypeError(f"JailerExecutor takes an AsyncSandbox or Sandbox, not {type(sandbox).__name__}")
        self.sandbox = sandbox

    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        seconds = action.timeout_ms / 1000 if action.timeout_ms else None
        limit = MAX_CHARACTERS
        if action.max_output_length is not None:
            limit = max(0, min(action.max_output_length, limit))

        outputs, remarks = [], []
        for command in action.commands:
            output, line = await self._attempt(command, seconds)
            outputs.append(output)
            remarks.append(line)

        # The SDK cuts off whatever passes the limit, so room is kept for the explanations at the ends.
        room = limit - sum(len(line) + 1 for line in remarks if line)
        streams = clip_together([text for each in outputs for text in (each.stdout, each.stderr)], room)
        for output, stdout, stderr, line in zip(outputs, streams[::2], streams[1::2], remarks, strict=True):
            output.stdout, output.stderr = stdout, followed_by(stderr, line)
        return ShellResult(output=outputs, max_output_length=action.max_output_length)

    async def _attempt(self, command: str, seconds: float | None) -> tuple[ShellCommandOutput, str]:
        """A command's output and jailer's remark. An error here would lose those of the earlier commands."""
        try:
            limit = timeout_within(self.sandbox.policy, seconds)
            if isinstance(self.sandbox, AsyncSandbox):
                result = await self.sandbox.run(command, **limit)
            else:
                result = await asyncio.to_thread(self.sandbox.run, command, **limit)
        except JailerError as error:
            refused = ShellCallOutcome("exit", CANNOT_RUN)
            return ShellCommandOutput(outcome=refused, command=command), f"[jailer] {error}\n"
        outcome = (
            ShellCallOutcome("timeout") if result.timed_out else ShellCallOutcome("exit", result.exit_code)
        )
        return ShellCommandOutput(result.stdout, result.stderr, outcome, command), remark(result)
