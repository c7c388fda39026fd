"""Packages for the Debian test image, and a server that offers them on loopback.

Fetching needs root and Debian's archive, so the files are kept beside the image, where every user can read them.
Run `python -m tests.machine.package_mirror` to build the image and fetch them ahead of the tests.

    debian/     a flat apt repository, with all that PACKAGES need and the image lacks
    node/       node and npm, unpacked: installing their hundreds of packages would take a minute
    gcc/        likewise a compiler, for the benchmarks
"""

import base64
import contextlib
import fcntl
import functools
import hashlib
import http.server
import io
import json
import os
import shutil
import subprocess
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tests.images import debian_image

FOLDER = debian_image.CACHE / f"{debian_image.LAYOUT.name}-mirror-1"  # change the number with the recipe
PACKAGES = ("cron", "sudo", "jq", "make", "tcc", "libc6-dev")
HOST = "mirror.test"

_UNPACKED = {"node": ("nodejs", "npm"), "gcc": ("gcc", "make", "libc6-dev")}


def why_unavailable() -> str | None:
    return None if FOLDER.exists() else f"{FOLDER} is not fetched yet: run `tests/run --set-up-only` once"


def ensure() -> Path:
    layout = debian_image.ensure()
    with open(debian_image.CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not FOLDER.exists():
            work = debian_image.CACHE / "work"
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir(mode=0o700)
            _fetch(layout, work).rename(FOLDER)
            shutil.rmtree(work)
    return FOLDER


def _fetch(layout: Path, work: Path) -> Path:
    """The host's apt does it, with the image's sources and the image's list of what is installed."""
    root, mirror = work / "root", work / "mirror"
    _run("umoci", "raw", "unpack", "--image", f"{layout}:{debian_image.TAG}", root)
    settings = {
        "Dir::State": root / "var/lib/apt",
        "Dir::State::status": root / "var/lib/dpkg/status",
        "Dir::Cache": root / "var/cache/apt",
        "Dir::Etc::SourceList": root / "etc/apt/sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::Etc::PreferencesParts": "-",
        "APT::Sandbox::User": "root",
    }
    apt_get = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*apt_get, "update")

    def download(packages: tuple[str, ...], folder: Path) -> list[Path]:
        folder.mkdir(parents=True)
        options = ("--download-only", "--no-install-recommends", f"-oDir::Cache::Archives={folder}")
        _run(*apt_get, "install", *options, *packages)
        return sorted(folder.glob("*.deb"))

    entries = []
    for number, path in enumerate(download(PACKAGES, mirror / "debian")):
        data, name = path.read_bytes(), f"{number}.deb"  # apt's own names hold percent signs
        fields = _run("dpkg-deb", "--field", path.rename(path.with_name(name)))
        checksum = hashlib.sha256(data).hexdigest()
        entries.append(f"{fields}Filename: ./{name}\nSize: {len(data)}\nSHA256: {checksum}\n")
    (mirror / "debian/Packages").write_text("\n".join(entries))
    for name, packages in _UNPACKED.items():
        for path in download(packages, work / name):
            _run("dpkg-deb", "--extract", path, mirror / name)
    _run("chmod", "-R", "a+rX,ug-s", mirror)
    return mirror


def _run(*command: str | Path) -> str:
    done = subprocess.run(["nice", *command], capture_output=True, text=True, umask=0o022)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[int]:
    """Yields the port. /debian is the apt repository; /simple and /npm each have a program named `greet`."""
    handler = functools.partial(_Handler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        (folder / "debian").symlink_to(FOLDER / "debian")
        _write_wheel(folder / "simple/greet")
        _write_npm_package(folder / "npm", f"http://{HOST}:{server.server_port}/npm")
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _write_wheel(folder: Path) -> None:
    files = {
        "greet.py": "def main():\n    print('hello from a wheel')\n",
        "greet-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n",
        "greet-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greet-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreet-python = greet:main\n",
        "greet-1.0.dist-info/RECORD": "",
    }
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "greet-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


def _write_npm_package(folder: Path, address: str) -> None:
    manifest = {
        "name": "greet",
        "version": "1.0.0",
        "bin": {"greet-node": "greet.js"},
        "scripts": {"postinstall": "echo hello from npm > greeting"},
    }
    files = {
        "package.json": json.dumps(manifest),
        "greet.js": "#!/usr/bin/env node\nconsole.log(require('fs').readFileSync(__dirname + '/greeting', 'utf8'))",
    }
    folder.mkdir()
    with tarfile.open(folder / "greet.tgz", "w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    checksum = base64.b64encode(hashlib.sha512((folder / "greet.tgz").read_bytes()).digest()).decode()
    version = {**manifest, "dist": {"tarball": f"{address}/greet.tgz", "integrity": f"sha512-{checksum}"}}
    listing = {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (folder / "greet").write_text(json.dumps(listing))


if __name__ == "__main__":
    if os.geteuid() != 0:
        raise SystemExit("fetching the packages needs root")
    print(ensure())
