"""The jailer command, for jails with root, a writable root or storage on disk."""

import json
import os

import pytest
from cli.cli_rig import PATIENCE, cli
from users.users_rig import id_mode

import jailer
from jailer._cli import doctor, main
from jailer._host import identity, subids


def test_run_as_root():
    assert cli("run", "--user", "root", "--", "sh", "-c", "id -u; echo $HOME").stdout == "0\n/root\n"


def test_read_only_takes_the_writable_root_from_a_machine(image):
    machine, command = ("run", "--policy", "machine", "--image", image), ("--", "touch", "/testbed/b")
    assert cli(*machine, *command).returncode == 0
    assert "set writable_root=True" in cli(*machine, "--read-only", *command).stderr


@pytest.mark.parametrize("user", ["root", "known-to-the-image", "1234:wheel"])
def test_a_dry_run_of_a_machine_creates_nothing(tmp_path, monkeypatch, capsys, user):
    monkeypatch.setenv("JAILER_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setenv("JAILER_IMAGE_STORE", str(tmp_path / "store"))
    missing = tmp_path / "no-image"
    assert main(["run", "--dry-run", "--policy=machine", f"--image={missing}", "-u", user, "true"]) == 0
    plan = capsys.readouterr().out
    assert f"use the image {missing} as the root, beneath a writable layer" in plan
    assert f"run true, as {user}\n" in plan and "disk: 32G (enforced by: polled)" in plan
    assert os.listdir(tmp_path) == []


def test_ps_and_kill_find_a_machine(image):
    with jailer.Sandbox(policy="machine", image=image) as box:
        process = box.spawn(["su", "dev", "-c", "echo; read x"])
        process.stdout.readline()
        (entry,) = [
            each for each in json.loads(cli("ps", "--json").stdout)["sandboxes"] if each["id"] == box.id
        ]
        assert entry["caller"] == os.getpid() and "echo; read x" in entry["command"]
        assert cli("kill", box.id).stdout == f"{box.id}\n"
        assert process.wait(PATIENCE).status == "killed"


def test_doctor_names_the_ids_of_this_caller():
    row = doctor._users()
    assert row.detail.startswith(id_mode())
    assert (row.state, bool(row.remedy)) == (("limited", True) if id_mode() == "one id" else ("ok", False))


@pytest.mark.parametrize("has_programs", [False, True])
@pytest.mark.parametrize("has_ids", [False, True])
def test_doctor_names_only_what_is_missing_for_more_ids(monkeypatch, has_programs, has_ids):
    monkeypatch.setattr(identity, "roots_ids", lambda: None)
    monkeypatch.setattr(subids, "listed_ids", lambda uid: (1 << 20, 1 << 20) if has_ids else None)
    monkeypatch.setattr(doctor.shutil, "which", lambda name, path: name if has_programs else None)
    remedy = doctor._way_to_more_ids()
    assert ("Debian's uidmap" in remedy, "/etc/subuid" in remedy) == (not has_programs, not has_ids)
    assert ("newuidmap refused" in remedy) == (has_programs and has_ids)


def test_doctor_tries_the_storage_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAILER_STORAGE", str(tmp_path / "storage"))
    row = doctor._storage()
    assert row.state == "ok" and str(tmp_path / "storage") in row.detail
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAILER_STORAGE", str(tmp_path / "file"))
    row = doctor._storage()
    assert row.state == "limited" and row.remedy.startswith("Set JAILER_STORAGE")
