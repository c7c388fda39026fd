import pytest
from integrations.framework_rig import main_of

pytest.importorskip("pydantic_ai", reason="needs the extra pydantic-ai")

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
    conformance,
)

import jailer
from jailer.integrations.pydantic_ai import JailerBackend

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("offline")]


@pytest.fixture
async def made():
    backends = []
    yield backends
    for backend in backends:
        await backend.sandbox.close()


@pytest.fixture
def make(made):
    def backend(**options):
        made.append(JailerBackend(jailer.AsyncSandbox(**options)))
        return made[-1]

    return backend


class TestTheConformanceSuite(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, make):
        return make()

    @pytest.fixture
    def fresh_backend(self, make):
        return make

    @pytest.fixture
    def attach_backend(self, made):
        return lambda ref: JailerBackend(next(each.sandbox for each in made if each.ref == ref))

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: backend.sandbox.close()


async def test_the_example_of_the_manual(project):
    told = []

    def answer(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("shell", {"command": "cp old.txt notes.txt; touch /usr/x"})])
        told.append(messages[-1].parts[0].content)
        return ModelResponse([TextPart("Done.")])

    assert (await main_of("Pydantic AI")(FunctionModel(answer))).added == ["notes.txt"]
    assert "[jailer] The command exited with code 1. Only the workspace" in told[0]


async def test_the_working_dir_of_a_linked_workspace_is_canonical(make, project):
    (project.parent / "link").symlink_to(project)
    backend = make(workspace=project.parent / "link")
    assert f"{await backend.working_dir()}\n" == (await backend.run("pwd -P", shell=True)).stdout


async def test_a_timeout_stays_within_the_policy_and_is_explained(make):
    with pytest.raises(WorkspaceTimeoutError, match="timeout of 1 s") as caught:
        await make(timeout=1).run("echo so far; sleep 20", shell=True, timeout=100)
    assert caught.value.stdout == "so far\n"


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), "5"])
async def test_a_bad_timeout_is_refused(make, timeout):
    with pytest.raises(ValueError, match="timeout"):
        await make(timeout=5).run(["true"], timeout=timeout)


@pytest.mark.parametrize(("max_output", "limit"), [("2K", 2048), (jailer.DEFAULT, 8 << 20)])
async def test_output_with_a_gap_is_never_returned(make, max_output, limit):
    with pytest.raises(WorkspaceOutputLimitError, match="max_output") as caught:
        await make(max_output=max_output).run(["head", "-c", "9M", "/dev/zero"])
    assert caught.value.limit == pytest.approx(limit, abs=64)


async def test_a_move_keeps_the_mode_and_names_its_failure(make):
    workspace = Workspace(make())
    await workspace.run("echo 'echo ran' > -a; chmod +x ./-a", shell=True)
    await workspace.move("-a", "bin/b")
    assert (await workspace.run(["sh", "-c", "bin/b"])).stdout == "ran\n"
    with pytest.raises(OSError, match="Read-only file system"):
        await workspace.move("bin/b", "/usr/b")
    assert await workspace.exists("bin/b")


async def test_a_closed_sandbox_is_unavailable(make):
    backend = make()
    await backend.sandbox.close()
    for operation in (backend.read_bytes, backend.exists, lambda path: backend.write_bytes(path, b"")):
        with pytest.raises(WorkspaceUnavailableError):
            await operation("/tmp/a")


def test_a_blocking_sandbox_is_refused(box):
    with pytest.raises(TypeError, match="not Sandbox"):
        JailerBackend(box)
