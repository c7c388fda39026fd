"""A pytest plugin that measures the coverage of jailer/. Usage: pytest -p measure_coverage

It measures pytest's own process and its xdist workers. Processes that a test starts are left alone, because
importing coverage would slow each of them, and some tests count their imports.
"""

import sys
import time

import coverage


def _patient_settrace(function, settrace=sys.settrace):
    """Python 3.11 refuses it while another thread is in an audit hook for its own settrace. Every new thread
    calls it before its work, and would die."""
    while True:
        try:
            return settrace(function)
        except RuntimeError:
            time.sleep(0.001)


sys.settrace = _patient_settrace

# It starts on import, which is before conftest.py imports jailer. The settings are in pyproject.toml.
_measurement = coverage.Coverage()
_measurement.start()


def pytest_sessionfinish():
    _measurement.stop()
    _measurement.save()
