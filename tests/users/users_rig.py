"""Which ids this host gives the user who runs the tests, found without asking jailer."""

import os
import pwd
import shutil
from pathlib import Path


def id_mode():
    if os.geteuid() == 0:
        return "unused range"
    names = {str(os.geteuid()), *(row.pw_name for row in pwd.getpwall() if row.pw_uid == os.geteuid())}
    lines = Path("/etc/subuid").read_text().splitlines() if os.path.exists("/etc/subuid") else []
    is_listed = any(line.partition(":")[0] in names for line in lines)
    return "subordinate ids" if is_listed and shutil.which("newuidmap") else "one id"
