"""Real installers under the policy "machine", in whichever id mode this user gets."""

import os

import pytest
from host import has_subordinate_ids
from machine import package_mirror
from probes import out

import jailer
from jailer import Mount
from jailer._cli import main, selftest

HAS_OTHER_USERS = os.geteuid() == 0 or has_subordinate_ids()

MAKEFILE = """\
install: hello
\tinstall -D -o root -g staff -m 755 hello /usr/local/bin/hello
\tinstall -D -m 644 hello.c /usr/local/share/hello/hello.c
\tldconfig
"""
NODE = package_mirror.FOLDER / "node"


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    if reason := package_mirror.why_unavailable():
        pytest.skip(reason)
    with package_mirror.serve(tmp_path_factory.mktemp("mirror")) as port:
        yield f"{package_mirror.HOST}:{port}"


@pytest.fixture(scope="module")
def machine(debian_layout, shared_store, mirror):
    """One for all the tests, with the Debian packages installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAILER_IMAGE_STORE", str(shared_store))
        with jailer.Sandbox(
            policy="machine",
            image=debian_layout,
            allow_hosts=[mirror],
            resolve={package_mirror.HOST: "127.0.0.1"},
            read_only=[Mount(NODE, "/opt/node"), Mount(NODE / "usr/share/nodejs", "/usr/share/nodejs")],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"},
            timeout=300,
        ) as box:
            box.write_file("/etc/apt/sources.list", f"deb [trusted=yes] http://{mirror}/debian ./\n")
            packages = " ".join(package_mirror.PACKAGES)
            out(box.run(f"apt-get update && apt-get install -y --no-install-recommends {packages}"))
            yield box


def test_the_id_mode_is_the_one_that_this_user_can_have(machine):
    expected = "unused range" if os.geteuid() == 0 else "subordinate ids" if HAS_OTHER_USERS else "one id"
    assert machine.run("true").enforced["users"] == expected


def test_apt_installs_packages_and_runs_their_scripts(machine):
    assert out(machine.run("dpkg --audit; echo '{\"a\": [7]}' | jq .a[0]")) == "7"
    assert out(machine.run("getent group crontab")).startswith("crontab:x:")
    group = "crontab" if HAS_OTHER_USERS else "root"
    modes = out(machine.run("stat -c '%a %U:%G' /usr/bin/sudo /usr/bin/crontab /var/spool/cron/crontabs"))
    assert modes.splitlines() == ["4755 root:root", f"2755 root:{group}", f"1730 root:{group}"]


def test_apt_removes_a_package_of_the_image(machine):
    out(machine.run("test -e /sbin/mke2fs && dpkg --purge e2fsprogs && ! test -e /sbin/mke2fs"))


def test_useradd_and_su(machine):
    out(machine.run("useradd --create-home --uid 1234 builder"))
    assert out(machine.run("su - builder -c 'echo $HOME; touch made && id -u'")).split() == [
        "/home/builder",
        "1234" if HAS_OTHER_USERS else "0",
    ]
    if HAS_OTHER_USERS:
        assert out(machine.run("stat -c %U /home/builder/made")) == "builder"
        assert "Permission denied" in machine.run("cat /etc/shadow", user="builder").stderr
        assert not machine.run("sudo -n true", user="builder").ok
    else:
        with pytest.raises(jailer.JailerError, match="builder"):
            machine.run("true", user="builder")


def test_pip_installs_for_the_whole_system(machine, mirror):
    pip = "python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip"
    index = f"--index-url http://{mirror}/simple --trusted-host {package_mirror.HOST}"
    out(machine.run(f"{pip} install --break-system-packages --disable-pip-version-check {index} greet"))
    assert out(machine.run("/usr/local/bin/greet-python")) == "hello from a wheel"


def test_npm_installs_globally(machine, mirror):
    node = "export PATH=/opt/node/usr/bin:$PATH LD_LIBRARY_PATH=$(echo /opt/node/usr/lib/*-linux-gnu)"
    out(machine.run(f"{node}; npm i -g --no-update-notifier --registry http://{mirror}/npm/ greet"))
    assert out(machine.run(f"{node}; /usr/local/bin/greet-node")) == "hello from npm"


def test_make_install(machine):
    machine.write_file("/usr/src/hello/Makefile", MAKEFILE)
    machine.write_file(
        "/usr/src/hello/hello.c", '#include <stdio.h>\nint main(void) { puts("hello from C"); }\n'
    )
    out(machine.run("make -C /usr/src/hello CC=tcc install"))
    assert out(machine.run("hello")) == "hello from C"


def test_root_has_its_own_home_and_a_login_shell_reads_the_images_files(machine):
    assert out(machine.run("echo $HOME $USER; id -un; stat -c '%a %U' /root")).split() == [
        *("/root", "root", "root"),
        *("700", "root"),
    ]
    machine.write_file("/etc/profile.d/ours.sh", "export FROM_ETC=yes\n")
    out(machine.run("echo 'export FROM_HOME=yes' >> ~/.bashrc"))  # the image's ~/.profile reads it
    assert out(machine.run(["bash", "-lc", "echo $FROM_ETC $FROM_HOME"])) == "yes yes"


def test_another_jail_on_the_image_sees_none_of_it(machine, debian_layout):
    listing = "ls /usr/bin/jq /usr/bin/dpkg; getent group crontab; true"
    assert out(jailer.run(listing, policy="machine", image=debian_layout)) == "/usr/bin/dpkg"


def test_the_selftest_passes_on_the_image(debian, monkeypatch, capsys):
    """It is here because this file has unpacked the image. The probes that only wait are left out, and so is
    the one that needs the image with other ids."""
    walls = {
        name: probe for name, probe in selftest.WALLS.items() if probe.__module__ != selftest.limits.__name__
    }
    del walls["root: host folder"]
    monkeypatch.setattr(selftest, "WALLS", walls)
    code, report = main(["selftest", "--policy", "machine", "--image", debian]), capsys.readouterr().out
    assert code == 0 and "a write to the root stays in its jail" in report, report
