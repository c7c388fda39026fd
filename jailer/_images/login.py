"""The login that `docker login` stored for a registry.

oras has a reader too, but it ignores DOCKER_CONFIG and prefers a stale inline login to a helper's.
"""

from __future__ import annotations

import base64
import json
import os
import subprocess
from typing import Any

from .._base.errors import SetupError

_HELPER_TIMEOUT = 120  # it may be asking for a passphrase


def find_login(server: str) -> tuple[str, str] | None:
    """The user and password for `server`, spelt as Docker spells it. No message quotes the file."""
    folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    path = os.path.join(folder, "config.json")
    try:
        with open(path, "rb") as file:
            config = json.loads(file.read().strip() or "{}")
        helper = _entry(config.get("credHelpers"), server) or config.get("credsStore")
        return _ask_helper(helper, server) if helper else _inline(_entry(config.get("auths"), server))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"the Docker login in {path} cannot be read: {error.strerror}") from None
    except (ValueError, AttributeError, TypeError, KeyError):
        raise SetupError(f"the Docker login in {path} is malformed: run `docker login` again") from None


def _entry(table: dict[str, Any] | None, server: str) -> Any:
    table = table or {}
    same_host = (value for key, value in table.items() if _host(key) == _host(server))
    return table.get(server) or next(same_host, None)


def _host(address: str) -> str:
    return address.split("://")[-1].partition("/")[0].lower()


def _inline(entry: dict[str, str] | None) -> tuple[str, str] | None:
    if not entry:
        return None
    if entry.get("auth"):
        user, password = base64.b64decode(entry["auth"]).decode().split(":", 1)
        return user, password
    return _pair(entry["username"], entry["password"]) if entry.get("username") else None


def _ask_helper(helper: str, server: str) -> tuple[str, str] | None:
    program = f"docker-credential-{helper}"
    try:
        done = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT
        )
    except OSError as error:
        raise SetupError(
            f"Docker's configuration names {program}, which cannot run: {error.strerror}"
        ) from None
    except subprocess.TimeoutExpired:
        raise SetupError(f"{program} gave no answer in {_HELPER_TIMEOUT} seconds") from None
    if done.returncode:
        if b"credentials not found" in done.stdout:  # the wording that the helpers' protocol fixes
            return None
        raise SetupError(f"{program} failed with exit code {done.returncode}: run `docker login` again")
    answer = json.loads(done.stdout)
    return _pair(answer["Username"], answer["Secret"])


def _pair(user: object, password: object) -> tuple[str, str]:
    if not (isinstance(user, str) and isinstance(password, str)):
        raise TypeError
    return user, password
