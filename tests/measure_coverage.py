"""A pytest plugin that measures the coverage of jailer/. Usage: pytest -p measure_coverage

It measures pytest's own process and its xdist workers. Processes that a test starts are left alone, because
importing coverage would slow each of them, and some tests count their imports.
"""

import coverage

# It starts on import, which is before conftest.py imports jailer. The settings are in pyproject.toml.
_measurement = coverage.Coverage()
_measurement.start()


def pytest_sessionfinish():
    _measurement.stop()
    _measurement.save()
