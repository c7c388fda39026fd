"""Put ruff's security rules (flake8-bandit) in front of the jail. Needs `pip install ruff`.

A linter finds careless code, and hostile code can evade it: the jail is still what keeps you safe.
This scans Python source, the .py files that come with it, and `python -c` in a list. It reads no shell.
"""

import ast
import json
import subprocess
import sys

import jailer

# The jailed code must not choose the settings, nor excuse itself with a comment.
RUFF = [sys.executable, "-I", "-m", "ruff", "check", "--isolated", "--ignore-noqa", "--no-cache"]
RULES = ["--select=S", "--ignore=S101", "--output-format=json"]  # S101 forbids assert


def scan(command: list[str] | str, files: dict[str, bytes]) -> str | None:
    """The reason to refuse, or None. An exception refuses too, so a broken scanner lets nothing through."""
    sources = {name: data for name, data in files.items() if name.endswith(".py")}
    if isinstance(command, str) and is_python(command):
        sources["the code"] = command.encode()
    elif isinstance(command, list) and "-c" in command[:-1] and "python" in command[0]:
        sources["the code"] = command[command.index("-c") + 1].encode()
    problems = [f"{name}, {finding}" for name, source in sources.items() for finding in lint(source)]
    return "; ".join(problems) or None


def is_python(text: str) -> bool:
    """A str is Python source for run_python, and a shell command for run."""
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True


def lint(source: bytes) -> list[str]:
    done = subprocess.run(
        [*RUFF, *RULES, "--exit-zero", "-"], input=source, capture_output=True, check=True, timeout=30
    )
    return [f"line {f['location']['row']}: {f['code']} {f['message']}" for f in json.loads(done.stdout)]


if __name__ == "__main__":
    for code in ("print(6 * 7)", "import pickle, sys\npickle.loads(sys.stdin.buffer.read())"):
        try:
            print(jailer.run_python(code, before_run=scan).stdout, end="")
        except jailer.PolicyError as error:
            print(error)
