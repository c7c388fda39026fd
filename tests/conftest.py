import signal
import uuid

import pytest
from host import cgroup_controllers
from leftovers import Leftovers

import jailer


def pytest_configure():
    # Under nohup, every child would ignore SIGHUP too. A handler, unlike that, ends at an exec.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("cgroup"):
        if missing := set(marker.args or ("memory", "pids")) - cgroup_controllers():
            pytest.skip(f"this user has no {' or '.join(sorted(missing))} cgroup on this host")


@pytest.fixture
def nothing_left():
    """Fails a test that leaves a descriptor, a process, a thread, a mount or a cgroup behind."""
    before = Leftovers.now()
    yield
    before.assert_nothing_added()


@pytest.fixture
def planned_anew(monkeypatch):
    """For a test that changes how plans are made: no jail starts from an earlier plan or a prepared tree."""
    monkeypatch.setenv("JAILER_LAUNCHER", "0")


@pytest.fixture(params=["from the start", "from a prepared tree"])
def either_start(request, monkeypatch):
    """Likewise, but the test runs a second time with a lasting launcher."""
    if request.param == "from the start":
        request.getfixturevalue("planned_anew")
        return
    from jailer._jail import launcher

    monkeypatch.delenv("JAILER_LAUNCHER", raising=False)
    monkeypatch.setattr(launcher.Template, "suits", lambda plan: False)
    if launcher._current:
        launcher._current.drop()
    for _ in range(3):
        jailer.run(["true"])


@pytest.fixture
def box():
    with jailer.Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(autouse=True)
def saved_folder(tmp_path_factory):
    """Where changes are saved, so that no test pushes out those of the person who runs it."""
    state = tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4().hex}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(state))
        yield state / "jailer/changes"


@pytest.fixture(autouse=True, scope="session")
def storage_folder(tmp_path_factory):
    """Where jails with storage="disk" keep their files."""
    folder = tmp_path_factory.mktemp("storage")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAILER_STORAGE", str(folder))
        yield folder / "v1"
