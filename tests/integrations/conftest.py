import pytest
from integrations.framework_rig import loopback_only


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def offline():
    with loopback_only():
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, for examples that say workspace="."."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "old.txt").write_text("old\n")
    monkeypatch.chdir(folder)
    return folder
