import pytest
from python.rig import install_python


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    """In a home folder of its own, where uv would have put it."""
    home = tmp_path_factory.mktemp("home")
    return home, install_python(home / ".local/share/uv/python/cpython-3-linux")
