"""A compose file's services, running."""

# ruff: noqa: F811 (fixtures are imported)

import time

import anyio
import pytest
from integrations.inspect_rig import HAS_USERS, busybox, image_store, sample, store  # noqa: F401

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentLimits, SandboxUserUnsupportedError

import jailer
from jailer.integrations.inspect_ai import JailerEnvironment

# The fixture `offline` would take the broker's sockets in a jail's network namespace for the host's.
pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("busybox")]
BASE = "x-base: &base {image: images.test/busybox}\nservices:"


@pytest.fixture
async def compose(project, monkeypatch):
    monkeypatch.setenv("JAILER_INSPECT_POLICY", "machine")

    def write(services):
        (project / "compose.yaml").write_text(BASE + services)
        return str(project / "compose.yaml")

    yield write
    await JailerEnvironment.task_cleanup("task", None, True)


async def output(environment, script, **options):
    result = await environment.exec(["sh", "-c", script], timeout=30, **options)
    return (result.stdout + result.stderr).strip()


@pytest.mark.parametrize("policy", ["machine", "default"])
async def test_two_samples_at_once_each_reach_only_their_own_services(compose, monkeypatch, policy):
    monkeypatch.setenv("JAILER_INSPECT_POLICY", policy)
    config = compose("""
      web:
        <<: *base
        command: sh -c 'echo $$WORD >/tmp/index.html; exec httpd -f -h /tmp -p $SAMPLE_METADATA_PORT'
        environment: {WORD: "${SAMPLE_METADATA_WORD}"}
        healthcheck: {test: "wget -qO- 127.0.0.1:$SAMPLE_METADATA_PORT"}
      agent: {<<: *base, x-default: true}
      apart: {<<: *base, networks: [other]}
      alone: {<<: *base, network_mode: none}\nnetworks: {other: }""")
    async with sample(config, word="one", port=8001) as one, sample(config, word="two", port=8002) as two:
        assert next(iter(one)) == "agent"
        for own, word, port, others in [(one, "one", 8001, 8002), (two, "two", 8002, 8001)]:
            assert await output(own["agent"], f"wget -qO- http://web:{port}") == word
            assert "refused" in await output(own["agent"], f"wget -qO- http://web:{others}")
            for name in ("apart", "alone"):
                assert "bad address" in await output(own[name], f"wget -qO- http://web:{port}")
    assert all(each.sandbox.closed for each in (*one.values(), *two.values()))


async def test_services_start_in_order_and_a_job_ends_first(compose):
    config = compose("""
      default:
        <<: *base
        command: sh -c 'wget -qO /got http://web/job; touch /done'
        depends_on: {job: {condition: service_completed_successfully}}
        healthcheck: {test: [CMD, test, -e, /done]}
      job: {<<: *base, command: "wget -q http://web/job", depends_on: {web: {condition: service_healthy}}}
      web:
        <<: *base
        command: sh -c 'sleep 0.3; echo served >/job; exec httpd -f'
        healthcheck: {test: "wget -qO- 127.0.0.1/job"}""")
    async with sample(config) as services:
        assert list(services) == ["default", "web"]
        assert await services["default"].read_file("got") == "served\n"


async def test_the_image_gives_what_the_file_leaves_out(compose, busybox, project):
    script = 'sleep 0.2; echo "$0 $(id -un) $(pwd) $A $B" >/tmp/said'
    settings = {"User": "app", "WorkingDir": "/srv", "Env": ["A=image", "B=image", "PATH=/bin"]}
    check = {"Test": ["CMD", "test", "-s", "/tmp/said"], "Interval": 10**10}
    busybox("images.test/app", Entrypoint=["sh", "-c", script], Cmd=["own"], Healthcheck=check, **settings)
    (project / "data").write_text("shared")
    config = compose("""
      default: {image: images.test/app, x-local: true}
      changed:
        image: images.test/app
        command: [given]
        user: root
        working_dir: /new/folder
        environment: [B=file]
        volumes: ["./data:/etc/data:ro", /volume]
      replaced: {image: images.test/app, entrypoint: [sh, -c, 'echo $$0 >/tmp/said']}""")
    async with sample(config) as services:
        assert {name: await each.read_file("/tmp/said") for name, each in services.items()} == {
            "default": "own app /srv image image\n",
            "changed": "given root /new/folder image file\n",
            "replaced": "sh\n",
        }
        await (changed := services["changed"]).write_file("sub/a", "written ")
        assert await output(changed, "cat /new/folder/sub/a /etc/data; ls /volume") == "written shared"
        assert await output(changed, "pwd", cwd="sub") == "/new/folder/sub"
        assert "Read-only" in await output(changed, "touch /etc/data")


