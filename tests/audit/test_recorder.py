import errno
import hashlib
import logging
import os
import threading

import pytest

from jailer._audit import delivery, record, recorder, traffic, transcript
from jailer._base.errors import PolicyError, SetupError
from jailer._egress.decision import Decision, refusal


def test_events_are_on_disk_as_they_happen_and_only_for_the_owner(rig):
    box = rig()
    number = box.command(["echo", "hi"])
    box.recorder.output(number, "stdout", b"hi\n")
    assert [event["event"] for event in box.events()] == ["start", "command", "output"]
    assert (box.path.stat().st_mode & 0o777, box.folder.stat().st_mode & 0o777) == (0o600, 0o700)
    box.end()
    box.recorder.ended("killed", None)
    box.recorder.output(number, "stdout", b"late\n")
    box.recorder.action("pause")
    (end,) = box.events()[3:]
    assert (end["reason"], end["unfinished"][0]["output"]["stdout"]["bytes"]) == ("closed", 3)


def test_an_event_from_before_the_start_follows_it(rig):
    box = rig(start=False)
    box.recorder.action("write_file", name="a", data=b"abc")
    box.start()
    digest = hashlib.sha256(b"abc").hexdigest()
    assert box.events()[1]["details"] == {"name": "a", "data": {"bytes": 3, "sha256": digest}}


def test_long_output_keeps_its_ends_and_the_hash_of_all(rig):
    data = b"".join(b"line %d\n" % n for n in range(300_000))
    box = rig()
    box.run(*(data[at : at + 65536] for at in range(0, len(data), 65536)))
    *head, tail = box.events("output")
    start = "".join(event["text"] for event in head).encode()
    assert data == start + data[len(start) :][: tail["omitted"]] + tail["text"].encode()
    assert len(start) <= transcript.HEAD and len(tail["text"]) == transcript.TAIL
    summary = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    assert box.events("finished")[0]["output"] == {"stdout": summary}


def test_output_in_single_bytes_makes_few_lines_and_whole_characters(rig):
    text = "é \n" * 10_000
    box = rig()
    box.run(*(bytes([byte]) for byte in text.encode()))
    assert box.text() == text
    assert len(box.events()) < 1100


@pytest.mark.parametrize("edge", ["head", "tail"])
def test_a_credential_across_the_cut_shows_no_part(rig, tokens, edge):
    token, body = tokens["github_token"]
    before, after = (transcript.HEAD - 25, 200_000) if edge == "head" else (500_000, transcript.TAIL - 25)
    box = rig()
    box.run(b" " * before + token.encode() + b" " * after)
    assert body[:10] not in box.text() and body[-10:] not in box.text()


def test_credentials_are_masked_in_every_kind_of_event(rig, tokens):
    value, password = 'the "real" value', "correct horse"
    box = rig(known=[value], env={"DB_PASSWORD": password, "A": tokens["jwt"][0], "SSH_KEY": "/keys/id.pem"})
    for token, _ in tokens.values():
        box.run(token.encode(), command=f"echo\n{token}", env={"B": token})
        box.recorder.action("write_file", path=token)
    box.run(value[:5].encode(), f"{value[5:]} {password}".encode(), command=["echo", value])
    box.known.add("rotated-later")
    box.recorder.network(refusal("a.test", 443, "no", "no", "GET", "/rotated-later"))
    text = box.end().read_text()
    for hidden in ("real", password, "rotated-later", *(body for _, body in tokens.values())):
        assert hidden not in text
    assert "/keys/id.pem" in text
    assert {event["kind"] for event in box.events("leak")} == {*tokens, "secret", "variable"}


def test_a_shape_after_a_newline_is_masked_with_no_known_value(rig, tokens):
    token, body = tokens["openai_key"]
    box = rig()
    box.run(command=f"cat <<END\n{token}\nEND")
    assert body not in box.end().read_text()


