"""Compares paths by their text alone."""


def is_within(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies beneath it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
