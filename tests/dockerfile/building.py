"""Makes contexts, builds them, and reads the images."""

import stat
import textwrap
from pathlib import Path

from images.image_building import file, folder, symlink, tar

import jailer
from jailer._build.builder import build_recipe
from jailer._build.progress import Progress
from jailer._build.recipe import load
from jailer._images.reading import ImageTree
from jailer._images.store import open_image

PROGRAMS = (
    "sh cat chmod chown echo env head id ln ls mkdir mkfifo mv pwd rm sleep sort stat touch wget awk yes"
)


def base_layer(busybox: Path) -> bytes:
    return tar(
        *map(folder, ("bin", "etc", "home", "usr", "usr/lib")),
        folder("home/app", 0o750, uid=1000, gid=1001),
        folder("root", 0o700),
        folder("tmp", 0o1777),
        symlink("lib", "usr/lib"),
        file("bin/busybox", busybox.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in PROGRAMS.split()),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:app\n"),
    )


class Heard(Progress):
    def __init__(self):
        self.ran, self.cached, self.text = [], [], ""

    def step(self, number, total, text, *, cached):
        (self.cached if cached else self.ran).append(text)

    def output(self, data):
        self.text += data.decode()


class Built:
    def __init__(self, name):
        with open_image(name, flat=False) as image:
            self.digest, self.config, self.settings = image.digest, image.config, image.config["config"]
            tree = ImageTree(image)
            self.entries = {entry.path: entry for entry in tree.walk("/")}
            self.texts = {}
            for path, entry in self.entries.items():
                if stat.S_ISREG(entry.mode) and entry.size < 100_000:
                    with tree.open(path) as content:
                        self.texts[path] = content.read().decode(errors="replace")

    def __getitem__(self, path):
        return self.texts[path]

    def rights(self, path):
        entry = self.entries[path]
        return f"{entry.uid}:{entry.gid} {stat.S_IMODE(entry.mode):o}"


class Project:
    def __init__(self, path: Path):
        self.path = path
        path.mkdir()

    def write(self, files):
        """A Path stands for a link to it."""
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
                path.chmod(0o644)

    def build(self, dockerfile, files=(), *, tag="built", **options) -> Built:
        self.write({"Dockerfile": textwrap.dedent(dockerfile).lstrip("\n"), **dict(files)})
        digest = jailer.build(self.path, tag=tag, **options)
        built = Built(tag)
        assert built.digest == digest
        return built

    def listen(self, dockerfile, files=(), *, no_cache=False, build_args=None, **options) -> Heard:
        self.write(dict(files))
        recipe, heard = load(self.path, text=textwrap.dedent(dockerfile), build_args=build_args), Heard()
        build_recipe(
            recipe, tags=["built"], policy=jailer.Policy(**options), no_cache=no_cache, progress=heard
        )
        return heard
