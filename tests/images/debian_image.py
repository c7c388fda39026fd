"""A real image for tests and benchmarks: Debian's minbase with Python, as an OCI layout.

Building takes minutes and needs root, so the layout is kept in a cache that every user can read.
Run this file to fill the cache ahead of the tests; it prints the layout's path.
"""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("JAILER_TEST_IMAGES", "/var/cache/jailer-test-images"))
LAYOUT = CACHE / "debian-2"  # change the number with the recipe
TAG = "latest"
ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "GREETING": "from the image"}
WORKING_DIR = "/srv/app"


def why_unavailable() -> str | None:
    if LAYOUT.exists():
        return None
    if os.geteuid() != 0:
        return f"{LAYOUT} is not built yet: run `python {__file__}` as root once"
    missing = [program for program in ("debootstrap", "umoci") if not shutil.which(program)]
    return f"building {LAYOUT} needs {' and '.join(missing)}" if missing else None


def ensure() -> Path:
    if LAYOUT.exists():
        return LAYOUT
    CACHE.mkdir(parents=True, exist_ok=True)
    CACHE.chmod(0o755)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not LAYOUT.exists():
            work = CACHE / "work"
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir(mode=0o700)  # it holds setuid programs for a while
            _build(work).rename(LAYOUT)
            shutil.rmtree(work)
    return LAYOUT


def _build(work: Path) -> Path:
    layout, bundle = work / "layout", work / "bundle"
    image, root = f"{layout}:{TAG}", bundle / "rootfs"
    _run("umoci", "init", "--layout", layout)
    _run("umoci", "new", "--image", image)
    _run("umoci", "unpack", "--image", image, bundle)

    # In a mount namespace, so that an interrupted debootstrap leaves no /proc mounted in the cache.
    _run(
        "unshare",
        "--mount",
        "debootstrap",
        "--variant=minbase",
        "--include=python3,python3-venv",
        "bookworm",
        root,
    )
    for package in root.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    _run("umoci", "repack", "--refresh-bundle", "--image", image, bundle)

    # The second layer has whiteouts, a hard link, a private file, and a folder that becomes a link.
    shutil.rmtree(root / "usr/share/doc")
    shutil.rmtree(root / "usr/share/man")
    (root / "usr/share/man").symlink_to("misc")
    (root / "etc/motd").unlink()
    app = root / WORKING_DIR.lstrip("/")
    app.mkdir(mode=0o700)
    (app / "hello.txt").write_text("hello\n")
    (app / "hello.txt").chmod(0o600)
    (app / "again.txt").hardlink_to(app / "hello.txt")
    _run("umoci", "repack", "--image", image, bundle)

    settings = [f"--config.env={name}={value}" for name, value in ENV.items()]
    _run(
        "umoci",
        "config",
        "--image",
        image,
        *settings,
        f"--config.workingdir={WORKING_DIR}",
        "--config.user=0",
    )
    _run("umoci", "gc", "--layout", layout)
    _run("chmod", "-R", "a+rX", layout)
    return layout


def _run(*command: str | Path) -> None:
    done = subprocess.run(["nice", *command], capture_output=True, text=True, umask=0o022)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


if __name__ == "__main__":
    if reason := why_unavailable():
        raise SystemExit(reason)
    print(ensure())
