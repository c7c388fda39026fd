import pytest


@pytest.fixture(autouse=True)
def saved_folder(tmp_path_factory, monkeypatch):
    """Where changes are saved, so that no test pushes out those of the person who runs it."""
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    return state / "jailer/changes"
