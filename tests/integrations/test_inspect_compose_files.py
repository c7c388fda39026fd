"""Reading a compose file. No jail starts here."""

import re

import pytest

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

import jailer
from jailer import Mount, Policy, PolicyError, Secret
from jailer.integrations._compose.project import read_project
from jailer.integrations._compose.variables import interpolate

MACHINE = Policy.load("machine")
ONLINE = MACHINE.replace(allow_hosts=["a.test"], secrets={"KEY": Secret("value", hosts=["a.test"])})


@pytest.fixture
def task(tmp_path):
    """The task's folder, which has a link to a file outside it."""
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("services: {other: {image: a}}")
    (folder := tmp_path / "task").mkdir()
    (folder / "Dockerfile").write_text("FROM a\n")
    (folder / "link").symlink_to("../outside/file")
    return folder


@pytest.fixture
def read(task):
    def read(text, policy=MACHINE, **variables):
        (task / "compose.yaml").write_text(text)
        return read_project(str(task / "compose.yaml"), [str(task)], policy, variables.get)

    return read


def one(settings, rest=""):
    return f"services:\n  default:\n    <<: {{image: a}}\n    {settings}\n{rest}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("$A ${A}x $$A $ 5$ $1", "a ax $A $ 5$ $1"),
        ("${EMPTY:-d} ${EMPTY-d} ${UNSET-d} ${A:-d}", "d  d a"),
        ("${EMPTY:+d} ${EMPTY+d} ${UNSET+d} ${A:+d}", " d  d"),
        ("${UNSET:-${EMPTY:-$A}}} ${EMPTY?} ${A:?}", "a}  a"),
        ('${UNSET:-{"k": 1}} $DOLLAR', '{"k": 1} $A'),
    ],
)
def test_interpolation(template, expected):
    assert interpolate(template, {"A": "a", "EMPTY": "", "DOLLAR": "$A"}.get, pytest.fail) == expected


def test_variables_come_from_the_sample_the_policy_and_files_and_never_from_the_caller(
    read, task, monkeypatch
):
    monkeypatch.setenv("TOKEN", "the caller's")
    (task / ".env").write_text("# note\nTAG=1\nexport FULL=\"v${TAG}\" # note\nRAW='$TAG'\nOWN=file\n")
    (task / "more.env").write_text("X=1\nY=2\nTOKEN\nZ=${TOKEN}\n")
    project = read(
        """
        services:
          default:
            build: {args: [TOKEN, "B=$TOKEN"]}
            env_file: [more.env, {path: missing.env, required: false}]
            environment: [TOKEN, "T=$TOKEN", "Y=$FULL $RAW $OWN $SAMPLE_METADATA_N", OWN=compose]
        """,
        MACHINE.replace(env={"OWN": "policy"}),
        SAMPLE_METADATA_N="7",
    )
    service = project.services["default"]
    assert service.policy.env == {"X": "1", "Y": "v1 $TAG policy 7", "Z": "", "T": "", "OWN": "policy"}
    assert service.build.arguments == (("B", ""),)
    assert "TOKEN has no value" in project.notes[0]


def test_values_as_people_write_them(read):
    service = read(
        """
        version: "3.8"
        x-common: &common {image: a, mem_limit: 0.5gb, user: nobody}
        services:
          main:
            <<: *common
            x-default: true
            user: 1000:50
            restart: no
            entrypoint: []
            command: sh -c 'echo "a  b"'
            environment: {PORTS: 22:22, MODE: 0755, ON: yes, DAY: 2024-01-01}
            ulimits: {nofile: {soft: 100, hard: 200}}
            deploy: {resources: {limits: {cpus: "0.5", pids: 9}}}
            healthcheck: {test: exit 0, interval: 1m30s, timeout: 500ms, retries: 5}
          debug: {image: b, profiles: [debug], privileged: true}
        """
    ).services["main"]
    assert (service.user, service.entrypoint, service.command) == ("1000:50", (), ("sh", "-c", 'echo "a  b"'))
    policy = service.policy
    assert policy.env == {"PORTS": "22:22", "MODE": "0755", "ON": "yes", "DAY": "2024-01-01"}
    assert (policy.memory, policy.open_files, policy.cpus, policy.pids) == (512 << 20, 100, 0.5, 9)
    assert service.health == {
        "test": ("/bin/sh", "-c", "exit 0"),
        "interval": 90,
        "timeout": 0.5,
        "retries": 5,
    }


