"""RUN, and ADD of a URL: the steps that are jails."""

import hashlib
import http.server
import os
import pickle
import threading
from pathlib import Path

import pytest
from dockerfile.building import Built, Heard

import jailer
from jailer import CommandError, Policy, PolicyError, SetupError, Status
from jailer._build.builder import build_recipe
from jailer._build.jails import step_policy
from jailer._build.recipe import load


@pytest.fixture
def server():
    """It serves "content" at every path but /missing, and notes the paths."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.paths.append(self.path)
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Length", "99" if self.path == "/short" else "7")
            self.end_headers()
            self.wfile.write(b"content")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.paths, host = [], f"files.test:{served.server_port}"
        served.url = f"http://{host}"
        served.allowed = {"allow_hosts": [host], "resolve": {"files.test": "127.0.0.1"}}
        thread = threading.Thread(target=served.serve_forever, args=[0.01])
        thread.start()
        yield served
        served.shutdown()
        thread.join()


def test_a_built_image_runs(on_base):
    on_base.build("FROM base\nWORKDIR /app\nENV WHO=world\nRUN echo hello > greeting && rm /bin/yes")
    assert jailer.run("cat greeting; echo $WHO; ls /bin/yes", image="built").stdout == "hello\nworld\n"


def test_the_forms_of_run(on_base):
    built = on_base.build(
        """
        FROM base
        ARG A=arg
        RUN ["sh", "-c", "echo $0 > /exec", "$A"]
        RUN <<EOF
        echo $A > /script
        # no comment of the Dockerfile's
        echo two >> /script
        EOF
        RUN <<EOF
        #!/bin/awk -f
        BEGIN { print "awk" > "/shebang" }
        EOF
        RUN cat <<ONE > /one && cat <<-'TWO' > /two
        $A
        ONE
        \t$A
        \tTWO
        SHELL ["env", "B=shell", "sh", "-c"]
        RUN echo $B > /shell
        """
    )
    texts = [built[f"/{name}"] for name in ("exec", "script", "shebang", "one", "two", "shell")]
    assert texts == ["$A\n", "arg\ntwo\n", "awk\n", "arg\n", "$A\n", "shell\n"]


def test_nothing_of_jailers_ends_up_in_the_image(on_base, server):
    built = on_base.build(
        """
        FROM base
        ARG A=arg
        ENV E=env CALLERS=no
        RUN --mount=type=cache,target=/var/cache/x --mount=type=tmpfs,target=/t echo $A $E $CALLERS $HOME > /tmp/seen
        """,
        env={"CALLERS": "yes"},
        **server.allowed,
    )
    base = Built("base")
    assert built["/tmp/seen"] == "arg env yes /root\n"
    assert built.entries.keys() - base.entries.keys() == {"/tmp/seen"}
    assert all(built.rights(path) == base.rights(path) for path in base.entries)
    assert built.settings == {"Env": [*base.settings["Env"], "E=env", "CALLERS=no"]}


def test_users(on_base):
    built = on_base.build(
        """
        FROM base
        USER app
        WORKDIR /home/app/work
        RUN echo $(id -u):$(id -g) $HOME $(pwd) > who
        USER root
        RUN mv /home/app/work /moved
        RUN pwd > /cwd
        """
    )
    assert (
        built["/moved/who"] == "1000:1001 /home/app /home/app/work\n" and built["/cwd"] == "/home/app/work\n"
    )
    built = on_base.build("FROM base\nUSER app\nWORKDIR /new\nRUN touch file")
    assert (built.rights("/new"), built.rights("/new/file")) == ("1000:1001 755", "1000:1001 644")
    with pytest.raises(PolicyError, match=r"line 3, step 1 of 1 .*no user 'nobody'"):
        on_base.build("FROM base\nUSER nobody\nRUN true")


def test_a_failed_step_says_all_and_leaves_nothing(on_base, store_with_base, storage_folder, nothing_left):
    before = on_base.build("FROM base\nRUN touch /first").digest
    with pytest.raises(CommandError) as caught:
        on_base.build("FROM base\nRUN touch /first\n\nRUN echo o''ut; echo e''rr >&2; sleep 99 & exit 3")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error).startswith("Dockerfile, line 4, step 2 of 2 (RUN echo")
        assert str(error).endswith("out\nerr") and error.result.exit_code == 3
    assert Built("built").digest == before
    assert not list(store_with_base.glob("*/work/*")) and not list(storage_folder.glob("*"))


def test_a_step_ends_with_its_command(on_base):
    assert on_base.build("FROM base\nRUN sleep 99 & echo done > /a", timeout=30)["/a"] == "done\n"


def test_an_interrupt_ends_the_step(on_base, storage_folder, nothing_left):
    class Interrupting(Heard):
        def output(self, data):
            raise KeyboardInterrupt

    recipe = load(on_base.path, text="FROM base\nRUN echo started; sleep 99")
    with pytest.raises(KeyboardInterrupt):
        build_recipe(recipe, tags=["never"], policy=Policy(), progress=Interrupting())
    assert not list(storage_folder.glob("*"))


def test_the_policys_limits_hold_but_there_is_no_default_timeout(on_base):
    with pytest.raises(CommandError) as caught:
        on_base.build("FROM base\nRUN sleep 20", policy=Policy(timeout=0.2))
    assert caught.value.result.status is Status.TIMEOUT
    assert step_policy(Policy()).timeout is None


def test_the_cache_of_steps(on_base, tmp_path):
    first = f"RUN echo {tmp_path.name}"
    text = f"FROM base\n{first}\nARG A=1\nRUN echo $A"
    assert on_base.listen(text).text == f"{tmp_path.name}\n1\n"
    assert on_base.listen(text, timeout=99).ran == []
    assert on_base.listen(text, build_args={"A": "2"}).text == "2\n"
    assert on_base.listen(f"\n# moved\n{text}\nCMD x").ran == []
    assert len(on_base.listen(text, no_cache=True).ran) == 2


def test_a_result_is_not_reused_under_a_policy_that_shares_less(on_base, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/key").write_text("secret")
    text = "FROM base\nRUN cat /shared/key > /copy"
    assert on_base.build(text, read_only=[jailer.Mount(tmp_path / "shared", "/shared")])["/copy"] == "secret"
    with pytest.raises(CommandError):
        on_base.build(text)


def test_a_cache_mount_lasts_and_belongs_to_its_context(on_base, tmp_path):
    mounts = "--mount=type=cache,target=/lib/c,id=c --mount=type=cache,target=/d,id=c,sharing=locked"
    text = f"FROM base\nRUN {mounts} echo x >> /lib/c/count; cat /d/count"
    assert [on_base.listen(text, no_cache=True).text for _ in range(2)] == ["x\n", "x\nx\n"]
    assert "/usr/lib/c" not in Built("built").entries
    assert type(on_base)(tmp_path / "other").listen(text, no_cache=True).text == "x\n"
    assert on_base.listen("FROM base\nUSER app\nRUN --mount=type=cache,target=/c,uid=1000 touch /c/a").ran


def test_bind_mounts_are_copies(on_base):
    text = """
        FROM scratch AS data
        COPY d /data
        FROM base
        WORKDIR /w
        RUN --mount=target=all,rw --mount=from=data,source=/data,target=/data --mount=source=d/f,target=f \\
            cat all/d/f /data/f f; ls all; echo changed > all/d/f
        """
    assert on_base.listen(text, {"d/f": "1", "private": "", ".dockerignore": "private"}).text == "111d\n"
    assert (on_base.path / "d/f").read_text() == "1"
    assert Built("built").entries.keys() - Built("base").entries.keys() == {"/w"}
    assert on_base.listen(text).ran == []
    assert on_base.listen(text, {"new": ""}).text == "111d\nnew\n"


def test_a_bind_mount_stays_in_the_context(on_base, tmp_path):
    (tmp_path / "outside").write_text("secret")
    on_base.write({"link": Path("../outside")})
    for source in ("../outside", "link"):
        with pytest.raises(PolicyError, match="context"):
            on_base.build(f"FROM base\nRUN --mount=source={source},target=/m cat /m")


def test_the_network_is_the_policys(on_base, server):
    fetch = f"wget -q -O /got {server.url}/a"
    for flag, options in (("", {}), ("--network=none", server.allowed)):
        with pytest.raises(CommandError):
            on_base.build(f"FROM base\nRUN {flag} {fetch}", **options)
    assert server.paths == []
    assert on_base.build(f"FROM base\nRUN {fetch}", **server.allowed)["/got"] == "content"


def test_add_downloads_through_a_jail(project, server):
    checksum = hashlib.sha256(b"content").hexdigest()
    text = (
        f"FROM scratch\nADD --checksum=sha256:{checksum} {server.url}/a%20b?c /d/\nADD {server.url}/plain /e"
    )
    built = project.build(text, **server.allowed)
    assert built.texts == {"/d/a b": "content", "/e": "content"} and built.rights("/e") == "0:0 600"
    assert project.build(text, **server.allowed).digest == built.digest
    assert server.paths == ["/a%20b?c", "/plain", "/plain"]


def test_a_download_that_fails(project, server):
    for words, kind, message in [
        (f"--checksum=sha256:{'0' * 64} {server.url}/a", PolicyError, "does not match --checksum"),
        (f"{server.url}/missing", SetupError, "404"),
        (f"{server.url}/short", SetupError, "the download failed"),
        (f"http://other.test:{server.server_port}/other", SetupError, "allow_hosts"),
    ]:
        with pytest.raises(kind, match=f"line 2, .*{message}"):
            project.build(f"FROM scratch\nADD {words} /a", **server.allowed)
    assert "/other" not in server.paths and not list(Path(os.environ["JAILER_IMAGE_STORE"]).glob("*/work/*"))


def test_a_shared_path_does_not_get_round_hide(on_base):
    on_base.write({"conf/key": "secret"})
    policy = Policy(
        workspace=on_base.path, hide=["key"], read_only=[jailer.Mount(on_base.path / "conf", "/c")]
    )
    with pytest.raises(PolicyError, match="cannot keep hide"):
        on_base.build("FROM base\nRUN cat /c/key", policy=policy)
