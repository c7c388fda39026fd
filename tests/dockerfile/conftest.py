import shutil
from pathlib import Path

import pytest
from dockerfile.building import Project, base_layer
from images.image_fixtures import image_store, need

__all__ = ["image_store"]


@pytest.fixture
def project(tmp_path, image_store) -> Project:
    """An empty context, and an empty store."""
    return Project(tmp_path / "context")


@pytest.fixture(scope="session")
def base_tar() -> bytes:
    need("busybox")
    return base_layer(Path(shutil.which("busybox")))


@pytest.fixture(scope="session")
def store_with_base(tmp_path_factory, base_tar) -> Path:
    folder = tmp_path_factory.mktemp("base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAILER_IMAGE_STORE", str(folder / "store"))
        Project(folder / "context").build("FROM scratch\nADD base.tar /", {"base.tar": base_tar}, tag="base")
    return folder / "store"


@pytest.fixture
def on_base(project, store_with_base, monkeypatch) -> Project:
    """The store is shared, and has the image "base": busybox, with the users root and app."""
    monkeypatch.setenv("JAILER_IMAGE_STORE", str(store_with_base))
    return project