def test_included_and_extended_files_keep_their_own_folders(read, task):
    (task / "shared").mkdir()
    (task / "shared/data").write_text("")
    (task / "shared/db.yaml").write_text(
        "services: {db: {image: a, volumes: ['./data:/data:ro'], environment: [A=1, B=1]}}"
    )
    project = read(
        """
        include: [shared/db.yaml]
        services:
          default: {extends: middle, environment: {B: 2}, depends_on: [db]}
          middle: {extends: {file: shared/db.yaml, service: db}}
        """
    )
    assert list(project.services).index("db") < list(project.services).index("default")
    policy = project.services["default"].policy
    assert (policy.env, policy.read_only) == ({"A": "1", "B": "2"}, (Mount(task / "shared/data", "/data"),))


@pytest.mark.parametrize(
    "settings",
    ["user: root", "user: 1000", "build: .", "volumes: [/data]", "tmpfs: /run", "cap_add: [CHOWN]"],
)
def test_what_needs_root_names_the_policy_that_has_it(read, settings):
    with pytest.raises(PolicyError, match=f"service 'default': {settings.split(':')[0]}: .*\"machine\""):
        read(one(settings), Policy())
    read(one(settings))


@pytest.mark.parametrize(
    "settings",
    [
        "volumes: ['../outside:/a:ro']",
        "volumes: ['./link:/a:ro']",
        "volumes: [{type: bind, source: ../outside, target: /a, read_only: true}]",
        "env_file: link",
        "build: ../outside",
        "build: {dockerfile: link}",
        "extends: {file: link, service: other}",
        "init: true\ninclude: [link]",
    ],
)
def test_no_path_leaves_the_tasks_folder(read, settings):
    with pytest.raises(PolicyError, match="outside the task's folder"):
        read(one(settings))


def test_a_dotenv_that_leads_outside_is_refused_only_if_it_is_needed(read, task):
    (task / ".env").symlink_to("link")
    read(one("init: true"))
    with pytest.raises(PolicyError, match="outside the task's folder"):
        read(one("command: $A"))


