import json

import pytest

from jailer._policy.seccomp.filters import compile_filter


@pytest.fixture
def compiled(tmp_path):
    """Compile a user's seccomp profile, given as its rules or as the bytes of its file."""

    def compile_profile(rules=(), default="SCMP_ACT_ALLOW", host_writable=False):
        if not isinstance(rules, bytes):
            rules = json.dumps({"defaultAction": default, "syscalls": list(rules)}).encode()
        (tmp_path / "profile.json").write_bytes(rules)
        return compile_filter(str(tmp_path / "profile.json"), host_writable=host_writable)

    return compile_profile
