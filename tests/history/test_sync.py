"""box.apply() and box.sync() move files and history both ways while the sandbox stays up."""

import asyncio
import http.client
from contextlib import closing

import pytest
from history.history_rig import (
    COMMIT,
    STATE,
    copy_only,
    every_format,
    inside,
    listed,
    outside_git,
    overlay_only,
    sh,
)

import jailer

SERVER = "python3 -m http.server 8000 --bind 127.0.0.1"
pytestmark = pytest.mark.filterwarnings("error:.*holds back")


def fetch(address, path):
    with closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
        connection.request("GET", f"/{path}")
        return connection.getresponse().read().decode()


@copy_only
@every_format
def test_files_and_history_go_both_ways_while_a_server_runs(project, format_):
    with project.init(format_).sandbox() as box, box.spawn(SERVER) as server:
        box.wait_for_port(8000)
        address = box.forward(8000)
        for number in range(2):
            inside(box, f"echo jail {number} >a; git commit -qam jail; git tag jail-{number}")
            box.apply()
            assert not box.changes()
            assert project.read("a") == f"jail {number}\n"
            assert project.state() == inside(box, STATE)

            project.sh(f"echo host {number} >a; git commit -qam host; git switch -qc host-{number}")
            project.sh(f"echo {number} >b; git stash -q; echo staged {number} >src/c; git add src")
            box.sync()
            assert not box.changes()
            assert fetch(address, "a") == f"host {number}\n"
            assert inside(box, STATE) == project.state()
        assert server.poll() is None
        inside(box, "git fsck --strict")
    assert project.subjects() == ["host", "jail", "host", "jail", "first"]
    project.assert_sound()


@copy_only
def test_the_async_twins(repo):
    async def main():
        async with jailer.AsyncSandbox(**repo.options()) as box:
            await box.spawn(SERVER)
            await box.wait_for_port(8000)
            address = await box.forward(8000)
            for number in range(2):
                await box.run(f"echo jail {number} >a; git commit -qam jail; touch left", check=True)
                await box.apply(["a", ".git"])
                assert listed(await box.changes()) == ["left"]
                repo.sh(f"echo host {number} >a; git commit -qam host")
                await box.sync()
                assert await asyncio.to_thread(fetch, address, "a") == f"host {number}\n"
            repo.sh("echo host >left")
            with pytest.raises(jailer.ConflictError):
                await box.sync()

    asyncio.run(main())
    assert repo.subjects() == ["host", "jail", "host", "jail", "first"]


@copy_only
def test_sync_carries_every_kind_of_edit_and_keeps_the_jail_s_own(repo):
    with repo.sandbox() as box:
        inside(box, "echo jail >mine")
        repo.sh("chmod +x a; rm -r b src; mkdir -p b/deep empty; echo x >b/deep/x; ln -s a src")
        with repo.untouched():
            box.sync()
        assert inside(box, "test -x a -a -d empty; cat b/deep/x mine; readlink src") == "x\njail\na\n"
        assert listed(box.changes()) == ["mine"]


@copy_only
def test_sync_keeps_the_jail_s_commits_beside_the_host_s(repo):
    with repo.sandbox() as box:
        inside(box, COMMIT)
        repo.sh("git branch other $(git commit-tree -p HEAD -m other HEAD:); git gc -q --prune=now")
        box.sync()
        assert inside(box, "git log -1 --format=%s; git log -1 --format=%s other") == "second\nother\n"
        assert set(box.changes().refs) == {"refs/heads/main"}
        box.apply()
        assert repo.state() == inside(box, STATE)


@copy_only
@pytest.mark.parametrize("call", ["apply", "sync"])
@pytest.mark.parametrize(
    ("jail", "host", "path"),
    [
        ("echo jail >a", "echo host >a", "a"),
        ("rm a", "echo host >a", "a"),
        ("echo jail >a", "rm a", "a"),
        ("echo jail >n", "echo host >n", "n"),
        (
            "git commit -q --allow-empty -m jail",
            "git commit -q --allow-empty -m host",
            ".git/refs/heads/main",
        ),
    ],
)
def test_a_path_that_both_sides_changed_is_a_conflict_and_nothing_moves(repo, call, jail, host, path):
    look = f"{STATE}; grep -rs . a b n || :"
    with repo.sandbox() as box:
        before = inside(box, f"{jail}; touch mine; {look}")
        repo.sh(f"{host}; echo host >b")
        assert repo.conflicts(getattr(box, call)) == [path]
        assert inside(box, look) == before


