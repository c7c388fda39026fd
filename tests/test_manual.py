"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from host import cgroup_controllers
from images.image_fixtures import debian_layout, image_store  # noqa: F401

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# These need a framework or a cluster, and their adapters' tests cover them.
ELSEWHERE = ("frameworks.md", "ray.md")
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    if page.name not in ELSEWHERE
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
]
# The examples name hosts under example.com, which must not be looked up.
PRELUDE = """
import socket, jailer
from jailer import Rule
real_lookup = socket.getaddrinfo
def lookup(host, *rest, **named):
    if host != "127.0.0.1":
        raise socket.gaierror(socket.EAI_NONAME, "not in a test")
    return real_lookup(host, *rest, **named)
socket.getaddrinfo = lookup
token, command = "not-a-real-token", "true"
"""
PROJECT = {
    "Makefile": "all test:\n\t@true\n",
    "ci/jail.toml": "timeout = 30\n",
    "no-ipv6.json": json.dumps({"defaultAction": "SCMP_ACT_ALLOW"}),
    "path/to/project/.devcontainer.json": json.dumps({"containerEnv": {"A": "1"}}),
    "../home/datasets/a": "",
}


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path, request):
    if re.search(r'memory="|"strict"', code) and not {"memory", "pids", "cpu"} <= cgroup_controllers():
        pytest.skip("it sets a limit, and this user has no cgroup on this host")
    for name, text in PROJECT.items():
        path = Path(os.path.normpath(tmp_path / "project" / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")}
    if "image=" in code:
        code = code.replace("example.com/team/python:3.12", str(request.getfixturevalue("debian_layout")))
        if not shutil.which("rustc"):
            code = code.replace('"rust"', '"java"')
        environment |= {
            name: os.path.expanduser(f"~/.{name[:-5].lower()}") for name in ("RUSTUP_HOME", "CARGO_HOME")
        }
    command = [sys.executable, "-c", PRELUDE + code]
    done = subprocess.run(command, cwd=tmp_path / "project", env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(
        r"\]\(([^)#:]+)(?:#[^)]*)?\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
