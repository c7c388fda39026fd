import sys

import pytest

from jailer._audit.folder import check_folder
from jailer._base.errors import PolicyError, SetupError
from jailer._policy.policy import Policy


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


@pytest.mark.parametrize("way", ["auto", "overlay", "copy", "rw", "ro", "read_only", "writable", "rootfs"])
@pytest.mark.parametrize("inside", [".", "logs/audit"])
def test_a_shared_folder_is_refused_and_nothing_is_made(rig, shared, way, inside):
    fields = {"read_only": [shared], "writable": [shared], "rootfs": shared}
    options = {way: fields[way]} if way in fields else {"workspace": shared, "workspace_mode": way}
    with pytest.raises(PolicyError, match="could reach the audit folder"):
        rig(shared / inside, **options)
    assert not list(shared.iterdir())


@pytest.mark.parametrize("folder", ["/usr/share/records", f"{sys.prefix}/lib/records"])
def test_the_systems_and_the_interpreters_folders_are_refused(folder):
    with pytest.raises(PolicyError, match="in order to run programs"):
        check_folder(Policy(), folder)


def test_links_are_followed_on_both_sides(rig, tmp_path, shared):
    (tmp_path / "link").symlink_to("shared")
    for folder, path in ((tmp_path / "link/audit", shared), (shared / "audit", tmp_path / "link")):
        with pytest.raises(PolicyError, match="read_only shares"):
            rig(folder, read_only=[path])


def test_a_link_that_the_jail_could_change_is_refused(rig, tmp_path, shared):
    (shared / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(PolicyError, match="has a link"):
        rig(shared / "link", writable=[shared])
    assert rig(shared / "link", read_only=[shared]).path.exists()


def test_a_shared_record_is_refused_and_a_shared_subfolder_is_not(rig, tmp_path, shared):
    earlier = rig(tmp_path, writable=[shared]).end()
    with pytest.raises(PolicyError, match="shares the record"):
        rig(tmp_path, writable=[earlier])


def test_a_hidden_folder_passes_unless_the_jail_could_move_it(rig, shared):
    assert rig(shared / "a/audit", workspace=shared, hide=["audit/"]).path.exists()
    assert rig(shared / "b/audit", workspace=shared, workspace_mode="rw", hide=["/b"]).path.exists()
    with pytest.raises(PolicyError, match="could rename a"):
        rig(shared / "a/audit", workspace=shared, workspace_mode="rw", hide=["audit/"])
    with pytest.raises(PolicyError, match="lies in the workspace"):
        rig(shared / "c", workspace=shared, hide=["*.jsonl"])


def test_a_file_or_a_loop_in_the_way_is_named(rig, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(SetupError, match="not a folder"):
        rig(tmp_path / "file")
    with pytest.raises(PolicyError, match="form a loop"):
        rig(tmp_path / "loop")
