"""Credentials and history in a workspace's changes, as the Result and the record tell of them."""

import json
import subprocess
import tracemalloc

import pytest

import jailer

VALUE = "made-up-for-this-test"
SECRETS = {"API_TOKEN": jailer.Secret(VALUE, hosts=["a.test"])}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def repository(project):
    identity = "-c user.name=T -c user.email=t@a.test"
    script = f"git init -qb main && git {identity} commit -q --allow-empty -m First"
    subprocess.run(script, shell=True, cwd=project, check=True)
    return project


@pytest.mark.parametrize(
    ("script", "is_in_diff"),
    [
        ("echo $t > new", True),
        ("touch $t", True),
        ("ln -s $t link", True),
        ("rm file", True),
        ("sed -i 1d file", True),
        ("sed -i 2d file", True),
        ("sed -i 50d file", False),
        ("chmod +x file", False),
        (r"printf '\0%s' $t > new", False),
        (r"printf '\377%s' $t > file", False),
    ],
)
def test_leaks_are_those_of_the_diff(project, tokens, script, is_in_diff):
    token = tokens["github_token"][0]
    (project / "file").write_text(token + "\n" + "".join(f"{number}\n" for number in range(99)))
    result = jailer.run(f"read t; {script}", input=token, workspace=project)
    assert result.changes and (token in result.changes.diff()) == is_in_diff
    assert [leak[:2] for leak in result.leaks] == [("github_token", "diff")] * is_in_diff


def test_a_commit_is_searched_too(repository, tokens):
    script = "cat > f; git add f; git commit -qm Add; git rm -q f; git commit -qm Remove"
    text = f"{VALUE} {tokens['github_token'][0]}\n"
    result = jailer.run(script, input=text, workspace=repository, secrets=SECRETS)
    assert result.changes.diff() == ""
    assert [leak[:2] for leak in result.leaks] == [("secret", "log"), ("github_token", "log")]


def test_hard_links_and_binary_files_take_little_memory(project):
    script = "cat > 0; seq 150000 >> 0; for n in $(seq 60); do ln 0 $n; done; head -c 9M /dev/urandom > b"
    result = jailer.run(script, input=VALUE, workspace=project, secrets=SECRETS)
    tracemalloc.start()
    try:
        leaks = result.to_dict()["leaks"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [(leak["kind"], leak["where"]) for leak in leaks] == [("secret", "diff")]
    assert peak < 8 << 20


def test_the_record_names_refs_and_the_moves_between_jail_and_host(repository, tmp_path, cli):
    audit = tmp_path / "audit"
    with jailer.Sandbox(workspace=repository, workspace_mode="copy", audit=audit) as box:
        box.write_file("new", "x")
        box.apply()
        box.sync()
        commit = box.run("git branch topic; git rev-parse topic").stdout.strip()
    (record,) = audit.iterdir()
    events = {event["event"]: event for event in map(json.loads, record.read_text().splitlines())}
    assert events["changes"]["refs"] == {"refs/heads/topic": [None, commit]}
    shown = cli("audit", "show", audit)[1]
    for words in ("action apply", "action sync", f"ref: refs/heads/topic none -> {commit}"):
        assert words in shown
