"""An MCP server whose tools work in one sandbox. No tool has an argument that touches the policy."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import signal
from collections.abc import Iterator

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations

from .. import AsyncInterpreter, AsyncSandbox, JailerError, Policy, Result, __version__
from ._results import MAX_CHARACTERS, clip, clip_together

__all__ = ["create_server", "serve"]

_MAX_IMAGES, _MAX_IMAGE_BYTES = 8, 3 << 20
_MAX_MESSAGE = 2000
_PNG = b"\x89PNG\r\n\x1a\n"


async def create_server(sandbox: AsyncSandbox) -> MCPServer:
    """A server for any transport. All its clients share `sandbox`, which the caller closes."""
    tools = _Tools(sandbox, await sandbox.python())
    server = MCPServer("jailer", version=__version__, instructions=_instructions(sandbox), log_level=None)
    reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    acts = ToolAnnotations(read_only_hint=False, open_world_hint=bool(sandbox.policy.allow_hosts))
    server.add_tool(tools.run_command, annotations=acts)
    server.add_tool(tools.run_python, annotations=acts)
    server.add_tool(tools.read_file, annotations=reads)
    server.add_tool(tools.write_file, annotations=ToolAnnotations(open_world_hint=False))
    server.add_tool(tools.show_changes, annotations=reads)
    return server


def serve(policy: Policy) -> None:
    """Serve a new sandbox on stdin and stdout, until stdin ends or SIGTERM or SIGINT arrives."""
    asyncio.run(_serve(policy))


async def _serve(policy: Policy) -> None:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)
    async with AsyncSandbox(policy=policy) as sandbox:
        serving = asyncio.create_task((await create_server(sandbox)).run_stdio_async())
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        # The SDK reads stdin in a thread that nothing can cancel, so returning would hang.
        signal.signal(signalled.result(), signal.SIG_DFL)
        signal.raise_signal(signalled.result())
    await serving


def _instructions(sandbox: AsyncSandbox) -> str:
    hosts = ", ".join(rule.host for rule in sandbox.policy.allow_hosts)
    workspace = {
        None: "It starts empty, and is discarded when the server ends.",
        "rw": "It is the user's own folder: what you write there is real at once.",
        "ro": "It is the user's own folder, and read-only.",
    }.get(sandbox.workspace_mode, "It shows the user's folder, which your writes leave as it is.")
    return (
        f"These tools work in one Linux jail, without root. The working directory is {sandbox.cwd}. "
        f"{workspace} {f'The network reaches only {hosts}.' if hosts else 'There is no network.'} "
        "Only the user can change the jail's limits."
    )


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
        return CallToolResult(content=[_text(_page(data.decode("utf-8", "replace"), offset))])

    async def write_file(self, path: str, content: str) -> CallToolResult:
        """Create or replace a text file, and make the folders that it needs."""
        with _told_to_the_model():
            await self._sandbox.write_file(path, content)
        return CallToolResult(content=[_text(f"Wrote {len(content)} characters.")])

    async def show_changes(self, offset: int = 0) -> CallToolResult:
        """Show how the workspace now differs from the user's folder, as a patch. A long patch comes in
        parts: `offset` is the number of characters to skip."""
        with _told_to_the_model():
            changes = await self._sandbox.changes()
            patch = await asyncio.to_thread(changes.diff)
        lists = {
            "Added": changes.added,
            "Modified": changes.modified,
            "Deleted": changes.deleted,
            "Held back, and not in the patch": changes.held_back,
        }
        lines = [f"{how}: {clip(', '.join(paths), _MAX_MESSAGE)}" for how, paths in lists.items() if paths]
        text = "\n".join([*lines, "", patch]) if changes else "No changes."
        return CallToolResult(content=[_text(_page(text, offset))])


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
        parts.append(f"[jailer] {result.explain()}")
    content: list[ContentBlock] = [_text("\n".join(parts))] if parts else []
    return CallToolResult(content=[*content, *map(_image, images)], is_error=not result.ok)


def _page(text: str, offset: int) -> str:
    if not 0 <= offset <= len(text):
        raise ToolError(f"offset must be from 0 to {len(text)}")
    end = offset + MAX_CHARACTERS
    more = f"\n[jailer] {len(text) - end} more characters follow: call again with offset={end}."
    return text[offset:end] + (more if end < len(text) else "")


def _can_show(data: bytes) -> bool:
    return data.startswith(_PNG) and len(data) <= _MAX_IMAGE_BYTES


def _image(data: bytes) -> ImageContent:
    return ImageContent(data=base64.b64encode(data).decode(), mime_type="image/png")


def _text(text: str) -> TextContent:
    return TextContent(text=_encodable(text))


def _encodable(text: str) -> str:
    """A name or a patch that is not UTF-8 holds lone surrogates, which the SDK cannot send."""
    return text.encode("utf-8", "backslashreplace").decode()
