"""Fetches the URL of an ADD. A jail does it, so the policy's rules for the network hold."""

from __future__ import annotations

import hashlib
import posixpath
import stat
import time
import urllib.parse

from .._base.errors import PolicyError, SetupError
from .._base.names import USER
from .._base.tasks import perform
from .._images.bounds import Budget
from .._jail.spec import JailSpec
from .._policy.policy import Policy
from .._sandbox.request import make_request
from .jails import open_jail
from .sources import File, Source
from .steps import Download
from .trees import Node

_MAX_COMPLAINT = 500
_FETCH = """
import shutil, sys, urllib.request
try:
    with urllib.request.urlopen(URL, timeout=120) as reply:
        shutil.copyfileobj(reply, sys.stdout.buffer)
        if reply.length:
            sys.exit("the reply was cut short")
except Exception as error:
    sys.exit(str(error))
"""


def fetch(download: Download, policy: Policy, path: str, *, may_unpack: bool) -> Source:
    """`path` is a new file for the content."""
    plain = policy.replace(
        user=USER,
        allow_root=False,
        writable_root=False,
        storage="memory",
        disk="1M",
        read_only=(),
        writable=(),
        caller_packages=False,
        max_output=_MAX_COMPLAINT,
        kill_on_max_output=False,
    )
    budget = Budget()
    with open(path, "xb") as out:

        def keep(stream: str, data: bytes) -> None:
            if stream == "stdout":
                budget.add_bytes(len(data))
                out.write(data)

        with open_jail(JailSpec(plain), keep) as session:
            request = make_request("python", f"URL = {download.url!a}{_FETCH}", {})
            result = perform(session.run(request, last=True))
        size = out.tell()
    if not result.ok:
        reasons = [result.stderr.strip(), *(denial.hint for denial in result.denials)]
        raise SetupError(f"the download failed: {'; '.join(filter(None, reasons)) or result.explain()}")
    if download.checksum:
        algorithm = download.checksum.partition(":")[0]
        with open(path, "rb") as file:
            found = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
        if found != download.checksum:
            raise PolicyError(f"the download does not match --checksum: it has {found}")
    name = posixpath.basename(urllib.parse.unquote(urllib.parse.urlsplit(download.url).path))
    node = Node(stat.S_IFREG | 0o600, size=size, mtime=time.time())
    return Source(name, File(node, lambda: open(path, "rb")), may_unpack=may_unpack)
