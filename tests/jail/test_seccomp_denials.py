"""What programs in a jail get from the filter, and what the Result says of it."""

import errno
import stat
import subprocess

import pytest
from host import ARCHITECTURE, has_32_bit_abi

import jailer

# With a flag that does not exist, a call that got through would fail with EINVAL, and load no module.
OPEN = """
import socket
try:
    socket.socket(socket.AF_INET, socket.SOCK_STREAM | 0x100000, {})
except OSError as error:
    print(error.errno)
"""
TALK = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    family, kind, protocol, _, address = socket.getaddrinfo(*server.getsockname(), type=socket.SOCK_STREAM)[0]
    socket.socket(family, kind, protocol).connect(address)
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_UDP).sendto(b"x", address)
"""
CALL_OF_32_BITS = """
import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20; int 0x80; ret
print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))())
"""


@pytest.mark.parametrize("seccomp", ["default", "strict"])
def test_sctp_is_refused_and_reported(seccomp):
    result = jailer.run_python(OPEN.format(132), seccomp=seccomp)
    assert int(result.stdout) == errno.EPERM
    assert [(each.target, "only TCP, UDP" in each.hint) for each in result.denials] == [("socket", True)]


@pytest.mark.parametrize("seccomp", ["default", "strict"])
def test_falling_back_from_multipath_tcp_leaves_no_denial(seccomp):
    result = jailer.run_python(OPEN.format(262) + TALK, seccomp=seccomp)
    assert (int(result.stdout), result.stderr, list(result.denials)) == (errno.EACCES, "", [])


def test_trying_a_raw_socket_for_ping_leaves_no_denial():
    result = jailer.run_python("import socket; socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)")
    assert "PermissionError" in result.stderr
    assert not result.denials


@pytest.mark.skipif(ARCHITECTURE != "amd64", reason="int 0x80 is an x86 instruction")
@pytest.mark.parametrize("max_denials", [None, 10], ids=["init answers", "the caller answers"])
def test_a_32_bit_call_gets_enosys_and_is_reported(max_denials):
    if not has_32_bit_abi():
        pytest.skip("this kernel has no 32-bit ABI")
    result = jailer.run_python(CALL_OF_32_BITS, max_denials=max_denials)
    assert (int(result.stdout), [each.target for each in result.denials]) == (-errno.ENOSYS, ["32-bit"])


def test_no_profile_is_offered_for_a_call_that_needs_root():
    (denial,) = jailer.run_python("import os; os.chroot('/')").denials
    assert (denial.target, denial.hint) == (
        "chroot",
        "it needs root, for whom the default seccomp profile allows it",
    )


@pytest.fixture
def group_folder(tmp_path):
    """A setgid folder that holds a repository which is shared with its group."""
    script = """
        chmod 2775 . && git init -q --shared=group && git config user.name A && git config user.email a@a.test
        mkdir folder && echo 1 >folder/file && tar cf folder.tar folder && git add . && git commit -qm first
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "advice", "as_advised"),
    [
        ("chmod 755 folder", "chmod 00755", "chmod 00755 folder"),
        ("cp -a folder copy", "cp -r", "cp -r folder other"),
        ("echo 2 >folder/file; git commit -qam next", "umask 002", "umask 002; git commit -qam next"),
    ],
)
def test_the_advice_for_a_setgid_folder_works(group_folder, command, advice, as_advised):
    options = {"workspace": group_folder, "workspace_mode": "rw"}
    assert jailer.run(command, workspace=group_folder).ok, "the default mode is not affected"
    refused = jailer.run(command, **options)
    assert not refused.ok
    assert "setgid" in refused.explain()
    assert advice in refused.explain()
    result = jailer.run(as_advised, **options)
    assert (result.exit_code, result.stderr, list(result.denials)) == (0, "", [])


def test_new_folders_inherit_the_setgid_bit_and_no_file_gets_it(group_folder):
    command = "mkdir new && tar xf folder.tar -C new && ! chmod g+xs new/folder/file"
    assert jailer.run(command, workspace=group_folder, workspace_mode="rw").ok
    paths = [path for path in (group_folder / "new").rglob("*") if path.stat().st_mode & stat.S_ISGID]
    assert paths == [group_folder / "new/folder"]