def test_a_huge_command_is_cut_to_a_line_that_verifies(rig, cli):
    box = rig()
    box.run(command=["\U0001f600" * 100_000] * 8)
    assert cli("audit", "verify", box.end())[0] == 0
    assert box.events("command")[0]["command"][0].endswith("more]")


def test_floods_are_counted_and_hide_no_host(rig):
    box = rig()
    for n in range(3000):
        box.recorder.network(refusal(f"h{n}.test", None, "no", "no"))
        box.recorder.network(Decision(True, "a.test:443", "", "", "a.test", 443, "GET", f"/{n}"))
        box.recorder.denial(None, "syscall", f"syscall_{n}", "")
    box.recorder.network(Decision(True, "b.test:443", "", "", "b.test", 443))
    box.end()
    listed, (omitted,) = box.events("network"), box.events("omitted")
    assert (len(listed), listed[-1]["host"]) == (2 * traffic.MAX_DISTINCT + 1, "b.test")
    assert len(listed) + sum(row["count"] for row in omitted["network"]) == 6001
    assert (len(box.events("denial")), omitted["denials"]) == (recorder.MAX_DENIALS, 2000)


def test_many_threads_make_one_chain(rig, cli):
    box = rig()
    threads = [threading.Thread(target=lambda: [box.run(b"x\n") for _ in range(50)]) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert cli("audit", "verify", box.end())[0] == 0
    assert sorted(event["number"] for event in box.events("finished")) == list(range(1, 301))


def test_a_failed_write_is_told_once_and_stops_later_commands(rig, cli, monkeypatch):
    def half_then_full(self, line, *, end):
        os.pwrite(self._fd.number, line[:40], end - len(line))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    box = rig()
    number = box.command()
    monkeypatch.setattr(record.RecordFile, "write", half_then_full)
    box.recorder.output(number, "stdout", b"x\n")
    box.finish(number)
    (failure,) = box.failures
    assert isinstance(failure, SetupError) and "No space left" in str(failure)
    for refused in (box.command, lambda: box.recorder.action("pause")):
        with pytest.raises(SetupError, match="No space left"):
            refused()
    assert cli("audit", "verify", box.end())[0] == 3


def test_a_deleted_record_stops_the_next_command(rig):
    box = rig()
    box.path.unlink()
    with pytest.raises(SetupError, match="deleted"):
        box.command()


def test_on_event_gets_the_records_events_and_its_errors_harm_nothing(rig, caplog):
    seen = []

    def handler(event):
        seen.append(event)
        raise SystemExit("oops")

    box = rig(on_event=handler)
    box.run(b"hi\n")
    box.end()
    assert seen == box.events() and len(seen) == 5
    assert caplog.text.count("on_event failed") == 5 and not box.failures


def test_a_stuck_handler_holds_up_nothing(rig, monkeypatch, caplog):
    monkeypatch.setattr(delivery, "PATIENCE", 0.01)
    monkeypatch.setattr(delivery, "MAX_WAITING", 3)
    release = threading.Event()
    box = rig(on_event=lambda event: release.wait(20))
    box.recorder.network(refusal("a.test", None, "no", "no"))
    box.run(b"hi\n")
    box.end()
    release.set()
    assert len(box.events()) == 6
    assert "has not returned" in caplog.text and "missed" in caplog.text


def test_a_handler_that_would_never_run_is_refused(rig):
    async def handler(event):
        pass

    for wrong in (handler, []):
        with pytest.raises(PolicyError, match="on_event"):
            rig(on_event=wrong)


def test_logging_has_output_only_at_debug_and_no_escapes(rig, caplog):
    with caplog.at_level(logging.INFO, "jailer"):
        box = rig()
        box.run(b"hi\n", command="echo \x1b[2J")
        box.end()
    assert [entry.jailer_event["event"] for entry in caplog.records] == [
        "start",
        "command",
        "finished",
        "end",
    ]
    assert caplog.messages[1] == "box1: #1 run in /workspace: echo \\x1b[2J"
