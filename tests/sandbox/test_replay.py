"""Writing entries into a live jail, and resuming whatever a snapshot saved under the same policy."""

import os
import subprocess

import pytest
from host import HAS_OVERLAY
from probes import out

import jailer
from jailer._workspace.entries import Entry

NEEDS_OVERLAY = pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6")
LISTING = (
    "find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -printf '%p %n %T@\\n' -execdir cksum {} + | sort"
)
WORK = {
    "far times": "touch -d 2300-01-01 late; touch -d 1500-01-01 early; touch -d @9000000000000000000 last",
    "longest path": (
        "python3 -c \"import os\nfor _ in range(16): os.mkdir('d'*254); os.chdir('d'*254)\n"
        "open('f'*15,'w').write('x'); os.link('f'*15,'g'*15); os.symlink('x','l'*15)\""
    ),
    "hard links": "head -c 1M /dev/urandom >f; for i in $(seq 20); do ln f f$i; done",
    "holes": "for i in $(seq 20); do truncate -s ${i}M f; echo x >>f; done; truncate -s 30M f",
    "closed folders": "mkdir -p a/b; echo x >a/b/f; ln a/b/f z; chmod 400 z; chmod 500 a/b a",
}


def file(path, data=b"x"):
    return Entry(path, "file", 0o644, 0, len(data), chunks=lambda: iter([data]))


@pytest.fixture(params=[pytest.param("overlay", marks=NEEDS_OVERLAY), "copy"])
def policy(request, tmp_path):
    (tmp_path / "project").mkdir()
    yield jailer.Policy(workspace=tmp_path / "project", workspace_mode=request.param, disk="4M")
    subprocess.run(["chmod", "-R", "u+rwX", tmp_path], check=True)


def check_resume(policy, script, look=LISTING):
    saved = os.path.join(os.path.dirname(policy.workspace), "saved")
    with jailer.Sandbox(policy=policy) as box:
        box.run(f"set -e; {script}", check=True)
        before = out(box.run(look))
        box.snapshot(saved)
    with jailer.Sandbox(policy=policy, snapshot=saved) as box:
        assert out(box.run(look)) == before != ""


def test_entries_rename_link_and_date_links():
    with jailer.Sandbox() as box:
        entries = [
            *(Entry("d", "folder", 0o500), file("d/f"), file("old", b"old"), file("new", b"new")),
            *(Entry("e", "moved", target="d"), Entry("old", "moved", target="new")),
            *(file("h"), Entry("h", "hardlink", target="e/f")),
            Entry("l", "link", 0o777, 7 * 10**9, target="nowhere"),
        ]
        box._session.jail.files.put(entries, "/tmp")
        seen = out(box.run("cd /tmp; ls -m; stat -c %a e; stat -c %h h; stat -c %Y l; cat old"))
        assert seen.splitlines() == ["e, h, l, old", "500", "2", "7", "new"]
        with pytest.raises(FileNotFoundError) as caught:
            box._session.jail.files.put([file("no/folder")], "/tmp")
        assert caught.value.filename == "/tmp/no/folder"


def test_holes_stop_where_the_files_could_not_be_read_back(monkeypatch, tmp_path):
    monkeypatch.setattr("jailer._workspace.entries.MAX_UNSTORED", 1 << 20)
    zeros = Entry("zeros", "file", 0o644, 0, 9 << 20, chunks=lambda: iter([bytes(1 << 20)] * 9))
    with jailer.Sandbox() as box:
        box._session.jail.files.put([zeros], "/tmp")
        assert out(box.run("du -m /tmp/zeros | cut -f1")) == "4"
        box.download("/tmp/zeros", tmp_path / "zeros")
    assert (tmp_path / "zeros").read_bytes() == bytes(9 << 20)


@pytest.mark.parametrize("work", WORK)
def test_the_workspace_and_the_home_resume(policy, work):
    check_resume(policy, f"({WORK[work]}); cd; {WORK[work]}", f"{LISTING}; cd; {LISTING}")


def test_a_full_disk_resumes(policy):
    for name in ("y", "z"):
        with open(os.path.join(policy.workspace, name), "wb") as large:
            large.write(os.urandom(3 << 20))
    check_resume(policy, "rm z; echo x >y; cat /dev/urandom >a || test -s a")


def test_changes_in_the_host_s_read_only_folders_resume(policy):
    script = "mkdir -p kept gone/in; touch kept/f kept/g gone/in/f; chmod 555 kept gone/in gone"
    subprocess.run(script, shell=True, cwd=policy.workspace, check=True)
    check_resume(policy, "chmod -R u+w .; rm -r gone kept/g; echo x >kept/f; echo n >kept/n; chmod 555 kept")


def test_a_long_heading_resumes(policy):
    check_resume(policy.replace(hide=[f"{n}{'x' * 200}" for n in range(400)]), "echo x >f")
