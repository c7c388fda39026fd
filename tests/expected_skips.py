"""The reasons for which each stage of .ci/run may skip a test. skip_guard.py fails a stage on any other.

What tests/run installs is never a reason. Like host.py, this file must not import jailer.
"""

import os

import host

STAGES = (
    "root",
    "user",
    "subids",
    "no-cgroup",
    "no-launcher",
    "old-deepagents",
    "new-git",
    "sanitizers",
    "guests",
)


def patterns(stage):
    """Regular expressions, of which one must match the whole reason."""
    scenario = os.environ["JAILER_TEST_HOST"] if stage == "guests" else None
    is_root = stage not in ("user", "subids", "no-cgroup") and scenario in (None, "root", "system")
    # as_user.py can delegate cgroups only on v1.
    no_cgroup = "no-cgroup" in (stage, scenario) or (stage in ("user", "subids") and not host.has_cgroup_v1())
    table = {
        # These follow from the stage.
        r"only root can .*": not is_root,
        r"this user has no subordinate ids": not is_root,
        r".*this user has no .*cgroup on this host": no_cgroup,
        r"needs a cgroup v2 subtree of its own, as in the guest": scenario in (None, "login", "no-cgroup"),
        r"only the guest's root may set core_pattern": scenario != "root",
        r"needs the guest's system scenario": scenario != "system",
        r".* needs git 2\.\d+": stage in ("root", "user"),
        r"the standard suite covers the older contract": stage == "old-deepagents",
        # tests/run installs no Rust, and Debian's node comes without npm.
        r"needs (cargo|rustup)|(cargo|rustc) does not work for this user": stage in ("root", "user"),
        r"needs a node that came with npm": stage in ("root", "user"),
        # These follow from the host.
        r"cgroup v2 (kills a whole tree at once|has one hierarchy)": not host.has_cgroup_v1(),
        r"overlays need Linux 6\.6|an overlay on tmpfs needs Linux 6\.6": not host.HAS_OVERLAY,
        r"this kernel has no IPv6": not host.HAS_IPV6,
        r"this kernel has no Landlock": not host.landlock_abi(),
        r"int 0x80 is an x86 instruction": host.ARCHITECTURE != "amd64",
        r"this kernel has no 32-bit ABI": stage in ("root", "user") and not host.has_32_bit_abi(),
        r"the tests already run under a seccomp listener": host.is_under_seccomp(),
    }
    return [pattern for pattern, is_expected in table.items() if is_expected]
