"""ignore_changes and gitignore keep build output out of the changes, and in snapshots."""

import pytest
from history.history_rig import COMMIT, apply_all, inside, listed, outside_git

RULES = ["build/", "*.o", "!keep.o"]
both_options = pytest.mark.parametrize(
    "option", [{"ignore_changes": RULES}, {"gitignore": True}], ids=["ignore_changes", "gitignore"]
)


@pytest.fixture
def repo(repo):
    (repo.path / ".gitignore").write_text("\n".join(RULES) + "\n")
    repo.sh("git add .; git commit -qm rules; mkdir build; echo old | tee build/old build/gone >old.o")
    return repo


@both_options
def test_ignored_paths_are_written_in_the_jail_and_are_no_change(repo, option):
    script = f"""cat build/old; echo new | tee build/old build/new src/c.o >keep.o; rm build/gone old.o; {COMMIT}"""
    result = repo.run(script, **option)
    assert result.stdout == "old\n"
    assert outside_git(listed(result.changes)) == ["a", "keep.o"]
    assert "build" not in result.changes.diff()
    with repo.untouched(repo.path / "build"):
        apply_all(result.changes)
    assert repo.sh("ls *.o src; git log -1 --format=%s") == "keep.o\nold.o\n\nsrc:\nc\nsecond\n"


def test_by_default_nothing_is_ignored(repo):
    assert repo.changes("touch build/new x.o").added == ["build/new", "x.o"]


@both_options
def test_a_folder_that_holds_only_ignored_files_is_no_change(repo, option):
    assert not repo.changes("mkdir -p out/deep lib/build; touch out/deep/x.o lib/build/y", **option)
    assert repo.changes("mkdir empty", **option).added == ["empty"]


@both_options
def test_deleting_a_folder_keeps_the_host_s_ignored_files_in_it(repo, option):
    repo.sh("echo host >src/c.o")
    changes = repo.changes("rm -r src", **option)
    assert "src/c.o" not in listed(changes)
    changes.apply()
    assert repo.sh("ls src") == "c.o\n"


def test_tracked_files_count_whatever_the_rules_say(repo):
    repo.sh("git add -f build/old build/gone; git commit -qm tracked")
    script = "echo jail | tee build/old build/new build/forced; rm build/gone; git add -f build/forced"
    changes = repo.changes(script, gitignore=True)
    assert outside_git(listed(changes)) == ["build/forced", "build/gone", "build/old"]
    apply_all(changes)
    assert repo.sh("git status --porcelain") == "A  build/forced\n D build/gone\n M build/old\n"


def test_gitignore_reads_every_source_of_rules(repo):
    repo.sh(
        """echo /nested >src/.gitignore; echo excluded >.git/info/exclude
        mkdir -p ~/.config/git; echo personal >~/.config/git/ignore"""
    )
    changes = repo.changes("touch src/nested nested excluded src/personal", gitignore=True)
    assert listed(changes) == ["nested"]


def test_a_nested_repository_has_its_own_rules_and_tracked_files(repo):
    repo.sh(
        "git init -q sub; cd sub; echo '*.tmp' >.gitignore; touch t.tmp; git add -f .; git commit -qm inner"
    )
    changes = repo.changes("cd sub; echo x | tee t.tmp u.tmp x.o", gitignore=True)
    assert listed(changes) == ["sub/t.tmp", "sub/x.o"]


def test_rules_never_cover_history(repo):
    repo.sh("printf 'objects\\nmain\\nindex\\n' >>.git/info/exclude")
    apply_all(repo.changes(COMMIT, gitignore=True))
    assert repo.subjects()[0] == "second"
    assert repo.sh("git status --porcelain") == ""


@both_options
def test_ignored_paths_stay_in_snapshots(repo, option):
    with repo.sandbox(**option) as box:
        inside(box, "echo jail | tee build/new build/old a; rm build/gone")
        box.snapshot(repo.outside / "snapshot")
    with repo.sandbox(snapshot=repo.outside / "snapshot", **option) as box:
        assert inside(box, "ls build; cat build/*") == "new\nold\njail\njail\n"
        assert listed(box.changes()) == ["a"]
