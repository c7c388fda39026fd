"""Compares paths by their text alone."""


def is_within(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies beneath it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def is_below(path: str, folder: str) -> bool:
    return path != folder and is_within(path, folder)


def upwards(path: str) -> list[str]:
    """A path and the folders above it, without the root."""
    paths = []
    while path:
        paths.append(path)
        path = path.rpartition("/")[0]
    return paths
