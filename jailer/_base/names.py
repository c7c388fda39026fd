"""The names, paths and settings that are the same in every jail."""

from typing import NamedTuple

USER, HOSTNAME = "sandbox", "jail"
JAIL_ID = 10001  # the user's uid and gid, as the jail sees them
HOME, WORKSPACE, VENV = f"/home/{USER}", "/workspace", "/venv"
PRIVATE = "/.jailer"  # scripts and the state of shells
# The broker's name server. In a jail with no network nothing is there, so a lookup fails at once.
RESOLVER = "127.64.0.1"
# The long wait is for on_denied. glibc takes at most 30 seconds for each attempt.
# There is no "search ." line, for which musl 1.2.3 sends malformed queries.
RESOLV_CONF = f"nameserver {RESOLVER}\noptions timeout:30 attempts:3\n"
# The rows of /etc/passwd and /etc/group for root, the jail's own user, and nobody.
ACCOUNTS = {
    "/etc/passwd": (
        "root:x:0:0:root:/root:/bin/sh\n",
        f"{USER}:x:{JAIL_ID}:{JAIL_ID}:{USER}:{HOME}:/bin/sh\n",
        "nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    ),
    "/etc/group": ("root:x:0:\n", f"{USER}:x:{JAIL_ID}:\n", "nogroup:x:65534:\n"),
}
GIT_DEFAULTS = {
    "user.name": USER,
    "user.email": f"{USER}@jail.invalid",
    # Files of other host users appear as nobody's, and git would refuse their repositories.
    "safe.directory": "*",
}


class Account(NamedTuple):
    """A user, as the jail sees it."""

    name: str
    uid: int
    gid: int
    home: str
    groups: tuple[int, ...] = ()


SANDBOX = Account(USER, JAIL_ID, JAIL_ID, HOME)
