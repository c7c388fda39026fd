"""An MCP server whose tools work in one sandbox. No tool has an argument that touches the policy."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import signal
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeAlias

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations

from .. import AsyncInterpreter, AsyncSandbox, JailerError, Policy, PolicyError, Result, __version__
from ._changes import ChangeKeeper, describe, say
from ._tool_calls import MAX_CHARACTERS, clip, clip_together

__all__ = ["create_server", "serve"]

_MAX_IMAGES, _MAX_IMAGE_BYTES = 8, 3 << 20
_MAX_MESSAGE = 2000
_PNG = b"\x89PNG\r\n\x1a\n"
_NEEDS_COPY = 'apply needs a workspace, and workspace_mode="copy"'

_Tool: TypeAlias = Callable[..., Awaitable[CallToolResult]]


async def create_server(sandbox: AsyncSandbox, *, apply: bool = False) -> MCPServer:
    """A server for any transport. All its clients share `sandbox`, which the caller closes.

    With `apply`, the user's edits enter the jail before each tool call, and the jail's are applied after each
    one that can write. The sandbox must be in copy mode.
    """
    return await _create_server(sandbox, ChangeKeeper(sandbox) if apply else None)


def serve(policy: Policy, *, apply: bool = False) -> None:
    """Serve a new sandbox on stdin and stdout, until stdin ends or SIGTERM, SIGINT or SIGHUP arrives.

    Changes that are left then are saved to a file, which is named on stderr. `apply` is as in
    `create_server`, and makes the mode "auto" mean "copy".
    """
    if apply:
        if policy.workspace is None or policy.workspace_mode not in ("auto", "copy"):
            raise PolicyError(f'{_NEEDS_COPY} or "auto"')
        policy = policy.replace(workspace_mode="copy")
    asyncio.run(_serve(policy, apply))


async def _create_server(sandbox: AsyncSandbox, keeper: ChangeKeeper | None) -> MCPServer:
    tools = _Tools(sandbox, await sandbox.python())
    if keeper and sandbox.workspace_mode != "copy":
        raise PolicyError(_NEEDS_COPY)
    instructions = _instructions(sandbox, applies=keeper is not None)
    server = MCPServer("jailer", version=__version__, instructions=instructions, log_level=None)
    reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    acts = ToolAnnotations(read_only_hint=False, open_world_hint=bool(sandbox.policy.allow_hosts))
    table: list[tuple[_Tool, ToolAnnotations]] = [
        (tools.run_command, acts),
        (tools.run_python, acts),
        (tools.read_file, reads),
        (tools.write_file, ToolAnnotations(open_world_hint=False)),
        (tools.show_changes, reads),
    ]
    for tool, hints in table:
        served = _synced(tool, keeper, writes=hints is not reads) if keeper else tool
        # Not every client shows the model a server's instructions.
        more = f" {_system(sandbox.policy)}" if tool == tools.run_command else ""
        server.add_tool(served, description=f"{tool.__doc__}{more}", annotations=hints)
    return server


async def _serve(policy: Policy, apply: bool) -> None:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(number, signals.put_nowait, number)
    signalled = asyncio.create_task(signals.get())
    try:
        async with AsyncSandbox(policy=policy) as sandbox:
            keeper = ChangeKeeper(sandbox)
            try:
                server = await _create_server(sandbox, keeper if apply else None)
                serving = asyncio.create_task(server.run_stdio_async())
                await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await keeper.finish(apply=apply)
    except Exception as error:
        if not signalled.done():
            raise
        say(str(error))
    if signalled.done():
        # The SDK reads stdin in a thread that nothing can cancel, so returning would hang.
        signal.signal(signalled.result(), signal.SIG_DFL)
        signal.raise_signal(signalled.result())
    await serving


def _instructions(sandbox: AsyncSandbox, *, applies: bool) -> str:
    policy = sandbox.policy
    workspace = {
        None: "What you write there is discarded when the server ends.",
        "rw": "It is the user's own folder: what you write there is real at once.",
        "ro": "It is the user's own folder, and read-only.",
    }.get(sandbox.workspace_mode, "It shows the user's folder, which your writes leave as it is.")
    if applies:
        workspace = (
            "It is a copy of the user's folder. The user's edits arrive before each call, and what you "
            "write, delete or commit there reaches the user's real folder after each call. You are told if "
            "something does not, and show_changes shows only that."
        )
        if policy.ignore_changes or policy.gitignore:
            workspace += " Paths that the user has chosen to ignore, such as build output, stay in the jail."
    return (
        f"These tools work in one Linux jail. The working directory is {sandbox.cwd}. {workspace} "
        f"{_system(policy)} Only the user can change the jail's limits."
    )


def _system(policy: Policy) -> str:
    """Who the model is in the jail, and what it may install, write and reach."""
    is_root = policy.user.partition(":")[0] in ("root", "0")
    who = "You are root, and need no sudo." if is_root else "You work without root, and sudo cannot give it."
    if not policy.writable_root:
        writes = "The system folders are read-only, so system packages cannot be installed."
        writes += " pip installs into a venv." if policy.venv else ""
    elif is_root:
        writes = "You may change the system and install packages; that lasts until the server ends."
    elif policy.allow_root:
        writes = "You can write only where your user may, so system packages cannot be installed."
    else:
        writes = "The system folders can be written until the server ends, but apt and its like need root."
    hosts = ", ".join("any public host" if rule.host == "*" else rule.host for rule in policy.allow_hosts)
    network = f"The network reaches only {hosts}." if hosts else "There is no network."
    return f"{who} {writes} {network}"


def _synced(tool: _Tool, keeper: ChangeKeeper, *, writes: bool) -> _Tool:
    """The tool, between a sync and an apply. It runs in spite of a conflict, which it may be resolving."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> CallToolResult:
        notice = await keeper.sync()
        try:
            result = await tool(**arguments)
        except ToolError as error:
            result = CallToolResult(content=[_text(str(error))], is_error=True)
        if writes:
            if notice:  # the call may have resolved the conflict
                notice = await keeper.sync()
            notice = await keeper.apply() or notice
        if notice:
            result.content.append(_text(f"\n[jailer] {notice}"))
        return result

    return call


