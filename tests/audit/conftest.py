import argparse
import json
import random
import string
from pathlib import Path

import pytest

from jailer._audit.recorder import Recorder
from jailer._cli import audit, check, suggest
from jailer._policy.policy import Policy


class Rig:
    """A started Recorder, driven as a sandbox drives it."""

    def __init__(self, folder, on_event=None, known=(), start=True, **options):
        self.folder, self.failures, self.known = folder, [], set(known)
        self.recorder = Recorder(
            Policy(audit=folder, **options),
            on_event=on_event,
            secret_values=lambda: frozenset(self.known),
            on_failure=self.failures.append,
        )
        if start:
            self.start()

    def start(self, id="box1"):
        self.recorder.started(id, {"seccomp": "default"}, workspace_mode=None, image_digest=None)

    def command(self, command="true", env=None, limits=None):
        return self.recorder.command(
            command, kind="run", cwd="/workspace", env=env or {}, limits=limits or {}
        )

    def finish(self, number, status="exited"):
        self.recorder.finished(
            number, status=status, exit_code=0, seconds=1, cpu_seconds=None, peak_memory=None
        )

    def run(self, *chunks, **arguments):
        number = self.command(**arguments)
        for chunk in chunks:
            self.recorder.output(number, "stdout", chunk)
        self.finish(number)

    def end(self, changes=None):
        self.recorder.ended("closed", changes)
        return self.path

    @property
    def path(self):
        (path,) = Path(self.folder).glob("*.jsonl")
        return path

    def events(self, kind=None):
        events = map(json.loads, self.path.read_bytes().splitlines())
        return [event for event in events if kind in (None, event["event"])]

    def text(self):
        return "".join(event["text"] for event in self.events("output"))


@pytest.fixture
def rig(tmp_path):
    made = []

    def make(folder=tmp_path / "audit", **options):
        made.append(Rig(folder, **options))
        return made[-1]

    yield make
    for each in made:
        each.recorder.ended("closed", None)


@pytest.fixture
def cli(capsys):
    """Run a subcommand in this process: (exit code, stdout)."""
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers()
    for module in (audit, check, suggest):
        module.add_parser(subparsers)

    def run(*words):
        args = parser.parse_args([str(word) for word in words])
        return args.handler(args), capsys.readouterr().out

    return run


@pytest.fixture
def tokens():
    """kind -> (a text in that shape, its random part). Made here, so that no file seems to hold one."""
    chance = random.Random(6)

    def made(start, length, letters=string.ascii_letters + string.digits, end=""):
        body = "".join(chance.choices(letters, k=length))
        return start + body + end, body

    edge = "-" * 5
    return {
        "github_token": made("gh" + "p_", 36),
        "gitlab_token": made("gl" + "pat-", 20),
        "aws_access_key": made("AK" + "IA", 16, string.ascii_uppercase),
        "google_api_key": made("AI" + "za", 35),
        "slack_token": made("xo" + "xb-1-", 30),
        "stripe_key": made("sk_" + "live_", 24),
        "anthropic_key": made("sk-" + "ant-api03-", 90),
        "openai_key": made("sk" + "-", 48),
        "huggingface_token": made("hf" + "_", 34),
        "npm_token": made("npm" + "_", 36),
        "pypi_token": made("pypi-" + "AgE", 80),
        "jwt": made(".".join(["ey" + "J" + "a" * 12] * 2) + ".", 43),
        "url_password": made("https://user:", 12, end="@example.com/"),
        "private_key": made(f"{edge}BEGIN RSA PRIVATE" + f" KEY{edge}\n", 128, end=f"\n{edge}END"),
    }
