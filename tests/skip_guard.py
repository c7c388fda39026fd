"""A pytest plugin that fails the run if a test was skipped for a reason that its CI stage does not expect.

Usage: pytest -p skip_guard --ci-stage=STAGE. The reasons are in expected_skips.py.
"""

import re

import expected_skips
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--ci-stage", choices=expected_skips.STAGES, help="fail on skips that it does not expect"
    )


def pytest_configure(config):
    stage = config.getoption("--ci-stage")
    if stage is None:
        raise pytest.UsageError("skip_guard needs --ci-stage")
    # Under xdist the workers send their reports to the controller, those of skipped modules too.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SkipGuard(stage))


class SkipGuard:
    def __init__(self, stage):
        self.stage = stage
        self.patterns = expected_skips.patterns(stage)
        self.unexpected = set()

    def check(self, report):
        # pytest reports an expected failure as a skip too, but that test did run.
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not any(re.fullmatch(pattern, reason) for pattern in self.patterns):
                self.unexpected.add((report.nodeid, reason))

    def pytest_collectreport(self, report):
        self.check(report)

    def pytest_runtest_logreport(self, report):
        self.check(report)

    def pytest_sessionfinish(self, session):
        if self.unexpected and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter):
        yield  # so that this comes after pytest's own list of skips
        if self.unexpected:
            terminalreporter.section(f"skips that the stage {self.stage} does not expect", red=True)
            for test, reason in sorted(self.unexpected):
                terminalreporter.line(f"UNEXPECTED SKIP {test}: {reason}")
            terminalreporter.line("Make these tests run, or add their reasons to tests/expected_skips.py.")
