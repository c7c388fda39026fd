"""Small images, written byte by byte so that a test can put anything in them."""

import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import tarfile
import tempfile
from pathlib import Path

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
TIME = 1_600_000_000
CAPABILITY = b"\1\0\0\2" + (1 << 13).to_bytes(16, "little")  # cap_net_raw=ep


def entry(name, kind=tarfile.REGTYPE, data=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(data), TIME
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def file(name, text="", **attributes):
    return entry(name, data=text.encode() if isinstance(text, str) else text, **attributes)


def folder(name, mode=0o755, **attributes):
    return entry(name, tarfile.DIRTYPE, mode=mode, **attributes)


def with_attributes(attributes: dict[str, bytes]) -> dict:
    """Options for an entry that has extended attributes."""
    values = {name: value.decode("utf-8", "surrogateescape") for name, value in attributes.items()}
    return {"pax_headers": {f"SCHILY.xattr.{name}": value for name, value in values.items()}}


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=str(target))


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=str(target))


def tar(*entries) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def configuration(layers, settings=None, **changes) -> bytes:
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    config = {"architecture": ARCHITECTURE, "os": "linux", "config": settings or {}, "rootfs": rootfs}
    return json.dumps(config | changes).encode()


def gzipped(data: bytes) -> bytes:
    return gzip.compress(data, 1, mtime=0)


class Layout:
    def __init__(self, path: Path):
        self.path = path
        (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob_path(self, blob_digest: str) -> Path:
        return self.path / "blobs" / blob_digest.replace(":", "/")

    def blob(self, data: bytes, media_type: str) -> dict:
        self.blob_path(digest(data)).write_bytes(data)
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    def document(self, media_type: str, **fields) -> dict:
        return self.blob(
            json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode(), media_type
        )

    def image(self, *layers: bytes, compress=gzipped, settings=None, **changes) -> dict:
        """Write an image's blobs, and return the descriptor of its manifest."""
        self.config = self.blob(
            configuration(layers, settings, **changes), "application/vnd.oci.image.config.v1+json"
        )
        self.layers = [
            self.blob(compress(data), "application/vnd.oci.image.layer.v1.tar+gzip") for data in layers
        ]
        return self.document(MANIFEST, config=self.config, layers=self.layers)

    def publish(self, **tags: dict) -> str:
        manifests = [
            {**descriptor, "annotations": {"org.opencontainers.image.ref.name": tag}}
            for tag, descriptor in tags.items()
        ]
        (self.path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
        return str(self.path)

    def write(self, *layers: bytes, **options) -> str:
        return self.publish(latest=self.image(*layers, **options))


def contents(root) -> dict[str, str]:
    """A small tree at a glance: a file's text, "/" for a folder, "-> target" for a link."""
    found = {}
    for path in walk(root):
        name = str(path.relative_to(root))
        found[name] = (
            f"-> {os.readlink(path)}" if path.is_symlink() else "/" if path.is_dir() else path.read_text()
        )
    return found


def describe(root) -> dict[str, tuple]:
    """All that jailer keeps of each file, for comparing trees."""
    found, first_names = {}, {}
    for path in walk(root):
        status, name = path.lstat(), str(path.relative_to(root))
        if stat.S_ISREG(status.st_mode):
            same_as = first_names.setdefault(status.st_ino, name)
            details = ("file", digest(path.read_bytes()), bool(status.st_mode & 0o111), same_as)
        else:
            details = ("link", os.readlink(path)) if path.is_symlink() else (stat.S_IFMT(status.st_mode),)
        found[name] = (*details, int(status.st_mtime))
    return found


def walk(root) -> list[Path]:
    return sorted(Path(top, name) for top, folders, files in os.walk(root) for name in folders + files)


def root_of(image) -> Path:
    """The flat view as one tree beside the store."""
    return merged(image.view(None).paths, Path(image.folders.top).parent)


def merged(layers, parent: Path) -> Path:
    """A new folder with the layers, the topmost first, merged by overlayfs's rules. Files are hard links."""
    root = Path(tempfile.mkdtemp(prefix="merged-", dir=parent))
    for layer in reversed(layers):
        _merge(Path(layer), root, is_merged=True)
    return root


def _merge(source: Path, target: Path, is_merged: bool) -> None:
    for name in os.listdir(source):
        upper, lower = source / name, target / name
        kind = stat.S_IFMT(upper.lstat().st_mode)
        had_folder = lower.is_dir() and not lower.is_symlink()
        merges = had_folder and kind == stat.S_IFDIR and "user.overlay.opaque" not in os.listxattr(upper)
        if not merges:
            shutil.rmtree(lower) if had_folder else lower.unlink(missing_ok=True)
        if kind == stat.S_IFDIR:
            lower.mkdir(exist_ok=True)
            _merge(upper, lower, merges)
        elif kind == stat.S_IFCHR:
            assert is_merged and upper.lstat().st_rdev == 0, f"overlayfs would list {upper}"
        else:
            os.link(upper, lower, follow_symlinks=False)
    shutil.copymode(source, target)
    os.utime(target, ns=(source.stat().st_mtime_ns,) * 2)


def left_in(store: Path) -> list[Path]:
    """All that a store holds, but for its own empty folders."""
    return [path for path in store.glob("v2/*/*") if path.parent.name != "views"] + [
        *store.glob("v2/views/*/*")
    ]