async def test_without_root_in_the_policy_an_images_user_is_not_taken(compose, busybox, monkeypatch, caplog):
    monkeypatch.delenv("JAILER_INSPECT_POLICY")
    busybox("images.test/root", User="root")
    async with sample(compose("\n  default: {image: images.test/root}")) as services:
        assert await output(services["default"], "id -u") == "10001"
        assert not services["default"].sandbox.policy.allow_root
    assert 'runs as sandbox, and in Docker as root: use the policy "machine"' in caplog.text


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            "command: sh -c 'echo why; exit 3', healthcheck: {test: 'false'}",
            "(?s)command failed.*code 3.*why",
        ),
        ("healthcheck: {test: 'echo ill; exit 1', interval: 50ms}", "(?s)did not become healthy.*ill"),
        ("command: missing", "(?s)command failed.*missing"),
        ("user: nobody", "no user 'nobody'"),
        ("image: images.test/absent, x-local: true", "not in jailer's store"),
    ],
)
async def test_a_service_that_cannot_start_is_named_and_leaves_nothing(
    compose, settings, reason, monkeypatch
):
    opened, enter = [], jailer.AsyncSandbox.__aenter__
    monkeypatch.setattr(jailer.AsyncSandbox, "__aenter__", lambda box: opened.append(box) or enter(box))
    config = compose(f"\n  default: *base\n  db: {{<<: *base, {settings}}}")
    with pytest.raises(jailer.JailerError, match=reason) as caught:
        await JailerEnvironment.sample_init("task", config, {})
    assert "service 'db'" in str(caught.value)
    assert all(box.closed for box in opened)


async def test_a_command_that_fails_during_the_sample_gets_a_warning(compose, caplog):
    script = "until test -e /go; do sleep 0.01; done; echo why; exit 3"
    async with sample(compose(f"\n  default: {{<<: *base, command: [sh, -c, '{script}']}}")) as services:
        await services["default"].write_file("/go", "")
        with anyio.fail_after(30):
            while not services["default"].failure():
                await anyio.sleep(0.01)
        assert await output(services["default"], "echo still up") == "still up"
    assert "failed during the sample. The command exited with code 3" in caplog.text


async def test_files_move_as_the_user_who_is_named(compose, monkeypatch):
    async with sample(compose("\n  default: *base")) as services:
        jail = services["default"]
        for user in ("missing", "a b", *(() if HAS_USERS else ["app"])):
            with pytest.raises(SandboxUserUnsupportedError):
                await jail.read_file("/etc/passwd", user=user)
        if not HAS_USERS:
            return
        data = bytes(range(256)) * 50_000  # more than max_output
        await jail.write_file("srv/-new/a b", data, user="app")
        assert await jail.read_file("/srv/-new/a b", text=False, user="app") == data
        await jail.exec(["mkfifo", "/pipe"])
        for path, kind in [("/missing", FileNotFoundError), ("/srv", IsADirectoryError), ("/pipe", OSError)]:
            with pytest.raises(kind, match=path):
                await jail.read_file(path, user="app")
        with pytest.raises(PermissionError):
            await jail.write_file("/etc/new/a", data, user="app")
        monkeypatch.setattr(SandboxEnvironmentLimits, "MAX_READ_FILE_SIZE", 1000)
        with pytest.raises(OutputLimitExceededError):
            await jail.read_file("/srv/-new/a b", user="app")


async def test_a_policys_image_is_kept_and_the_unused_file_is_named(compose, project, monkeypatch, caplog):
    monkeypatch.delenv("JAILER_INSPECT_POLICY")
    config = compose("\n  default: {build: ., privileged: true}")
    (project / "jailer.toml").write_text('image = "images.test/busybox"')
    for _ in range(2):
        async with sample(str(project / "jailer.toml")) as services:
            assert services["default"].sandbox.policy.image == "images.test/busybox"
    assert caplog.text.count(f"{config}: it is not used") == 1


async def test_samples_share_one_build_which_leaves_the_loop_free(compose, project, monkeypatch):
    builds, build, ticks = [], jailer.build, []

    def counted(*arguments, **options):
        builds.append(len(ticks))
        deadline = time.monotonic() + 10
        while len(ticks) < builds[-1] + 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return build(*arguments, **options)

    async def run(number):
        async with sample(config, number=number) as services:
            assert await output(services["other"], "cat /built") == "given"
            assert await output(services["default"], "echo $N") == str(number)
        done.append(number)

    monkeypatch.setattr(jailer, "build", counted)
    (project / "Dockerfile").write_text("FROM images.test/busybox\nARG A\nRUN echo $A >/built\n")
    config = compose("""
      default: {build: {args: {A: given}}, image: images.test/busybox, environment: [N=$SAMPLE_METADATA_NUMBER]}
      other: {image: images.test/busybox}""")
    done = []
    with anyio.fail_after(120):
        async with anyio.create_task_group() as group:
            for number in range(3):
                group.start_soon(run, number)
            while len(done) < 3:
                ticks.append(await anyio.sleep(0.01))
    assert len(builds) == 1
    assert not jailer.run(["cat", "/built"], image="images.test/busybox").ok  # the store's name is untouched
