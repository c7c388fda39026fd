"""What the tests of the framework adapters share. Importing it switches the frameworks' telemetry off."""

import contextlib
import ipaddress
import os
import re
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
MANUAL = (CHECKOUT / "docs/frameworks.md").read_text()

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    LOGFIRE_SEND_TO_LOGFIRE="false",
    PYDANTIC_AI_NO_BANNER="1",
    INSPECT_TELEMETRY="",
    INSPECT_DISPLAY="none",
)

_watchers = []


def section(heading):
    return MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def example(heading, language="python"):
    """The first block of that language under a heading of the manual."""
    return re.search(rf"```{language}\n(.*?)```", section(heading), re.DOTALL)[1]


def main_of(heading):
    names = {}
    exec(example(heading), names)
    return names["main"]


@contextlib.contextmanager
def loopback_only():
    """Stops this process from looking up or reaching any other host, and fails if it tried."""
    tried = []
    _watchers.append(tried)
    try:
        yield
    finally:
        _watchers.pop()
    assert tried == []


def _watch(event, arguments):
    if not _watchers:
        return
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with contextlib.suppress(ValueError):
        if host in (None, "localhost") or ipaddress.ip_address(host).is_loopback:
            return
    _watchers[-1].append(host)
    raise OSError(f"a test must not reach {host}")


sys.addaudithook(_watch)
