import pytest
from integrations.framework_rig import loopback_only


def pytest_configure(config):
    for name in ("benchmark", "vcr"):  # of plugins that are switched off; importing langchain_tests uses them
        config.addinivalue_line("markers", f"{name}: on suites of langchain_tests that are not run")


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
