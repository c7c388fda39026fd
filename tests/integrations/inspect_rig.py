"""Fixtures for the tests of the Inspect adapter."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import host
import pytest
from images.image_building import Layout, file, folder, symlink, tar
from images.image_fixtures import image_store  # noqa: F401
from integrations.framework_rig import CHECKOUT

from jailer._images.derive import name_image
from jailer._images.store import open_image

EXAMPLE = re.search(r"```python\n(.*?)```", (CHECKOUT / "docs/inspect.md").read_text(), re.DOTALL)[1]
HAS_USERS = os.geteuid() == 0 or host.has_subordinate_ids()
_TOOLS = "sh cat tee mkdir id pwd echo sleep touch test ls head mkfifo wget httpd hostname"


@pytest.fixture
def evaluate(project, tmp_path):
    """Runs evals in a new process, where only the entry point can tell Inspect of jailer."""
    site = tmp_path / "site"
    if not importlib.metadata.entry_points(group="inspect_ai", name="jailer"):  # a checkout, not installed
        points = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["entry-points"]
        info = site / "jailer-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: jailer\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[inspect_ai]\njailer = {points['inspect_ai']['jailer']}\n")
    paths = [str(site), str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]

    def run(*evals):
        env = os.environ | {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("DATA", "CACHE")}
        env["PYTHONPATH"] = os.pathsep.join(paths)
        command = [sys.executable, "-m", "integrations.inspect_eval", json.dumps(evals)]
        return json.loads(subprocess.check_output(command, env=env, timeout=300).splitlines()[-1])

    return run


def bash_calls(*commands):
    return [["bash", {"command": command}] for command in commands]


@pytest.fixture
def store(tmp_path_factory, image_store, monkeypatch):  # noqa: F811
    """As `image_store`, which lets no registry be looked up, but what is unpacked stays for the next test."""
    monkeypatch.setenv("JAILER_IMAGE_STORE", str(tmp_path_factory.getbasetemp() / "inspect-store"))


def store_as(path, name):
    with open_image(path, flat=False) as image:
        name_image(image, name)


@pytest.fixture
def busybox(store, tmp_path):
    """Stores a small image under a name, with the given settings. Its users are root and app."""
    if not shutil.which("busybox"):
        pytest.skip("needs busybox")
    layer = tar(
        file("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in _TOOLS.split()),
        file("bin/bash", '#!/bin/sh\nexec sh -c "$3"\n', mode=0o755),  # for `bash --login -c COMMAND`
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1000:\n"),
        folder("srv", uid=1000, gid=1000),
    )

    def make(name="images.test/busybox", **settings):
        layout = Layout(tmp_path / "layouts" / name)
        store_as(layout.write(layer, settings=settings), name)

    make()
    return make


@contextlib.asynccontextmanager
async def sample(config, **metadata):
    from jailer.integrations.inspect_ai import JailerEnvironment

    environments = await JailerEnvironment.sample_init("task", config, metadata)
    try:
        yield environments
    finally:
        await JailerEnvironment.sample_cleanup("task", config, environments, False)
