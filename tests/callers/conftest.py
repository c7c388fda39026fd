import pytest


@pytest.fixture(autouse=True)
def _tidy(nothing_left):
    """Every test here also checks that it left nothing behind."""
