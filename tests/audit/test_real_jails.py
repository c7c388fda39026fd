"""The record, hooks and suggestions through the public interface, with real jails."""

import http.server
import json
import runpy
import signal
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import pytest
from host import cgroup_controllers

import jailer

ROOT = Path(__file__).parents[2]


@pytest.fixture
def audit(tmp_path):
    return tmp_path / "audit"


@pytest.fixture
def port():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

        do_DELETE = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def events_in(folder, kind=None):
    (path,) = folder.iterdir()
    return [e for e in map(json.loads, path.read_bytes().splitlines()) if kind in (None, e["event"])]


def caller(code, *arguments):
    command = [sys.executable, "-c", f"import jailer, os, resource, sys\n{code}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=30)


def test_a_run_is_recorded_from_policy_to_diff(audit, tmp_path, cli):
    project, seen = tmp_path / "project", []
    project.mkdir()
    result = jailer.run("echo hi; echo new >a; exit 3", workspace=project, audit=audit, on_event=seen.append)
    start, command, output, finished, changes, end = seen
    assert seen == events_in(audit) and "user" not in command
    assert (start["policy"]["workspace"], start["enforced"]) == (str(project), result.enforced)
    assert (command["cwd"], output["text"], finished["exit_code"]) == (str(project), "hi\n", 3)
    assert (changes["added"], changes["diff"]) == (["a"], result.changes.diff())
    assert cli("audit", "verify", audit, "--hash", end["hash"])[0] == 0


def test_a_command_is_recorded_with_its_user(audit, cli):
    with jailer.Sandbox(user="root", audit=audit) as box:
        box.run("true")
        box.run("true", user="0:0")
    assert [event["user"] for event in events_in(audit, "command")] == ["root", "0:0"]
    code, shown = cli("audit", "show", audit)
    assert code == 0 and "#2 run as 0:0 in /workspace: true" in shown


def test_the_diff_is_masked_and_bounded(audit, tmp_path, tokens):
    (tmp_path / "project").mkdir()
    token, body = tokens["github_token"]
    script = r"read t; echo $t >text; printf '\0%s' $t >binary; seq 300000 >big; seq 90000 >long"
    result = jailer.run(script, input=token, workspace=tmp_path / "project", audit=audit)
    (changes,) = events_in(audit, "changes")
    assert "+[masked github_token]" in changes["diff"] and body not in str(events_in(audit))
    assert "Binary files differ" in changes["diff"] and "literal" not in changes["diff"]
    assert changes["not_in_diff"] == ["big", "long"]
    assert [leak[:2] for leak in result.leaks] == [("github_token", "diff")]
    assert events_in(audit, "leak")[0]["where"] == "diff"


def test_a_secret_that_reaches_the_jail_another_way_is_reported(audit):
    value = "made-up-for-this-test"
    secrets = {"API_TOKEN": jailer.Secret(value, hosts=["a.test"])}
    script = "echo https://u:$API_TOKEN@a.test; cat >&2"
    result = jailer.run(script, input=value, secrets=secrets, audit=audit)
    assert [leak[:2] for leak in result.leaks] == [("secret", "stderr")]
    assert [(leak["kind"], leak["where"]) for leak in events_in(audit, "leak")] == [("secret", "stderr")]
    assert value not in str(events_in(audit))


@pytest.mark.parametrize("mode", ["auto", "copy", "rw", "ro"])
def test_a_hidden_audit_folder_is_out_of_reach(tmp_path, mode, cli):
    options = {"workspace": tmp_path, "workspace_mode": mode, "audit": tmp_path / "records"}
    with pytest.raises(jailer.PolicyError, match="could reach"):
        jailer.run("true", **options)
    script = "cat records/*; for f in records/*; do echo x >>$f; done; rm -rf records; mv records other"
    assert jailer.run(script, hide=["/records"], **options).stdout == ""
    assert cli("audit", "verify", tmp_path / "records")[0] == 0


def test_forged_lines_and_escapes_stay_text(audit, tmp_path, cli):
    (tmp_path / "project").mkdir()
    text = '"}\n{"event":"end"}\n00:00:00.000 sandbox ended: forged\r\x1b[2J\x9b\x7f\u202e\u2028\x85\x08'
    code = f"import os\nt = {text!r}\nprint(t)\nos.write(2, b'\\xff\\x9b')\nopen(t, 'w').write(t)"
    assert jailer.run_python(code, workspace=tmp_path / "project", audit=audit).ok
    assert len(events_in(audit, "end")) == 1
    assert text in "".join(e["text"] for e in events_in(audit, "output") if e["stream"] == "stdout")
    code, shown = cli("audit", "show", audit)
    forged = [line for line in shown.splitlines() if "ended: forged" in line]
    assert code == 0 and shown.replace("\n", "").isprintable()
    assert len(forged) >= 4 and all(line.startswith(" " * 13 + "| ") for line in forged)


def test_a_killed_caller_leaves_an_unfinished_record(audit, cli):
    die = "lambda event: event['event'] == 'output' and os.kill(os.getpid(), 9)"
    done = caller(f"jailer.run('echo so far; sleep 20', audit=sys.argv[1], on_event={die})", audit)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert cli("audit", "verify", audit)[0] == 3
    assert "| so far" in cli("audit", "show", audit)[1]
    assert jailer.run("true").ok  # and sweeps what the dead caller left


@pytest.mark.parametrize(
    "script", ["touch ran # " + "x" * 200_000, "seq 100000; sleep 20; touch ran"], ids=["command", "output"]
)
def test_a_record_that_cannot_be_written_stops_the_run(audit, tmp_path, script, cli):
    (tmp_path / "out").mkdir()
    (tmp_path / "script").write_text(script)
    code = """
jailer.run("true")
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
jailer.run(open(sys.argv[2]).read()[:120_000], audit=sys.argv[1], workspace=sys.argv[3], workspace_mode="rw")
"""
    done = caller(code, audit, tmp_path / "script", tmp_path / "out")
    assert "SetupError: write the audit record" in done.stderr and "File too large" in done.stderr
    assert not (tmp_path / "out/ran").exists()
    assert cli("audit", "verify", audit)[0] == 3


def test_a_launch_refuses_a_grave_risk_unless_it_is_named():
    secrets = {"TOKEN": jailer.Secret("made-up", hosts=["*.github.io"])}  # no host is allowed, or contacted
    with pytest.raises(jailer.PolicyError, match="wildcard_secret"):
        jailer.run("true", secrets=secrets)
    assert jailer.run("true", secrets=secrets, allow_risks=["wildcard_secret"]).ok


@pytest.fixture
def fails_then_passes(cli, tmp_path):
    """Run Python source, apply what is suggested, and run it again. Returns the suggested fields."""

    def run(code, **options):
        audit = tmp_path / "audit"
        first = jailer.run_python(code, audit=audit, **options)
        assert not first.ok or first.truncated
        fields = tomllib.loads(cli("suggest", audit)[1])
        change = dict(fields)
        if "seccomp" in fields:
            change["seccomp"] = tmp_path / fields["seccomp"]
            change["seccomp"].write_text(cli("suggest", "--seccomp", audit)[1])
        second = jailer.run_python(code, **options | change)
        assert second.ok and not second.truncated, (fields, second)
        return fields

    return run


def request(port, method):
    url = f"http://web.test:{port}/items"
    return f"from urllib.request import *; urlopen(Request({url!r}, method={method!r}), timeout=5)"


def test_a_suggested_request_rule_lets_the_run_pass(fails_then_passes, port):
    rule = {"host": "web.test", "ports": [port], "methods": ["GET"]}
    fields = fails_then_passes(request(port, "DELETE"), allow_hosts=[rule], resolve={"web.test": "127.0.0.1"})
    assert fields == {"allow_hosts": [rule, rule | {"methods": ["DELETE"], "paths": ["/items"]}]}


def test_a_suggested_host_lets_the_lookup_pass(fails_then_passes):
    code = "import socket; socket.gethostbyname('web.test')"
    fields = fails_then_passes(code, allow_hosts=["other.test"], resolve={"web.test": "127.0.0.1"})
    assert fields == {"allow_hosts": ["other.test", "web.test"]}


@pytest.mark.parametrize(
    ("code", "options", "expected"),
    [
        ("import time; time.sleep(1.01)", {"timeout": 1}, {"timeout": 2}),
        ("print('x' * 5000)", {"max_output": "1K"}, {"max_output": "5K"}),
        ("data = b'x' * (70 << 20)", {"memory": "64M"}, {"memory": "128M"}),
        ("import subprocess as s; [s.Popen(['sleep', '5']) for _ in range(5)]", {"pids": 4}, {"pids": 8}),
    ],
    ids=["timeout", "max_output", "memory", "pids"],
)
def test_a_suggested_limit_lets_the_run_pass(fails_then_passes, code, options, expected):
    if missing := ({"memory", "pids"} & set(options)) - cgroup_controllers():
        pytest.skip(f"this user has no {missing.pop()} cgroup on this host")
    assert fails_then_passes(code, **options) == expected


def test_a_suggested_profile_lets_the_call_pass_and_no_other(fails_then_passes, tmp_path):
    code = "import ctypes; assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0"
    profile = tmp_path / fails_then_passes(code, seccomp="strict")["seccomp"]
    result = jailer.run_python("import ctypes; ctypes.CDLL(None).syncfs(-1)", seccomp=profile)
    assert [denial.target for denial in result.denials] == ["syncfs"]


def test_spans_nest_under_the_callers_and_carry_no_output():
    sdk = pytest.importorskip("opentelemetry.sdk.trace", reason="needs opentelemetry-sdk")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from jailer.integrations.opentelemetry import Spans

    provider, exporter = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with provider.get_tracer("test").start_as_current_span("agent"):
        jailer.run("cat; unshare -U true", input="private text", on_event=Spans(provider))
    command, sandbox, agent = exporter.get_finished_spans()
    assert (command.name, command.parent, sandbox.parent) == ("jailer.run", sandbox.context, agent.context)
    assert not command.status.is_ok and command.attributes["jailer.exit_code"] == 1
    assert [event.attributes["jailer.target"] for event in command.events] == ["unshare"]
    assert sandbox.start_time <= command.start_time < command.end_time <= sandbox.end_time
    assert "private text" not in command.to_json() + sandbox.to_json()


def test_the_example_scanner_stands_in_front_of_the_jail(audit):
    pytest.importorskip("ruff", reason="the example needs ruff")
    scan = runpy.run_path(str(ROOT / "examples/scan_first.py"))["scan"]
    assert jailer.run_python("print(6 * 7)", before_run=scan).stdout == "42\n"
    with pytest.raises(jailer.PolicyError, match="the code, line 1: S307"):
        jailer.run_python("eval(input())  # noqa: S307", before_run=scan, audit=audit)
    assert [event.get("name") for event in events_in(audit)] == [None, "refused", None]
    with pytest.raises(jailer.PolicyError, match=r"job\.py, line 1: S102"):
        jailer.run("python3 job.py", files={"job.py": b"exec(input())"}, before_run=scan)
    with pytest.raises(jailer.PolicyError, match="S102"):
        jailer.run(["python3", "-c", "exec(input())"], before_run=scan)


def test_a_sandbox_records_each_kind_of_command_in_one_chain(audit, cli):
    with jailer.Sandbox(audit=audit) as box:
        box.write_file("a.txt", "text\n")
        box.run("cat a.txt")
        box.run_python("print(2)")
        box.spawn(["sleep", "20"])
        assert cli("audit", "verify", audit)[0] == 3
    assert [event["kind"] for event in events_in(audit, "command")] == ["run", "python", "spawn"]
    assert [event["name"] for event in events_in(audit, "action")] == ["write_file"]
    assert [event["status"] for event in events_in(audit, "finished")] == ["exited", "exited", "killed"]
    assert cli("audit", "verify", audit)[0] == 0


def test_no_command_runs_once_the_record_is_deleted(audit):
    with jailer.Sandbox(audit=audit) as box:
        box.run("true")
        next(audit.iterdir()).unlink()
        with pytest.raises(jailer.SetupError, match="has been deleted"):
            box.run("true")
