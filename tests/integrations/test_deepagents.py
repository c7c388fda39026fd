import re
from importlib.metadata import version

import pytest
from integrations.framework_rig import main_of, section

pytest.importorskip("deepagents", reason="needs the extra deepagents")
pytest.importorskip("langchain_tests", reason="holds the suite for sandboxes")

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_tests import integration_tests

import jailer
from jailer.integrations.deepagents import JailerSandbox

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("offline")]

IS_BEFORE_0_7 = version("deepagents").startswith("0.6.")
# The suite asserts the contract of deepagents 0.6. Passing these on 0.7 would break that version's own.
OUTDATED = (
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
    "test_glob_with_directories",
    "test_write_existing_file_fails",
)


class TestTheStandardSuite(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with jailer.Sandbox() as box:
            yield JailerSandbox(box)

    @pytest.fixture(autouse=True)
    def expect_the_outdated_to_fail(self, request):
        if request.node.name in OUTDATED and not IS_BEFORE_0_7:
            reason = "asserts the opposite of what deepagents 0.7 requires"
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


def test_the_manual_lists_the_expected_failures():
    assert tuple(re.findall(r"`(test_\w+)`", section("LangChain deepagents"))) == OUTDATED


@pytest.mark.skipif(IS_BEFORE_0_7, reason="the standard suite covers the older contract")
def test_what_the_outdated_tests_cover_follows_the_contract_of_0_7(box):
    backend = JailerSandbox(box)
    box.run("mkdir folder; touch a1 a2 a33 .hidden")
    found = {"*": "a1 a2 a33", "a?": "a1 a2", "a[1]": "a1", ".*": ".hidden"}
    for pattern, names in found.items():
        matches = backend.glob(pattern, "/workspace").matches
        assert sorted(match["path"] for match in matches) == [f"/workspace/{name}" for name in names.split()]
    assert backend.write("/workspace/a1", "replaced").error is None
    assert box.read_file("a1") == "replaced"


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def model_that_calls(tool, **arguments):
    call = AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": "call-1"}])
    return Scripted(responses=[call, AIMessage("Done.")])


def test_the_example_of_the_manual(project):
    model = model_that_calls("write_file", file_path="/workspace/notes.txt", content="hello\n")
    assert main_of("LangChain deepagents")(model).added == ["notes.txt"]
    assert not (project / "notes.txt").exists()


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_long_result_reaches_the_model_as_a_preview_and_a_path(box, awaited):
    model = model_that_calls("execute", command="seq 200000; touch /usr/x")
    backend = JailerSandbox(box)
    agent = create_deep_agent(model=model, backend=backend)
    task = {"messages": [{"role": "user", "content": "Count."}]}
    told = (await agent.ainvoke(task) if awaited else agent.invoke(task))["messages"][-2].text
    assert len(told) < 10_000
    assert "[jailer] The command exited with code 1. Only the workspace" in told
    for path in (re.search(r"(/tmp)?/large_tool_results/call-1", told)[0], "/large_tool_results/call-1"):
        page = await backend.aread(path, 123455, 1) if awaited else backend.read(path, 123455, 1)
        assert page.file_data["content"].strip() == "123456"


@pytest.mark.parametrize("timeout", [None, 0, 100])
def test_a_timeout_stays_within_the_policy_and_is_explained(timeout):
    with jailer.Sandbox(timeout=0.3) as box:
        response = JailerSandbox(box).execute("sleep 20", timeout=timeout)
    assert response.exit_code == 124
    assert "timeout of 0.3 s" in response.output


def test_truncation_is_reported():
    with jailer.Sandbox(max_output="2K") as box:
        assert JailerSandbox(box).execute("seq 10000").truncated


def test_bad_input_fails_only_its_own_part(box):
    backend = JailerSandbox(box)
    assert backend.id == box.id
    assert "NUL" in backend.execute("a\0b").output
    paths = ["/usr/x", "/tmp/a\0", "/tmp", "/etc/passwd/x", "/tmp/fine"]
    errors = [response.error for response in backend.upload_files([(path, b"1") for path in paths])]
    assert errors == ["permission_denied", "invalid_path", "is_directory", "invalid_path", None]
    box.run("mkfifo /tmp/fifo")
    fifo, fine = backend.download_files(["/tmp/fifo", "/tmp/fine"])
    assert "Not a regular file" in fifo.error
    assert fine.content == b"1"


def test_an_async_sandbox_is_refused():
    with pytest.raises(TypeError, match="not AsyncSandbox"):
        JailerSandbox(jailer.AsyncSandbox())