@copy_only
def test_a_conflict_ends_when_both_sides_agree(repo):
    with repo.sandbox() as box:
        inside(box, "echo jail >a")
        repo.sh("echo host >a")
        assert repo.conflicts(box.sync) == ["a"]
        inside(box, "echo host >a")
        box.sync()
        assert not box.changes()
        inside(box, "echo later >a")
        box.apply()
    assert repo.read("a") == "later\n"


@copy_only
def test_an_edit_that_is_undone_after_apply_is_a_change(repo):
    with repo.sandbox() as box:
        inside(box, f"{COMMIT}; touch n; git tag v1")
        box.apply()
        inside(box, "git reset -q --hard HEAD~; rm n; git tag -d v1")
        assert outside_git(listed(box.changes())) == ["a", "n"]
        box.apply()
        assert repo.state() == inside(box, STATE)
    assert repo.subjects() == ["first"]


@copy_only
def test_sync_matches_hide_afresh(repo):
    with repo.sandbox(hide=["*.pem"]) as box:
        repo.sh("mkdir keys; echo SECRET | tee new.pem >keys/deep.pem; echo open >keys/open")
        box.sync()
        assert inside(box, "find . -name '*.pem'; cat keys/open") == "open\n"
        assert not box.changes()
        box.apply()
    assert repo.read("keys/deep.pem") == "SECRET\n"


@copy_only
def test_a_hidden_file_that_the_host_begins_to_track_stays_in_the_jail_s_commits(repo):
    with repo.sandbox(hide=[".env"]) as box:
        repo.sh("echo secret >.env; git add .env; git commit -qm env")
        box.sync()
        inside(box, f"test ! -e .env; {COMMIT}")
        box.apply()
    assert repo.sh("git show --format= --name-status; git status --porcelain") == "M\ta\n"


@copy_only
@pytest.mark.parametrize("option", [{"ignore_changes": ["build/"]}, {"gitignore": True}])
def test_ignored_paths_are_left_alone_on_both_sides(repo, option):
    repo.sh("echo build/ >.gitignore; mkdir build; echo start >build/out")
    with repo.sandbox(**option) as box:
        inside(box, "echo jail >build/out")
        repo.sh("echo host >build/out; touch build/more")
        box.sync()
        box.apply()
        assert inside(box, "cat build/out; ls build") == "jail\nout\n"
    assert repo.read("build/out") == "host\n"


@copy_only
def test_sync_follows_no_link_of_the_jail_s(repo):
    with repo.sandbox() as box:
        inside(box, "mkdir /tmp/elsewhere; rm -r src; ln -s /tmp/elsewhere src")
        repo.sh("echo host >src/new")
        assert repo.conflicts(box.sync)
        assert inside(box, "ls /tmp/elsewhere") == ""


@copy_only
def test_what_is_held_back_stays_a_change_and_blocks_nothing(repo):
    with repo.sandbox() as box:
        for number in range(2):
            inside(box, f"echo x >.git/hooks/pre-push; git commit -q --allow-empty -m {number}")
            with pytest.warns(UserWarning, match="pre-push"):
                box.apply()
            box.sync()
            assert listed(box.changes()) == box.changes().held_back == [".git/hooks/pre-push"]
    assert repo.subjects() == ["1", "0", "first"]


@copy_only
def test_a_repository_made_in_the_jail_goes_on_both_ways(project):
    with project.sandbox() as box:
        inside(box, "git init -q -b main; git commit -q --allow-empty -m jail")
        box.apply()
        project.sh("git commit -q --allow-empty -m host")
        box.sync()
        inside(box, "git commit -q --allow-empty -m jail")
        box.apply()
    assert project.subjects() == ["jail", "host", "jail"]


@copy_only
def test_a_linked_worktree_goes_both_ways(repo):
    repo.sh("git worktree add -q ../topic; git remote add origin https://TOKEN@git.example.test/x")
    topic = repo.outside / "topic"
    with repo.sandbox(workspace=topic) as box:
        for number in range(2):
            inside(box, f"echo jail {number} >a; git commit -qam jail")
            box.apply()
            sh(
                topic,
                f"echo host {number} >a; git commit -qam host; git config http.extraHeader TOKEN{number}",
            )
            box.sync()
            assert inside(box, STATE) == sh(topic, STATE)
            assert "TOKEN" not in inside(box, "git config -l")
            assert not box.changes()


@overlay_only
@pytest.mark.parametrize("call", ["apply", "sync"])
def test_an_overlay_refuses_and_names_copy_mode(repo, call):
    with repo.untouched(), repo.sandbox() as box:
        inside(box, "echo jail >a")
        with pytest.raises(jailer.PolicyError, match="copy"):
            getattr(box, call)()
        assert box.changes().modified == ["a"]
