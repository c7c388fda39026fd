"""The same Dockerfiles give the same files and settings as buildah's. Both archives are read by umoci."""

import hashlib
import json
import os
import stat
import subprocess
from pathlib import Path

import pytest
from images.image_building import file, folder, hardlink, symlink, tar, walk
from images.image_fixtures import need

from jailer._cli import main

FILES = """
FROM scratch AS base
ADD base.tar /
FROM base AS maker
ARG WORD=made
RUN mkdir -p /out/sub && echo $WORD > /out/sub/file && ln /out/sub/file /out/hard && ln -s sub/file /out/soft \\
    && chown -R app:staff /out/sub && chmod 2750 /out/sub && mkfifo /out/pipe
FROM base
COPY --from=maker /out/sub/file /kept-owner
COPY --from=maker --chown=5:6 /out/sub /given/
WORKDIR /srv/app
COPY . all/
COPY --chown=app:staff --chmod=640 *.txt texts/
COPY src /lib/
COPY link followed
ADD data.tar /unpacked
RUN rm -r all/src/deep /bin/yes && mkdir all/src/deep && touch all/src/deep/new && chmod 4711 all/a.txt \\
    && mv /unpacked/d /unpacked/moved && ln all/b.txt same && chown 7:8 same
USER app
RUN id > /home/app/id && echo $HOME $(pwd) > /tmp/where
"""
SETTINGS = """
ARG BASE=scratch
FROM $BASE AS first
ADD base.tar /
ENV PATH=/bin ONE="a b" TWO=c\\ d
ENV OLD form with  spaces
CMD ["dropped"]
ONBUILD ENV TRIGGERED=yes
FROM first
ARG GIVEN=default
ARG PORT=80
ENV BOTH=${GIVEN}-${NONE:-none}-${ONE:+set} QUOTED='$ONE'
LABEL a=1 "b.c"="$GIVEN"
EXPOSE $PORT 53/udp
WORKDIR /a
WORKDIR b
RUN echo "$GIVEN $TRIGGERED $BOTH $OLD" > seen
VOLUME /data
STOPSIGNAL SIGINT
USER 1000:50
ENTRYPOINT exec serve "$ONE"
CMD ["--port", "$PORT"]
"""
# buildah leaves the mount points of its RUN steps in the image.
MOUNT_POINTS = {
    "dev",
    "proc",
    "sys",
    "run",
    "etc/hosts",
    "etc/hostname",
    "etc/resolv.conf",
    "run/.containerenv",
}


def unpack(archive: Path) -> tuple[dict, dict]:
    layout, root = archive.with_suffix(".layout"), archive.with_suffix(".root")
    copy = ["skopeo", "--insecure-policy", "copy", "-q", "--dest-oci-accept-uncompressed-layers"]
    subprocess.run([*copy, f"oci-archive:{archive}", f"oci:{layout}:it"], check=True)
    subprocess.run(["umoci", "raw", "unpack", "--image", f"{layout}:it", root], check=True)
    config = json.loads(subprocess.check_output(["skopeo", "inspect", "--config", f"oci:{layout}:it"]))
    files, first_names = {}, {}
    for path in walk(root):
        name, status = str(path.relative_to(root)), path.lstat()
        content = os.readlink(path) if path.is_symlink() else None
        if stat.S_ISREG(status.st_mode):
            content = (
                hashlib.sha256(path.read_bytes()).hexdigest(),
                first_names.setdefault(status.st_ino, name),
            )
        files[name] = stat.filemode(status.st_mode), status.st_uid, status.st_gid, content
    return files, config["config"] | {"Env": sorted(config["config"]["Env"])}


@pytest.mark.parametrize("dockerfile", [FILES, SETTINGS], ids=["files", "settings"])
def test_against_buildah(project, base_tar, tmp_path, dockerfile):
    if os.geteuid():
        pytest.skip("only root can unpack both images with their owners")
    need("buildah", "skopeo", "umoci")
    data = tar(
        folder("d", 0o710, uid=3),
        file("d/f"),
        file("d/owned", "o", gid=4),
        hardlink("d/g", "d/f"),
        symlink("l", "/d"),
    )
    project.write(
        {
            "Dockerfile": dockerfile,
            ".dockerignore": "**/*.log\nsrc/*.md\n!src/keep.md\n",
            "base.tar": base_tar,
            "data.tar": data,
            "link": Path("src/x.py"),
            **{name: name for name in ("a.txt", "b.txt", "src/x.py", "src/deep/y.py", "src/deep/z.log")},
            **{name: name for name in ("src/keep.md", "src/drop.md")},
        }
    )
    flags = ["-q", "-t", "compared", "--build-arg", "GIVEN=given", str(project.path)]
    assert main(["image", "build", *flags]) == 0
    assert main(["image", "save", "compared", "-o", str(tmp_path / "ours.tar")]) == 0
    buildah = [
        "buildah",
        "--root",
        tmp_path / "root",
        "--runroot",
        tmp_path / "run",
        "--storage-driver",
        "vfs",
    ]
    buildah = ["unshare", "--mount", *buildah]  # other tests would see its mounts
    Path(os.environ["REGISTRY_AUTH_FILE"]).write_text("{}")  # the fixture names it, and buildah needs it
    bud = ["bud", "--isolation", "chroot", "--format", "docker", "--identity-label=false"]
    subprocess.run([*buildah, *bud, *flags], check=True)
    push = ["push", "-q", "--disable-compression", "compared", f"oci-archive:{tmp_path}/theirs.tar"]
    subprocess.run([*buildah, *push], check=True)

    (our_files, our_settings), (files, settings) = (
        unpack(tmp_path / "ours.tar"),
        unpack(tmp_path / "theirs.tar"),
    )
    assert our_files == {name: found for name, found in files.items() if name not in MOUNT_POINTS}
    assert our_settings == settings
