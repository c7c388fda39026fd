"""Real clients, unconfigured: over plain HTTP, over TLS that passes through, and over TLS that is opened."""

import io
import json
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from jailer._policy.network import Rule

JAVA = """
import java.net.URI;
import java.net.http.*;
public class Get {
    public static void main(String[] urls) throws Exception {
        for (String url : urls) try {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            var client = HttpClient.newHttpClient();
            System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        } catch (java.io.IOException error) { System.exit(1); }
    }
}
"""
FETCHERS = {
    "curl": ["curl", "-fsS"],
    "wget": ["wget", "-4qO-"],
    "urllib": [
        "python3",
        "-c",
        "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())",
    ],
    "httpx": ["python3", "-c", "import sys, httpx; print(httpx.get(sys.argv[1]).text)"],
    "node": ["node", "-e", "fetch(process.argv[1]).then(r => r.text()).then(console.log)"],
}


def need(program):
    if shutil.which(program, path="/usr/local/bin:/usr/bin:/bin") is None:
        pytest.skip(f"{program} is not installed")


@pytest.fixture(params=["plain", "tls", "opened"])
def site(request, serve, jail):
    """A box and the server that it may reach, beside another server that must see nothing."""
    good, other = (serve(tls=request.param != "plain") for _ in range(2))
    good.routes["/"] = b"hello"
    methods = ["GET", "HEAD"] if request.param == "opened" else None
    yield jail(allow_hosts=[Rule(good.entry(), methods=methods)]), good, other.url(name="other.test")
    assert good.seen
    assert other.connections == 0


def refused(result):
    return result.exit_code != 0 and [(d.kind, d.target) for d in result.denials] == [
        ("network", "other.test")
    ]


@pytest.mark.parametrize("client", FETCHERS)
def test_fetch(site, client):
    box, good, elsewhere = site
    if client == "httpx":
        pytest.importorskip("httpx")
    elif client != "urllib":
        need(client)
    result = box.run([*FETCHERS[client], good.url()])
    assert (result.stdout.strip(), result.denials) == ("hello", []), result.stderr
    assert refused(box.run([*FETCHERS[client], elsewhere]))


def test_java(site):
    need("javac")
    box, good, elsewhere = site
    box.write_file("Get.java", JAVA)
    result = box.run(["java", "-XX:TieredStopAtLevel=1", "Get.java", good.url(), elsewhere])
    assert result.stdout == "hello", result.stderr
    assert refused(result)


def test_pip_install(site):
    box, good, elsewhere = site
    wheel, name = io.BytesIO(), "demo-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("demo.py", "print('installed')")
        archive.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        archive.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("demo-1.0.dist-info/RECORD", "")
    good.routes[f"/{name}"] = wheel.getvalue()
    good.routes["/simple/demo/"] = lambda h: h.reply(
        f'<a href="/{name}">{name}</a>'.encode(), Content_Type="text/html"
    )
    pip = "python3 -m pip install -q --disable-pip-version-check --retries 0 --target lib"
    trust = (
        "" if good.context else "--trusted-host good.test --trusted-host other.test"
    )  # pip's rule for http
    result = box.run(f"{pip} {trust} -i {good.url('/simple')} demo && python3 lib/demo.py")
    assert (result.stdout, result.denials) == ("installed\n", []), result.stderr
    assert refused(box.run(f"{pip} {trust} -i {elsewhere} demo"))


def test_npm_install(site):
    need("npm")
    box, good, elsewhere = site
    package, tarball = {"name": "@team/demo", "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {
            "package.json": json.dumps(package),
            "index.js": "console.log('installed')",
        }.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    versions = {"1.0.0": package | {"dist": {"tarball": good.url("/demo.tgz")}}}
    good.routes["/demo.tgz"] = tarball.getvalue()
    good.routes["/@team%2fdemo"] = json.dumps({**package, "versions": versions}).encode()
    box.write_file("package.json", "{}")
    npm = "npm install --no-audit --no-update-notifier --fetch-retries 0 --registry"
    result = box.run(f"{npm} {good.url()} @team/demo >&2 && node node_modules/@team/demo")
    assert (result.stdout, result.denials) == ("installed\n", []), result.stderr
    assert refused(box.run(f"{npm} {elsewhere} absent"))


def test_git_clone(site, tmp_path):
    need("git")
    box, good, elsewhere = site
    script = """git init -q . && echo hello >file && git add file
    git -c user.name=a -c user.email=a@good.test commit -qm first && git update-server-info"""
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, env={"PATH": "/usr/bin:/bin"})
    for path in filter(lambda path: path.is_file(), (tmp_path / ".git").rglob("*")):
        good.routes[f"/{path.relative_to(tmp_path)}"] = path.read_bytes()
    result = box.run(f"git clone -q {good.url('/.git')} copy && cat copy/file")
    assert (result.stdout, result.denials) == ("hello\n", []), result.stderr
    assert refused(box.run(f"git clone -q {elsewhere} second"))
