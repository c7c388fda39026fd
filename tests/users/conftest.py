import shutil
from pathlib import Path

import pytest
from images.image_building import Layout, file, folder, symlink, tar
from images.image_fixtures import programs

__all__ = ["programs"]

APPLETS = ("chown", "dd", "mkdir", "mknod", "sleep", "su", "touch")
PASSWD = "root:x:0:0:root:/root:/bin/sh\ndev:x:1000:1000::/home/dev:/bin/sh\n"


@pytest.fixture(scope="session")
def tiny_image(tmp_path_factory, programs):
    """A shell, a few programs, the user dev and the folder /testbed; and the store to open it in."""
    top = tmp_path_factory.mktemp("tiny")
    more = tar(
        file("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in APPLETS),
        file("etc/passwd", PASSWD),
        file("etc/group", "root:x:0:\ndev:x:1000:\n"),
        folder("home/dev", uid=1000, gid=1000),
        file("testbed/a", "a\n"),
    )
    return Layout(top / "layout").write(programs, more), top / "store"


@pytest.fixture
def image(tiny_image, monkeypatch):
    monkeypatch.setenv("JAILER_IMAGE_STORE", str(tiny_image[1]))
    return tiny_image[0]
