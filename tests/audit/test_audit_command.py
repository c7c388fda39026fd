import hashlib
import json
import os
import tracemalloc
from pathlib import Path

import pytest

from jailer._audit.record import MAX_LINE, Chain
from jailer._base.errors import PolicyError

VERSION_1 = Path(__file__).with_name("version-1.jsonl")


@pytest.fixture
def lines(rig):
    box = rig()
    box.run(b"hi\n")
    return box.end().read_bytes().splitlines(keepends=True)


@pytest.fixture
def verify(cli, tmp_path):
    def run(lines, *flags):
        (tmp_path / "copy.jsonl").write_bytes(b"".join(lines))
        return cli("audit", "verify", tmp_path / "copy.jsonl", *flags)

    return run


def test_a_version_1_record_verifies_and_shows(cli):
    code, said = cli("audit", "verify", VERSION_1)
    assert code == 0 and "finished" in said
    code, shown = cli("audit", "show", VERSION_1)
    assert code == 0
    for part in ("| hello", "denied syscall", "network refused", "leak: secret", "| +new", "ended: closed"):
        assert part in shown
    assert "allow_hosts" in cli("suggest", VERSION_1)[1]


def test_the_chain_is_as_the_manual_says(lines):
    previous = b""
    for line in lines:
        previous = hashlib.sha256(previous + line.rpartition(b',"hash":')[0]).hexdigest().encode()
        assert json.loads(line)["hash"] == previous.decode()


def test_every_edited_byte_is_noticed(lines, verify):
    assert verify(lines)[0] == 0
    data = b"".join(lines)
    for at in [*range(0, len(data), 7), len(data) - 1]:
        assert verify([data[:at], bytes([data[at] ^ 1]), data[at + 1 :]])[0] == 1, at


def test_dropped_moved_and_added_lines_are_named(lines, verify):
    for n in range(len(lines) - 1):
        dropped = lines[:n] + lines[n + 1 :]
        for changed in (dropped, [*dropped[: n + 1], lines[n], *dropped[n + 1 :]]):
            code, said = verify(changed)
            assert code == 1 and f"broken: line {n + 1} " in said
    assert "after the end" in verify([*lines, lines[-1]])[1]


def test_a_record_cut_anywhere_is_unfinished(lines, verify):
    data = b"".join(lines)
    for size in (0, 3, len(lines[0]), len(data) - len(lines[-1]), len(data) - 1):
        code, said = verify([data[:size]])
        assert code == 3 and "unfinished" in said


def test_a_hash_kept_elsewhere_exposes_a_rewritten_record(lines, verify, rig, tmp_path):
    kept = json.loads(lines[-1])["hash"]
    rewritten = [rig(tmp_path / "other").end().read_bytes()]
    assert (verify(rewritten)[0], verify(rewritten, "--hash", kept)[0]) == (0, 1)
    assert (verify(lines, "--hash", kept)[0], verify(lines[:-1], "--hash", kept)[0]) == (0, 1)


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"hello", "not an event"),
        (b"[" * 100_000 + b"\n", "not an event"),
        (b"x" * (MAX_LINE + 1), "longer than"),
        (Chain("a").line("start", b'{"version":2}'), "upgrade jailer"),
        (Chain("a").line("end", b'{"reason":""}'), "misplaced"),
        (Chain("a").line("start", b'{"version":1}').replace(b"\n", b"\r\n"), "CRLF"),
    ],
    ids=range(6),
)
def test_other_files_are_refused_with_a_reason(verify, data, says):
    code, said = verify([data])
    assert code == 1 and says in said


def test_a_folder_gets_a_verdict_for_each_record(rig, cli, tmp_path):
    with pytest.raises(PolicyError, match="holds no records"):
        cli("audit", "verify", tmp_path)
    rig(tmp_path).end()
    rig(tmp_path, start=False).start("box2")
    assert (cli("audit", "verify", tmp_path)[0], cli("audit", "show", tmp_path)[0]) == (3, 0)
    os.mkfifo(tmp_path / "\x1b[2J.jsonl")
    code, said = cli("audit", "verify", tmp_path)
    assert (code, said.count("\n")) == (1, 3) and "\x1b" not in said


def test_verifying_keeps_no_events(rig, cli):
    box = rig()
    for _ in range(1500):
        box.run(b"x" * 2000 + b"\n")
    path = box.end()
    cli("audit", "verify", VERSION_1)  # for the imports
    tracemalloc.start()
    try:
        assert cli("audit", "verify", path)[0] == 0
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 20
    finally:
        tracemalloc.stop()


def test_show_survives_events_that_it_does_not_know(cli, tmp_path):
    chain = Chain("a")
    events = [("start", b'{"version":1}'), ("finished", b'{"number":[]}'), ("new\\n", b'{"a":"\\u001b"}')]
    (tmp_path / "a.jsonl").write_bytes(b"".join(chain.line(*event) for event in events))
    code, shown = cli("audit", "show", tmp_path)
    assert (code, shown.count("\n")) == (0, 5) and "\x1b" not in shown
