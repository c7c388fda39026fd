"""Reading and checking a Dockerfile, which runs nothing."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from images.image_building import Layout, file, tar

import jailer
from jailer import PolicyError
from jailer._build.modes import changed_mode
from jailer._build.plan import architecture
from jailer._build.recipe import load
from jailer._images.store import open_image


@pytest.fixture
def planned(tmp_path):
    def last_stage(text, base=None, **options):
        recipe = load(tmp_path, text=textwrap.dedent(text), **options)
        return recipe.stages(lambda name: base or {})[-1]

    return last_stage


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_spelling_does_not_matter(project, encoding, newline):
    text = (
        "# syntax=docker/dockerfile:1.7\n\n  from scratch as One\n# a comment\n"
        "env A=é \\  \n  # in the middle\n\n\tB=2\nrun <<-END\n\techo\n\tEND\nRUN a \\\n b"
    )
    project.write({"Dockerfile": text.replace("\n", newline).encode(encoding)})
    (stage,) = load(project.path, target="ONE").stages()
    assert stage.settings["Env"][1:] == ["A=é", "B=2"]
    assert [(step.place.line, step.argv[-1]) for step in stage.steps] == [(9, "echo\n"), (12, "a  b")]


def test_the_escape_directive(planned):
    stage = planned("# escape=`\nFROM scratch\nENV A=c:\\dir `\n B=`$A")
    assert stage.settings["Env"][1:] == ["A=c:\\dir", "B=$A"]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$A-${A}", "a.tar.gz-a.tar.gz"),
        ("'$A'\"$A\"\\$A", "$Aa.tar.gz$A"),
        ("${NONE:-x}${EMPTY:-y}${EMPTY-z}$NONE", "xy"),
        ("${A:+x}${EMPTY:+y}${EMPTY+z}", "xz"),
        ("${A%.*},${A%%.*},${A#*.},${A##*.},${A//./_}", "a.tar,a,tar.gz,gz,a_tar_gz"),
        ("$FROM_BASE", "base"),
    ],
)
def test_expansion(planned, word, value):
    stage = planned(f"FROM base\nENV A=a.tar.gz EMPTY=\nENV B={word}", {"Env": ["FROM_BASE=base"]})
    assert stage.variables["B"] == value


def test_env_in_both_forms(planned):
    stage = planned('FROM scratch\nENV a old  form\nENV a=1 b="$a" c=x\\ y\nENV PATH=/opt:$PATH')
    assert stage.settings["Env"][1:] == ["a=1", "b=old  form", "c=x y"]
    assert stage.settings["Env"][0].startswith("PATH=/opt:/usr/local/sbin:")


def test_the_scope_of_arguments(planned):
    stage = planned(
        """
        ARG BASE=nothing OUTER=outer UNDECLARED=1
        FROM --platform=$BUILDPLATFORM ${BASE}:1 AS first
        ARG INHERITED=yes
        FROM first
        ARG OUTER GIVEN=default UNSET TARGETARCH
        ARG BOTH=arg
        ENV BOTH=env
        RUN true
        """,
        {"Env": ["PATH=/bin"]},
        build_args={"BASE": "other", "GIVEN": "given", "UNUSED": "1"},
    )
    assert stage.base.base == "other:1"
    assert dict(stage.steps[0].env) == {
        "PATH": "/bin",
        "INHERITED": "yes",
        "OUTER": "outer",
        "GIVEN": "given",
        "TARGETARCH": architecture(),
        "BOTH": "env",
    }
    assert stage.settings["Env"] == ["PATH=/bin", "BOTH=env"]


def test_only_what_the_target_needs_is_planned(tmp_path):
    text = (
        "FROM one AS a\nFROM unused\nRUN --network=host x\nFROM two\n"
        "FROM a AS b\nCOPY --from=2 x y\nRUN --mount=from=three,target=/m x\nFROM last"
    )
    assert load(tmp_path, text=text, target="b").images == ["one", "two", "three"]
    assert load(tmp_path, text=text).images == ["last"]
    with pytest.raises(PolicyError, match="unknown target 'bb': did you mean 'b'"):
        load(tmp_path, text=text, target="bb")


def test_settings(planned):
    stage = planned(
        """
        FROM base
        ARG PORTS="80 53/UDP"
        LABEL a=1 "b c"="d e"
        EXPOSE $PORTS 8000-8001
        VOLUME ["/a"]
        VOLUME /b /c
        WORKDIR sub/../app
        USER app:staff
        STOPSIGNAL SIGQUIT
        HEALTHCHECK --interval=1m30s --timeout=.5s --retries=2 CMD test -e /ok
        SHELL ["bash", "-ec"]
        ENTRYPOINT serve $PORTS
        ONBUILD RUN make
        """,
        {"Cmd": ["old"], "WorkingDir": "/srv", "Labels": {"old": "1"}, "Env": ["PATH=/bin"]},
    )
    assert stage.settings == {
        "Env": ["PATH=/bin"],
        "Labels": {"old": "1", "a": "1", "b c": "d e"},
        "ExposedPorts": {"80/tcp": {}, "53/udp": {}, "8000/tcp": {}, "8001/tcp": {}},
        "Volumes": {"/a": {}, "/b": {}, "/c": {}},
        "WorkingDir": "/srv/app",
        "User": "app:staff",
        "StopSignal": "SIGQUIT",
        "Healthcheck": {
            "Test": ["CMD-SHELL", "test -e /ok"],
            "Interval": 90 * 10**9,
            "Timeout": 5 * 10**8,
            "Retries": 2,
        },
        "Shell": ["bash", "-ec"],
        "Entrypoint": ["bash", "-ec", "serve $PORTS"],
        "OnBuild": ["RUN make"],
    }


def test_an_entry_point_keeps_the_command_of_its_own_stage(planned):
    assert planned('FROM base\nCMD ["new"]\nENTRYPOINT ["e"]', {"Cmd": ["old"]}).settings["Cmd"] == ["new"]


def test_triggers_run_once_and_are_checked(planned):
    stage = planned("FROM base\nRUN second", {"OnBuild": ["ENV A=1", "RUN first"]})
    assert [step.argv[-1] for step in stage.steps] == ["first", "second"]
    assert "OnBuild" not in stage.settings and stage.variables["A"] == "1"
    with pytest.raises(PolicyError, match="line 2: RUN --network=host is not supported"):
        planned("\nFROM base", {"OnBuild": ["RUN --network=host x"]})


def test_a_value_from_the_base_image_is_checked_once_that_is_known(planned):
    text = "FROM base\nEXPOSE ${PORT:?}"
    assert planned(text, {"Env": ["PORT=80"]}).settings["ExposedPorts"] == {"80/tcp": {}}
    with pytest.raises(PolicyError, match="line 2: EXPOSE takes ports"):
        planned(text, {"Env": ["PORT=http"]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RUNN x", "unknown instruction: RUNN"),
        ("RUN", "RUN needs an argument"),
        ("RUN <<END", "unterminated heredoc"),
        ("RUN --mount=type=secret,id=a x", "--mount=type=secret is not supported"),
        ("RUN --mount=type=ssh x", "--mount=type=ssh is not supported"),
        ("RUN --mount=type=cache,target=/a,from=b x", "with 'from' is not supported"),
        ("RUN --mount=type=cache x", "needs a target"),
        ("RUN --mount=type=cache,target=/a,mode=rw x", "must be octal"),
        ("RUN --network=host x", "--network=host is not supported"),
        ("RUN --security=insecure x", "--security=insecure is not supported"),
        ("RUN --device=gpu x", "RUN --device is not supported"),
        ("RUN a\0b", "NUL"),
        ("ADD https://example.com/a.git#main /a", "git repository is not supported"),
        ("ADD --checksum=md5:1 https://example.com/a /a", "--checksum must be"),
        (f"ADD --checksum=sha256:{'0' * 64} a /a", "which is a URL"),
        ("COPY https://example.com/a /a", "COPY takes no URL"),
        ("COPY a", "needs a source and a destination"),
        ("COPY --chown app a b", "--chown needs a value"),
        ("COPY --chmod=999 a b", "--chmod must be"),
        ("COPY --exclude=[ a b", "Invalid ignore pattern"),
        ("COPY --from=7 a b", "there is no stage 7"),
        ("COPY --from=0 a b", "depends on itself"),
        ("COPY --from=/srv/image a b", "cannot open the path"),
        ("FROM ./image.tar", "cannot open the path"),
        ("FROM Upper", "in lower case"),
        ("FROM $NONE", "names no image"),
        ("FROM a b", "FROM takes an image"),
        ("FROM --platform=linux/s390x a", "--platform=linux/s390x is not supported"),
        ("ENV A", "must have two arguments"),
        ("ENV A=${B", "missing '}'"),
        ("ENV A=${B:?give-B}", "give-B"),
        ("EXPOSE 70000", "EXPOSE takes ports"),
        ("SHELL bash -c", "JSON list"),
        ("STOPSIGNAL SIGNONE", "names no signal"),
        ("HEALTHCHECK --interval=5 CMD x", "must be a time"),
        ("ONBUILD FROM a", "ONBUILD takes one instruction"),
        ("USER --x a", "USER --x is not supported"),
    ],
)
def test_what_is_wrong_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(PolicyError, match=r"^Dockerfile, line 2: ") as caught:
        load(tmp_path, text=f"FROM scratch\n{line}\n")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# only this", "has no FROM"),
        ("RUN x\nFROM a", "line 1: RUN comes before the first FROM"),
        ("# syntax=example.com/frontend\nFROM a", "line 1: the syntax .* is not supported"),
        ("FROM a AS x\nFROM b AS X", "line 2: two stages"),
        ("FROM a\nRUN --network=host x\nRUN --device=y x", "line 2: .*\n.*line 3: "),
        ("FROM a\nENV A=xx\n" + "ENV A=$A$A\n" * 22, "expands to more than"),
        ("FROM a AS s0\n" + "".join(f"FROM s{n} AS s{n + 1}\n" for n in range(500)), "more than 64 stages"),
    ],
    ids=range(7),
)
def test_a_whole_file_that_is_wrong(tmp_path, text, message):
    with pytest.raises(PolicyError, match=message):
        load(tmp_path, text=text)


@pytest.mark.parametrize("name", ["Dockerfile", ".dockerignore", "Dockerfile.dockerignore"])
def test_no_file_of_the_recipe_is_read_through_a_link_out_of_the_context(project, tmp_path, name):
    (tmp_path / "outside").write_text("FROM scratch")
    project.write({"Dockerfile": "FROM scratch"} | {name: tmp_path / "outside"})
    with pytest.raises(PolicyError, match="a link that leads out"):
        load(project.path)


def test_where_the_dockerfile_may_be(project, tmp_path):
    project.write({"docker/real": "FROM inside", "Containerfile": Path("docker/real"), "out": tmp_path})
    (tmp_path / "named").write_text("FROM outside")
    assert load(project.path).images == load(project.path, dockerfile="docker/real").images == ["inside"]
    assert load(project.path, dockerfile=tmp_path / "named").images == ["outside"]
    os.mkfifo(project.path / "pipe")
    for name, message in {"out/named": "leads out", "pipe": "not a regular", "none": "there is no"}.items():
        with pytest.raises(PolicyError, match=message):
            load(project.path, dockerfile=name)


@pytest.mark.parametrize("change", ["0640", "a+x", "u=rwX,go=rX", "go-rwx", "g=u", "u+s,o+t", "u-w+x,o="])
@pytest.mark.parametrize("mode", [0o644, 0o750])
def test_modes_change_as_with_chmod(tmp_path, change, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    subprocess.run(["chmod", change, path], check=True)
    assert changed_mode(change, mode, False) == path.stat().st_mode & 0o7777


def test_importing_jailer_loads_none_of_this():
    code = "import jailer, sys; assert not [m for m in sys.modules if '._build' in m or 'e2b' in m]; jailer.build"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_layout_is_a_base_only_once_the_caller_has_stored_it(project, tmp_path):
    layout = Layout(tmp_path / "layout").write(tar(file("a", "from the layout")))
    with pytest.raises(jailer.PolicyError, match="jailer image pull"):
        project.build(f"FROM {layout}")
    open_image(layout).close()
    assert project.build(f"FROM {layout}\nLABEL a=b")["/a"] == "from the layout"
