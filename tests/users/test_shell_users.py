"""A Shell and Python in a jail with root."""

import pytest
from users.users_rig import id_mode

import jailer

several_users = pytest.mark.skipif(id_mode() == "one id", reason="this user has no subordinate ids")


@pytest.fixture(params=["bash", "sh"])
def machine(request, image):
    options = {"user": "root"} if request.param == "bash" else {"policy": "machine", "image": image}
    with jailer.Sandbox(**options) as box:
        yield box


def test_roots_shell_keeps_its_state_under_each_of_its_names(machine):
    shell = machine.shell()
    first = shell.run("cd; export A=1; echo $HOME")
    assert (first.stdout, first.stderr) == ("/root\n", "")
    assert shell.run("echo $PWD $A", user=0).stdout == "/root 1\n"


@several_users
def test_each_user_has_a_state_of_its_own(machine):
    shell = machine.shell()
    shell.run("cd /tmp; export A=root", check=True)
    other = shell.run("echo $A $HOME; export A=other; cd /etc", user="sandbox")
    assert (other.stdout, other.stderr) == ("/home/sandbox\n", "")
    assert shell.run("echo $A $PWD $HOME").stdout == "root /tmp /root\n"
    assert shell.run("echo $A $PWD", user="sandbox").stdout == "other /etc\n"


@several_users
def test_root_runs_no_state_that_another_user_wrote(machine):
    shell = machine.shell()
    plant = "echo 'echo planted' >${__jailer_which%-*}-0.a"
    shell.run(plant, user="sandbox", check=True)
    result = shell.run("true")
    assert (result.exit_code, result.stdout) == (126, "") and "another user" in result.stderr


def test_python_runs_as_root_in_its_home():
    code = "import os; print(os.getuid(), os.path.expanduser('~')); open(os.path.expanduser('~/a'), 'w')"
    assert jailer.run_python(code, user="root", check=True).stdout == "0 /root\n"
    with jailer.Sandbox(user="root") as box:
        assert box.python().run(code, check=True).stdout == "0 /root\n"


@several_users
@pytest.mark.parametrize(
    ("own", "other", "seen"), [("root", "sandbox", "10001 /home/sandbox"), ("sandbox", "root", "0 /root")]
)
@pytest.mark.parametrize("given", [None, "input"])
def test_a_script_runs_as_the_commands_user(own, other, seen, given):
    with jailer.Sandbox(user=own, allow_root=True) as box:
        result = box.run_python("import os; print(os.getuid(), os.environ['HOME'])", user=other, input=given)
    assert result.stdout == f"{seen}\n", result.stderr