def test_what_the_policy_hides_cannot_be_mounted(read, task):
    with pytest.raises(PolicyError, match="could show what the policy hides"):
        read(one("volumes: ['.:/a:ro']"), Policy(workspace=task, hide=["answers"]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("volumes: ['.:/a']", "volumes: .* would be writable"),
        ("image: ../outside", "image: it names a host path"),
        ("image: saved.tar", "image: it names a host path"),
        ("privileged: true", "privileged: it is refused"),
        ("cap_add: [SYS_ADMIN]", "'SYS_ADMIN' is refused"),
        ("security_opt: [seccomp=unconfined]", "'seccomp=unconfined' is refused"),
        ("network_mode: host", "'host' is refused"),
        ("pid: host", "pid: it is refused"),
        ("devices: [/dev/kvm]", "devices: it is refused"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "devices are refused"),
        ("deploy: {replicas: 2}", "only 1 replica"),
        ("build: {network: host}", "build: network must be"),
        ("build: {ssh: [default]}", "build: .* key 'ssh'"),
        ("build: https://example.com/a.git", "not a URL"),
        ("platform: linux/s390x", "cannot run on this host"),
        ("comand: x", "did you mean 'command'"),
        ("command: sh -c 'x", "command: cannot be split"),
        ("command: ${A:?set it}", "A has no value .*'set it'"),
        ("command: ${A", "malformed variable"),
        ("healthcheck: {interval: 5}", "healthcheck: interval: must be a duration"),
        ("depends_on: [db]", "depends on 'db', which is missing"),
        ("depends_on: [default]", "cycle"),
        ("extends: default", "extends itself"),
        ("networks: [n]", "'n' is not among"),
        ("networks: [n]\nnetworks: {n: {external: true}}", "network 'n': .* key 'external'"),
        ("volumes: ['v:/a']\nvolumes: {v: {driver_opts: {o: bind}}}", "volume 'v': .* key 'driver_opts'"),
        ("volumes: ['v:/a']\n  b: {image: a, volumes: ['v:/a']}\nvolumes: {v: }", "jails share no files"),
        ("user: a\n    user: b", "line 5 is repeated"),
        ("command: [", "not valid YAML"),
        ("command: &a [*a]", "refers to itself"),
        ("init: true\ninclude: [compose.yaml]", "include or extend each other"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, settings, reason):
    with pytest.raises(PolicyError, match=reason):
        read(one(settings))


def test_aliases_and_services_are_bounded(read):
    aliases = "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(18))
    with pytest.raises(PolicyError, match="too large"):
        read(f"x-a:\n  a0: &a0 x\n{aliases}" + one("labels: *a18"))
    with pytest.raises(PolicyError, match="1 to 32 services"):
        read(one("init: true", "".join(f"  s{n}: {{image: a}}\n" for n in range(32))))


def test_a_value_of_any_wrong_type_gets_a_clear_error(read):
    keys = """image build user working_dir entrypoint command environment env_file healthcheck depends_on networks
        volumes tmpfs ulimits deploy mem_limit cpus extra_hosts links cap_add platform extends hostname"""
    for key in keys.split():
        for value in ("[[]]", "{a: {b: [c]}}", "[{type: bind}]", "{test: [[]]}", "''", "[]", "[~]", "-1"):
            try:
                read(one(f"{key}: {value}"))
            except PolicyError as error:
                assert re.search(f"{key}|depends on|needs an image", str(error))


def test_a_limit_can_fall_and_cannot_rise(read):
    higher = "mem_limit: 16g\n    cpus: 4\n    pids_limit: -1\n    shm_size: 1g\n    ulimits: {stack: -1}"
    policy = MACHINE.replace(cpus=1)
    project = read(one(higher), policy)
    assert project.services["default"].policy == policy
    named = re.findall(r"set (\w+) in the policy", " ".join(project.notes))
    assert named == ["cpus", "memory", "pids", "tmp_size", "stack"]
    lower = read(one("mem_limit: 1g\n    cpus: 0.5"), policy).services["default"].policy
    assert (lower.memory, lower.cpus, lower.allow_weaker) == (1 << 30, 0.5, ("memory",))
    assert read(one(higher), MACHINE.replace(memory="32G")).services["default"].policy.memory == 16 << 30
    assert read(one("read_only: true")).services["default"].policy.writable_root is False
    assert read(one("read_only: false"), jailer.Policy()).services["default"].policy == Policy()


@pytest.mark.parametrize(
    "settings",
    ["ports: [80]", "restart: always", "cap_drop: [ALL]", "dns: [x]", "extra_hosts: ['a:host-gateway']"],
)
def test_a_key_that_is_not_honoured_gets_a_note(read, settings):
    (note,) = read(one(settings), ONLINE).notes
    assert note.startswith(f"service 'default': {settings.split(':')[0]}: ")


def test_networks_decide_who_reaches_whom_and_who_keeps_the_policys_hosts(read):
    project = read(
        """
        services:
          default: {image: a, networks: [front], links: ["web:www", db], extra_hosts: ["me.test:127.0.0.1"]}
          web: {image: a, networks: {front: , back: {aliases: [app]}}}
          db: {image: a, networks: [back]}
          alone: {image: a, network_mode: none}
        networks: {front: , back: {internal: true}}
        """,
        ONLINE,
    )
    assert project.hosts == {
        "default": {"default": "default", "web": "web", "www": "web", "me.test": None},
        "web": {"default": "default", "web": "web", "app": "web", "db": "db"},
        "db": {"web": "web", "app": "web", "db": "db"},
    }
    online = {
        name for name, each in project.services.items() if each.policy.allow_hosts or each.policy.secrets
    }
    assert online == {"default", "web"}