class _Tools:
    """The docstrings are what the model reads."""

    def __init__(self, sandbox: AsyncSandbox, interpreter: AsyncInterpreter) -> None:
        self._sandbox, self._interpreter = sandbox, interpreter

    async def run_command(self, command: str) -> CallToolResult:
        """Run a shell command. Files and background processes last between calls; `cd` and variables do
        not. Stdin is empty. Of long output only the start and the end are shown."""
        with _told_to_the_model():
            return _report(await self._sandbox.run(command))

    async def run_python(self, code: str) -> CallToolResult:
        """Run Python in an interpreter that keeps its variables between calls. Returns what was printed,
        the value of the last expression, and matplotlib's figures as images."""
        with _told_to_the_model():
            return _report(await self._interpreter.run(code))

    async def read_file(self, path: str, offset: int = 0) -> CallToolResult:
        """Read a text file or view a PNG image. A long text comes in parts: `offset` is the number of
        characters to skip."""
        with _told_to_the_model():
            data: bytes = await self._sandbox.read_file(path, text=False)
        if _can_show(data):
            return CallToolResult(content=[_image(data)])
        if b"\0" in data:
            raise ToolError(f"this is a binary file of {len(data)} bytes: look into it with a command")
        return CallToolResult(content=[_text(_page([data.decode("utf-8", "replace")], offset))])

    async def write_file(self, path: str, content: str) -> CallToolResult:
        """Create or replace a text file, and make the folders that it needs."""
        with _told_to_the_model():
            await self._sandbox.write_file(path, content)
        return CallToolResult(content=[_text(f"Wrote {len(content)} characters.")])

    async def show_changes(self, offset: int = 0) -> CallToolResult:
        """Show how the workspace now differs from the user's folder: the paths, a patch, and new commits.
        A long answer comes in parts: `offset` is the number of characters to skip."""
        with _told_to_the_model():
            changes = await self._sandbox.changes()
            return CallToolResult(content=[_text(await asyncio.to_thread(_page, describe(changes), offset))])


@contextlib.contextmanager
def _told_to_the_model() -> Iterator[None]:
    """The SDK keeps the message of any other exception from the client."""
    try:
        yield
    except (JailerError, OSError) as error:
        raise ToolError(_encodable(clip(str(error), _MAX_MESSAGE))) from None


def _report(result: Result) -> CallToolResult:
    labels = ("", "[stderr]\n", "[value]\n")
    texts = clip_together([result.stdout, result.stderr, result.value or ""], MAX_CHARACTERS)
    parts = [label + text.removesuffix("\n") for label, text in zip(labels, texts, strict=True) if text]
    images = [data for data in result.images if _can_show(data)][:_MAX_IMAGES]
    if left_out := len(result.images) - len(images):
        bounds = f"at most {_MAX_IMAGES} PNG images of {_MAX_IMAGE_BYTES >> 20} MiB each are shown"
        parts.append(f"[jailer] Images left out: {left_out}; {bounds}.")
    if not result.ok or result.denials or result.state_lost or result.truncated or not (parts or images):
        parts.append(f"[jailer] {result.explain(fixed_policy=True)}")
    content: list[ContentBlock] = [_text("\n".join(parts))] if parts else []
    return CallToolResult(content=[*content, *map(_image, images)], is_error=not result.ok)


def _page(pieces: Iterable[str], offset: int) -> str:
    """One part of a text that comes in pieces. No piece is drawn beyond the one in which the part ends."""
    if offset < 0:
        raise ToolError("offset must be 0 or more")
    parts, start, end = [], 0, offset + MAX_CHARACTERS
    for piece in pieces:
        if part := piece[max(0, offset - start) : end - start]:
            parts.append(part)
        start += len(piece)
        if start > end:
            return "".join([*parts, f"\n[jailer] More follows: call again with offset={end}."])
    if offset > start:
        raise ToolError(f"offset must be from 0 to {start}")
    return "".join(parts)


def _can_show(data: bytes) -> bool:
    return data.startswith(_PNG) and len(data) <= _MAX_IMAGE_BYTES


def _image(data: bytes) -> ImageContent:
    return ImageContent(data=base64.b64encode(data).decode(), mime_type="image/png")


def _text(text: str) -> TextContent:
    return TextContent(text=_encodable(text))


def _encodable(text: str) -> str:
    """A name or a patch that is not UTF-8 holds lone surrogates, which the SDK cannot send."""
    return text.encode("utf-8", "backslashreplace").decode()
